//! The product for a batch of matrices that share a structure, each with some of the vectors.

use super::csr::{Csr, Structure};
use super::destination::Destination;
use super::number::{Spike, Sum};
use super::parts::for_each_vector;
use super::product::{CpuKernel, Product, Weight, Weights};
use super::spikes::SpikeBatch;
use super::{gather, scatter};
use crate::cuda::{Gpu, Kernel};
use crate::error::{Result, ensure};
use crate::xla::{Call, Device, Host, MAX_AXIS, Op, Output, Pool};

pub struct MultiplyMembers;

struct Arguments<'a, Memory> {
    product: Product<'a, Memory>,
    is_by_source: bool,
    /// Updated in place.
    sums: Output<'a, Memory>,
    scratch: Output<'a, Memory>,
}

impl<'a, Memory: Copy> Arguments<'a, Memory> {
    fn new(call: Call<'a, Memory>) -> Result<Self> {
        let (sources, is_by_source) = (call.size("sources", 1..=MAX_AXIS)?, call.flag("scatter")?);
        let ([data, spikes, indices, indptr], [sums, scratch]) =
            call.buffers(["data", "spikes", "indices", "indptr"], ["sums", "scratch"], 1)?;
        let spikes = SpikeBatch::new(spikes, sources)?;
        let (from, to) = (spikes.sizes(), sums.vectors()?);
        let (by_row, by_column) = if is_by_source { (from, to) } else { (to, from) };
        let structure = Structure::new(indices, indptr, by_row, by_column)?;
        ensure!(!structure.has_no_work(), "the product must not be empty");
        let product =
            Product::of_members(data.vectors()?.0, structure, data, spikes, sums.dtype())?;
        Ok(Self { product, is_by_source, sums, scratch })
    }
}

impl Op for MultiplyMembers {
    const NAME: &'static str = "csr_members";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let Arguments { product, is_by_source, sums, .. } = Arguments::new(call)?;
        let kernel = EachMember { members: product.members, is_by_source };
        product.run(kernel, sums, pool)
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let Arguments { product, is_by_source, sums, scratch } = Arguments::new(call)?;
        match is_by_source {
            true => scatter::launch(&product, Destination::new(&sums), gpu),
            false => gather::launch(&product, &scratch, Destination::new(&sums), gpu),
        }
    }

    /// They are the product's.
    fn kernels() -> Vec<Kernel> {
        Vec::new()
    }
}

struct EachMember {
    members: usize,
    is_by_source: bool,
}

impl CpuKernel for EachMember {
    fn run<W: Weight<A>, S: Spike<A>, A: Sum>(
        self,
        csr: Csr,
        weights: Weights<W>,
        spikes: &[S],
        sums: &mut [A],
        pool: &Pool,
    ) -> Result<()> {
        let sources = if self.is_by_source { csr.rows } else { csr.columns };
        let each = spikes.len() / sources / self.members;
        // A gather reads every entry, where `for_each_vector` expects a tenth.
        let work = csr.indices.len() * if self.is_by_source { 1 } else { 10 };
        for_each_vector(spikes, sources, work, sums, pool, |vector, spikes, sums| {
            let own = weights.of_member(vector / each, self.members);
            let add = if self.is_by_source { scatter::add_product } else { gather::add_product };
            add(csr, own, spikes, sums);
        });
        Ok(())
    }
}
