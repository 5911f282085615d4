"""Spares a copy where one of our calls reads an array that a later one overwrites.

XLA orders calls by their operands alone. Nothing else says that `s @ W` has ended before
`update_on_pre(W, ...)` begins, so XLA would give the update a copy of all the weights. The update
therefore takes a token from each such earlier call as a further operand: its second result, which
is scratch that nothing else uses, and never empty. A call that is missed only costs that copy.
"""

from typing import Any

import jax

from jax_ops._bridge import target_name
from jax_ops._jax import Rule, earlier_calls, lower_fun
from jax_ops._rules import aval_like

_READERS = target_name("csr_product"), target_name("deliver_delayed")


def after_readers(native: Rule) -> Rule:
    """The lowering rule of an op that overwrites its first operand. `native` also gets `tokens`."""

    def rule(context: Any, *values: Any, **params: Any) -> Any:
        def with_tokens(*operands: jax.Array) -> Any:
            return native(*operands[: len(values)], tokens=operands[len(values) :], **params)

        tokens = [results[1] for target, results in earlier_calls(values[0]) if target in _READERS]
        avals = [aval_like(context.avals_in[0], shape, dtype) for _, shape, dtype in tokens]
        context = context.replace(avals_in=[*context.avals_in, *avals])
        lowered = lower_fun(with_tokens, multiple_results=False)
        return lowered(context, *values, *(token for token, *_ in tokens))

    return rule
