"""Frozen dataclasses that are pytrees, which is what a network is made of."""

import dataclasses
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import as_array, check_range, is_within, nan_unless, to_jax
from jax_ops._pickling import Pickled

# A number, or an array with one for each neuron.
Parameter = Any
# The least and the greatest valid value, and that rule in words.
Range = tuple[float, float, str]

NOT_NEGATIVE = 0, np.inf, "must not be negative"
POSITIVE = float(np.finfo(np.float32).tiny), np.inf, "must be positive"


def static(*, default: Any = dataclasses.MISSING, init: bool = True, kw_only: Any = None) -> Any:
    """A field that is not a leaf: it is hashable, and a new value compiles anew."""
    options = {} if kw_only is None else {"kw_only": kw_only}
    return dataclasses.field(default=default, init=init, metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
class Node(Pickled):
    """Subclasses check their fields in `__post_init__`, which JAX's unflattening goes around."""

    _keywords_only: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False, kw_only=cls._keywords_only)(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        children = [field.name for field in fields if field.name not in fixed]

        keys = list(map(jax.tree_util.GetAttrKey, children))

        def flatten(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
            values = vars(node)
            return [values[name] for name in children], tuple([values[name] for name in fixed])

        def flatten_with_keys(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
            values, constants = flatten(node)
            return list(zip(keys, values, strict=True)), constants

        def unflatten(constants: tuple[Any, ...], values: Any) -> Node:
            node = object.__new__(cls)
            node._set(**dict(zip(fixed + children, (*constants, *values), strict=True)))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def _set(self, **values: Any) -> None:
        vars(self).update(values)

    def _changed(self, **fields: Any) -> Self:
        """`replace` with no checks."""
        node = object.__new__(type(self))
        node._set(**vars(self) | fields)
        return node

    def _ranges(self) -> dict[str, Range]:
        """Of the fields that have one."""
        return {}

    def _check_ranges(self) -> None:
        for name, valid in self._ranges().items():
            check_range(name, as_array(name, getattr(self, name)), *valid)

    def _spoiled(self, dtype: np.dtype) -> Self:
        """With parameters of this dtype, which are NaN where concrete ones would have raised."""
        node = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), self)
        for name, (low, high, _) in self._ranges().items():
            value = getattr(node, name)
            node._set(**{name: nan_unless(is_within(value, low, high), value)})
        return node

    def replace(self, **changes: Any) -> Self:
        """A copy with other values for some fields, checked like a new one."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(static,))
class Model(Node):
    """Its fields are parameters. Those whose names start with `tau` must be positive, or `inf`."""

    _keywords_only = True

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if not field.metadata.get("static"):
                value = as_parameter(field.name, getattr(self, field.name), may_be_infinite=True)
                self._set(**{field.name: value})
        self._check_ranges()

    def _time_constants(self) -> dict[str, Parameter]:
        names = [
            field.name for field in dataclasses.fields(self) if not field.metadata.get("static")
        ]
        return {name: getattr(self, name) for name in names if name.startswith("tau")}

    def _ranges(self) -> dict[str, Range]:
        return dict.fromkeys(self._time_constants(), POSITIVE)


def as_parameter(name: str, value: Any, may_be_infinite: bool = False) -> Parameter:
    """A Python float, which suits a network of either precision, or a JAX array."""
    array = as_array(name, value)
    if array.ndim > 1:
        raise ValueError(f"{name} must be a number or one for each neuron, got shape {array.shape}")
    if may_be_infinite:
        check_range(name, array, -np.inf, np.inf, "must be a number")
    else:
        check_finite(name, array)
    if isinstance(array, np.ndarray) and array.ndim == 0:
        return float(array)
    return to_jax(name, array, float if isinstance(array, np.ndarray) else None)


def finite_range() -> Range:
    most = float(np.finfo(jax.dtypes.canonicalize_dtype(float)).max)
    return -most, most, "must be finite"


def check_finite(name: str, array: Any) -> None:
    check_range(name, array, *finite_range())


def finite_or_nan(values: Any) -> Any:
    """What would have raised if it were concrete must not pass for a strong input."""
    return values + (values - values)


def check_sizes(name: str, parameters: Any, size: int) -> None:
    """Raises unless each leaf is a number or has one for each neuron."""
    for path, leaf in jax.tree.leaves_with_path(parameters):
        if np.shape(leaf) not in ((), (size,)):
            place = name + jax.tree_util.keystr(path)
            raise ValueError(f"{place} must have shape () or ({size},), got {np.shape(leaf)}")


def check_kind(name: str, value: Any, kind: Any, described: str) -> None:
    if not isinstance(value, kind):
        got = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise TypeError(f"{name} must be {described}, got {got}")
