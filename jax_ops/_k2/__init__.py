"""The k2-tree, a compact form of a graph."""
