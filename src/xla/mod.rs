//! XLA's foreign function interface, as safe types.

mod buffer;
mod call;
mod fork;
mod handler;
mod lockstep;
mod pool;
mod relaxed;
mod shim;
mod tiles;

pub use buffer::{Buffer, Device, DevicePointer, Host, Input, MAX_AXIS, Output};
pub use call::Call;
pub use handler::{Op, RELEASE, Target};
pub use pool::Pool;
pub use relaxed::Relaxed;
pub use tiles::{Tile, tiles};
