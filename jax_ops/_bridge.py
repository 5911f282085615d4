"""Registers the Rust handlers with XLA, and calls them."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_ops import _native, _nvrtc

# A handler gets an empty array in place of None.
Inputs = Sequence[jax.Array | None]


def target_name(op: str) -> str:
    return f"jax_ops_v1_{op}"


def unfused(platform: str, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Keeps XLA from fusing a scan's slices into a call, which it then cannot replay as a graph."""
    return jax.lax.optimization_barrier(arrays) if platform == "cuda" else arrays


def _filled(inputs: Inputs) -> list[jax.Array]:
    return [jax.numpy.zeros(0, np.int32) if array is None else array for array in inputs]


def _typed(attributes: Mapping[str, int | str]) -> dict[str, Any]:
    typed = {name: x if isinstance(x, str) else np.int64(x) for name, x in attributes.items()}
    return typed | {"release": _native.RELEASE}


def call(op: str, inputs: Inputs, results: Any, **attributes: int | str) -> Any:
    """Calls a handler. `results` is one or a list of anything with a shape and a dtype."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), results)
    return jax.ffi.ffi_call(target_name(op), shapes)(*_filled(inputs), **_typed(attributes))


def call_in_place(
    op: str,
    inputs: Inputs,
    updated: jax.Array,
    scratch: Sequence[jax.ShapeDtypeStruct] = (),
    **attributes: int | str,
) -> jax.Array:
    """Calls a handler that updates one array in its own buffer. XLA supplies the scratch."""
    return call_updating(op, inputs, [updated], scratch, **attributes)[0]


def call_by_name(
    op: str, inputs: Mapping[str, jax.Array | None], outputs: Mapping[str, Any], **attributes: int
) -> jax.Array:
    """`call_in_place` with the first of `outputs` updated. None is left out."""
    inputs, outputs = ({k: x for k, x in xs.items() if x is not None} for xs in (inputs, outputs))
    names = {"input_names": " ".join([*inputs, ""]), "output_names": " ".join([*outputs, ""])}
    updated, *scratch = list[Any](outputs.values())
    return call_in_place(op, [*inputs.values()], updated, scratch, **names, **attributes)


def call_updating(
    op: str,
    inputs: Inputs,
    updated: Sequence[jax.Array],
    others: Sequence[jax.ShapeDtypeStruct],
    **attributes: int | str,
) -> list[jax.Array]:
    """The arrays that a handler has updated in their own buffers, and then its other results."""
    results = [*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in updated), *others]
    aliases = {len(inputs) + i: i for i in range(len(updated))}
    handler = jax.ffi.ffi_call(target_name(op), results, input_output_aliases=aliases)
    return list(handler(*_filled(inputs), *updated, **_typed(attributes)))


def _register() -> None:
    _native.set_nvrtc_candidates(_nvrtc.candidates())
    handlers = _native.handlers()
    # Any handler tells a program of another release to export again, where XLA would find none.
    gone = [(op, *handlers[0][1:]) for op in ("csr_gather", "csr_indexed", "csr_scatter")]
    for op, on_cpu, on_cuda in handlers + gone:
        jax.ffi.register_ffi_target(target_name(op), on_cpu, platform="cpu")
        # Kernels are compiled while initializing, since the first execution may be a graph capture.
        stages = {"initialize": on_cuda, "execute": on_cuda}
        jax.ffi.register_ffi_target(target_name(op), stages, platform="CUDA")


_register()
