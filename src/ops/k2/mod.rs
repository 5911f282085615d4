//! The k2-tree of a graph, whose layout `jax_ops/_k2/tree.py` describes.

mod adjacent;
mod build;
mod product;
mod tree;

pub use adjacent::Adjacent;
pub use build::build_k2_tree;
pub use product::Product;
