"""Lets `jax.export` save programs that call the kernels, or that take the library's pytrees."""

import json
from typing import Any

from jax import export

from jax_ops import _native
from jax_ops._bridge import target_name
from jax_ops._k2.graph import K2Tree
from jax_ops._k2.tree import Tree
from jax_ops._quant.int8 import QuantizedInt8
from jax_ops._sim.model.state import State
from jax_ops._sparse.index import Index
from jax_ops._sparse.matrix import CSC, CSR
from jax_ops._sparse.packed import PackedSpikes
from jax_ops._synapse.low_rank import LowRank
from jax_ops._synapse.procedural import Procedural
from jax_ops._templates.moments import Moments


def export_checks() -> list[export.DisabledSafetyCheck]:
    """The `disabled_checks` that let `jax.export.export` keep calls to this library.

    JAX refuses any custom call that it does not know to be stable. A process that loads the
    program must first import the release of `jax_ops` that exported it.

    >>> from jax_ops import pack_bits
    >>> exported = jax.export.export(jax.jit(pack_bits), disabled_checks=export_checks())
    >>> saved = exported(jnp.ones(3)).serialize()
    >>> jax.export.deserialize(saved).call(jnp.array([1.0, 0.0, 1.0])).tolist()
    [5]
    """
    names = (target_name(op) for op, *_ in _native.handlers())
    return [export.DisabledSafetyCheck.custom_call(name) for name in names]


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


# Saved programs hold these names, and each class's static part as JSON.
_MATRICES = CSR, CSC, Index, K2Tree, LowRank, Procedural, Tree
for _kind in *_MATRICES, Moments, PackedSpikes, QuantizedInt8, State:
    export.register_pytree_node_serialization(
        _kind,
        serialized_name=f"jax_ops.{_kind.__name__}",
        serialize_auxdata=lambda static: json.dumps(static).encode(),
        deserialize_auxdata=lambda text: _with_tuples(json.loads(text)),
    )
