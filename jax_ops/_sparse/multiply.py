"""From users' spikes to a product primitive: shape rules, type rules and events."""

import math
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._arrays import MAX_AXIS, AnyArray, NotAnArray, as_array, is_float, sum_dtype, to_jax
from jax_ops._pickling import Pickled
from jax_ops._primitive import Op
from jax_ops._require import narrowed
from jax_ops._sharding.batch import Batch
from jax_ops._sparse.index import Structure
from jax_ops._sparse.packed import PackedSpikes, words_of
from jax_ops._sparse.product import product
from jax_ops._sparse.structure import Shape
from jax_ops._surrogate import with_slope


class Operator(Protocol):
    """One direction of a matrix, as a pytree of checked arrays."""

    @property
    def shape(self) -> Shape:
        """Sources and targets."""

    @property
    def dtype(self) -> np.dtype: ...

    def __call__(self, spikes: jax.Array, sums: jax.Array | None, dtype: np.dtype) -> jax.Array:
        """`sums` plus the product. Spikes are bool, bits in uint32, or of `dtype`, as `sums` is."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stored:
    """The `Operator` of a row-compressed matrix. `scatter` says that the rows are the sources."""

    data: jax.Array
    structure: Structure
    scatter: bool = field(metadata={"static": True})
    # Whether few spikes will be zero.
    is_dense: bool = field(default=False, metadata={"static": True})

    @property
    def shape(self) -> Shape:
        return self.structure.shape if self.scatter else self.structure.shape[::-1]

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    def __call__(self, spikes: jax.Array, sums: jax.Array | None, dtype: np.dtype) -> jax.Array:
        data = scalar_if_shared(self.data)
        return product(
            data,
            self.structure,
            spikes,
            sums,
            scatter=self.scatter,
            dtype=dtype,
            is_dense=self.is_dense,
        )


class Matrix(NotAnArray, Pickled):
    """Whatever spikes can be multiplied by."""

    _densifier = "todense()"

    def _operator(self, on_right: bool) -> Operator:
        """For spikes that stand right of `@`, or left of it."""
        raise NotImplementedError

    def __matmul__(self, s: ArrayLike | PackedSpikes) -> jax.Array:
        return multiply(self._operator(on_right=True), s, name="s", on_right=True)

    def __rmatmul__(self, s: ArrayLike | PackedSpikes) -> jax.Array:
        return multiply(self._operator(on_right=False), s, name="s", on_right=False)


def scalar_if_shared(data: jax.Array) -> jax.Array:
    return data.reshape(()) if data.shape == (1,) else data


@dataclass(frozen=True)
class CheckedSpikes:
    """Users' spikes, once their shape is checked."""

    name: str
    values: AnyArray
    is_packed: bool
    # Of the sources.
    axis: int
    batch: tuple[int, ...]

    @classmethod
    def of(cls, name: str, spikes: Any, sources: int, on_right: bool = False) -> "CheckedSpikes":
        """Right of `@`, sources run down a matrix's columns."""
        # Bits can stay packed only along the sources.
        if isinstance(spikes, PackedSpikes) and on_right and words_of(spikes).ndim > 1:
            spikes = spikes.unpack()
        is_packed = isinstance(spikes, PackedSpikes)
        values = words_of(spikes) if is_packed else as_array(name, spikes)
        shape = spikes.shape if is_packed else values.shape
        axis = -2 if on_right and len(shape) > 1 else -1
        if not shape or shape[axis] != sources:
            raise ValueError(f"{name} must have {sources} values along axis {axis}, got {shape}")
        batch = tuple(size for i, size in enumerate(shape) if i != len(shape) + axis)
        if math.prod(batch) > MAX_AXIS:
            raise ValueError(f"{name} may hold at most {MAX_AXIS} vectors, got shape {shape}")
        return cls(name, values, is_packed, axis, batch)

    def result_dtype(self, weights: np.dtype, initial: jax.Array | None) -> np.dtype:
        """Of their product with such weights, added to `initial`."""
        dtypes = map(jax.dtypes.canonicalize_dtype, (weights, self.values.dtype))
        floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
        dtype = reduce(jnp.promote_types, floats) if floats else np.dtype(np.int32)
        if initial is None:
            return dtype
        return jax.dtypes.canonicalize_dtype(jnp.promote_types(initial.dtype, dtype))

    def operand(self, dtype: np.dtype, as_event: bool = False) -> jax.Array:
        """As primitives take them, for a result of `dtype`."""
        if self.is_packed:
            return to_jax(self.name, self.values)
        values = self.values != 0 if as_event and not is_float(self.values) else self.values
        return narrowed(self.name, values, bool if values.dtype == bool else sum_dtype(dtype))


def multiply(
    operator: Operator,
    spikes: Any,
    *,
    name: str,
    on_right: bool,
    as_event: bool = False,
    initial: AnyArray | None = None,
) -> jax.Array:
    """`initial` plus the product with `spikes`, which the caller knows as `name`."""
    sources, targets = operator.shape
    spikes = CheckedSpikes.of(name, spikes, sources, on_right)
    if initial is not None:
        _check_initial(initial.shape, spikes.batch, targets)
        initial = to_jax("y", initial)
    dtype = spikes.result_dtype(operator.dtype, initial)
    values = spikes.operand(dtype, as_event)
    return _multiply(operator, values, initial, axis=spikes.axis, as_event=as_event, dtype=dtype)


def _check_initial(shape: tuple[int, ...], batch: tuple[int, ...], targets: int) -> None:
    sizes = zip(reversed(shape[:-1]), reversed(batch), strict=False)
    if shape[-1:] != (targets,) or any(a != b and 1 not in (a, b) for a, b in sizes):
        raise ValueError(f"y must have the product's shape, {(*batch, targets)}, got {shape}")


@partial(jax.jit, static_argnames=["axis", "as_event", "dtype"], inline=True)
def _multiply(
    operator: Operator,
    spikes: jax.Array,
    initial: jax.Array | None,
    *,
    axis: int,
    as_event: bool,
    dtype: np.dtype,
) -> jax.Array:
    if as_event and is_float(spikes):
        spikes = with_slope((spikes != 0).astype(spikes.dtype), spikes, 1)
    spikes = jnp.moveaxis(spikes, axis, -1)
    summed_in = sum_dtype(dtype)

    zeros = None
    if initial is not None and is_float(initial) and initial.shape[:-1] == spikes.shape[:-1]:
        zeros = _zeros_beside(initial.astype(summed_in))
    sums = operator(spikes, zeros, summed_in)
    if initial is not None:
        wide = dtype if dtype.itemsize > summed_in.itemsize else summed_in
        sums = initial.astype(wide) + sums.astype(wide)
    return jnp.moveaxis(sums, -1, axis).astype(dtype)


# For sums that will be added to `y`. XLA then has the kernel that makes `y` write these too.
_zeros_beside = Op(
    "zeros_beside",
    abstract=lambda y: y,
    native=lambda platform, y: jnp.where(jnp.isnan(y) & (platform == "cuda"), y, 0),
    reference=jnp.zeros_like,
    jvp=lambda *_: None,
    transpose=lambda *_: [None],
    split=lambda y: Batch.of(y.ndim, [0]),
)
