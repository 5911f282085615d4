"""Frozen dataclasses that are pytrees, which is what a network is made of."""

import dataclasses
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import numpy as np

from jax_ops._arrays import as_array, check_positive, check_range, to_jax

# A number, or an array with one for each neuron.
Parameter = Any


def static(*, default: Any = dataclasses.MISSING, init: bool = True, kw_only: Any = None) -> Any:
    """A field that is not a leaf: it is hashable, and a new value compiles anew."""
    options = {} if kw_only is None else {"kw_only": kw_only}
    return dataclasses.field(default=default, init=init, metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
class Node:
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

    def replace(self, **changes: Any) -> Self:
        """A copy with other values for some fields, checked like a new one."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(static,))
class Model(Node):
    """Its fields are parameters. Those whose names start with `tau` must be positive."""

    _keywords_only = True

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if not field.metadata.get("static"):
                value = as_parameter(field.name, getattr(self, field.name), may_be_infinite=True)
                if field.name.startswith("tau"):
                    check_positive(field.name, as_array(field.name, value), np.dtype(np.float32))
                self._set(**{field.name: value})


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


def check_finite(name: str, array: Any) -> None:
    most = float(np.finfo(jax.dtypes.canonicalize_dtype(float)).max)
    check_range(name, array, -most, most, "must be finite")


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
