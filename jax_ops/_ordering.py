"""Spares a copy where one of our calls reads an array that a later one overwrites.

XLA orders calls by their operands alone. Nothing else says that `s @ W` has ended before
`update_on_pre(W, ...)` begins, so XLA would give the update a copy of all the weights. The update
therefore takes a *mark* of each such earlier call as a further operand: its second result, which is
scratch that nothing else uses, and never empty. A call that is missed only costs that copy.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from jax_ops._bridge import target_name
from jax_ops._rules import aval_like

_READERS = {
    target_name(op) for op in ("csr_scatter", "csr_gather", "csr_indexed", "deliver_delayed")
}
_MARK_DTYPES = np.float32, np.float64, np.int32, np.uint32


def after_readers(native: Callable[..., Any]) -> Callable[..., Any]:
    """The lowering rule of an op that overwrites its first operand. `native` also gets `marks`."""

    def rule(context: Any, *values: Any, **params: Any) -> Any:
        def with_marks(*operands: jax.Array) -> Any:
            return native(*operands[: len(values)], marks=operands[len(values) :], **params)

        marks = _marks_of_readers(values[0])
        dtypes = {mlir.dtype_to_ir_type(np.dtype(dtype)): dtype for dtype in _MARK_DTYPES}
        avals = [
            aval_like(context.avals_in[0], m.type.shape, dtypes[m.type.element_type]) for m in marks
        ]
        context = context.replace(avals_in=[*context.avals_in, *avals])
        return mlir.lower_fun(with_marks, multiple_results=False)(context, *values, *marks)

    return rule


def _marks_of_readers(value: Any) -> list[Any]:
    # Results of a call in another block, such as a branch of `cond`, are out of reach.
    around = mlir.ir.InsertionPoint.current.block
    calls = [use.owner for use in value.uses if use.operand_number == 0]
    return [
        call.results[1]
        for call in calls
        if call.operation.name == "stablehlo.custom_call"
        and call.attributes["call_target_name"].value in _READERS
        and call.operation.block == around
    ]
