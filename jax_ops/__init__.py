"""Event-driven operations for spiking networks in JAX, on CUDA and CPU."""

from jax_ops import _installation  # noqa: F401

# isort: split
from importlib import import_module
from types import ModuleType

from jax_ops import connect, parallel, sim
from jax_ops import io as io  # Not in `__all__`, where `import *` would hide the standard `io`.
from jax_ops import nir as nir  # Likewise.
from jax_ops._bits.linear import binary_linear
from jax_ops._bits.matmul import bit_matmul
from jax_ops._bits.pack import pack_bits, unpack_bits
from jax_ops._encode.counts import dynamic_spikes, shift_counts
from jax_ops._encode.delta import delta_code
from jax_ops._encode.events import bin_events
from jax_ops._encode.intensity import latency_code, rate_code
from jax_ops._encode.trains import decode_spikes, encode_spikes, steps_needed
from jax_ops._export import export_checks
from jax_ops._k2.graph import K2Tree
from jax_ops._native import VERSION as __version__
from jax_ops._quant.functions import int8_matmul, spike_linear
from jax_ops._quant.int8 import QuantizedInt8, fake_quantize_int8, quantize_int8
from jax_ops._scan.functions import explain_scan, scan
from jax_ops._sparse.edges import Edges
from jax_ops._sparse.functions import accumulate, event_csrmm, event_csrmv, sampled_outer
from jax_ops._sparse.matrix import CSC, CSR
from jax_ops._sparse.packed import PackedSpikes
from jax_ops._surrogate import spike
from jax_ops._synapse.delivery import deliver_delayed
from jax_ops._synapse.low_rank import LowRank
from jax_ops._synapse.procedural import Procedural
from jax_ops._synapse.ring import take_arrivals
from jax_ops._synapse.update import update_on_post, update_on_pre
from jax_ops._templates.functions import segment_moments, spike_templates
from jax_ops._templates.moments import Moments, merge_moments

__all__ = [
    "CSC",
    "CSR",
    "Edges",
    "K2Tree",
    "LowRank",
    "Moments",
    "PackedSpikes",
    "Procedural",
    "QuantizedInt8",
    "__version__",
    "accumulate",
    "bin_events",
    "binary_linear",
    "bit_matmul",
    "connect",
    "decode_spikes",
    "deliver_delayed",
    "delta_code",
    "dynamic_spikes",
    "encode_spikes",
    "event_csrmm",
    "event_csrmv",
    "explain_scan",
    "export_checks",
    "fake_quantize_int8",
    "int8_matmul",
    "latency_code",
    "merge_moments",
    "pack_bits",
    "parallel",
    "quantize_int8",
    "rate_code",
    "sampled_outer",
    "scan",
    "segment_moments",
    "shift_counts",
    "sim",
    "spike",
    "spike_linear",
    "spike_templates",
    "steps_needed",
    "take_arrivals",
    "unpack_bits",
    "update_on_post",
    "update_on_pre",
]


def __getattr__(name: str) -> ModuleType:
    """The layers import their frameworks, which are optional."""
    if name in ("equinox", "nnx"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
