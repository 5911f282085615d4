"""Makes a `Cycle` of some equations and carries of a step."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._jax import part_of, source_line, variables, zeros_of
from jax_ops._scan import products
from jax_ops._scan.cycle import Cycle
from jax_ops._scan.loop import Arrays, Operands, Wiring, cut
from jax_ops._scan.rings import ABSORBED, TRANSFERS, Reader, Rings, ring_variables
from jax_ops._scan.scalar import NotElementwise, Whole
from jax_ops._scan.transfers import Transfer


class Fused:
    """Raises `NotElementwise` if it cannot be.

    Args:
        outputs: The variables that other parts read.
        spiking: Those that hold spikes.
    """

    def __init__(
        self,
        closed: Any,
        equations: Sequence[Any],
        carries: Sequence[Any],
        outputs: Sequence[Any],
        fixed: set[Any],
        spiking: set[Any],
    ) -> None:
        self.products = [x for x in equations if x.primitive.name == "dot_general"]
        sparse = [x for x in equations if x.primitive.name in TRANSFERS]
        skipped = "dot_general", *TRANSFERS, *ABSORBED
        others = [x for x in equations if x.primitive.name not in skipped]
        hidden = ring_variables(sparse)
        self._state = [x.outvars[0] for x in carries if x.outvars[0] not in hidden]
        after = [x.invars[0] for x in carries if x.outvars[0] not in hidden]
        read = variables([*(x for each in others for x in each.invars), *after, *outputs])
        self._rings = None
        if sparse:
            makers = {x: equation for equation in closed.jaxpr.eqns for x in equation.outvars}
            own = [x for x in carries if x.outvars[0] in hidden]
            self._rings = rings = Rings(sparse, own, makers, set(read))
            self._real, sent, self.results = rings.real, rings.operands, rings.results
            wiring = Wiring(transfers=tuple(rings.transfers), rings=tuple(rings.rings))
        else:
            self._real, sent = products.real_of(self.products), [x.invars[0] for x in self.products]
            self.results = [x.outvars[0] for x in self.products]
            wiring = Wiring(
                transfers=tuple(Transfer("multiply", x.aval.shape[-1]) for x in self.results),
                is_exact=any(map(products.is_exact, self.products)),
                has_spikes=spiking.issuperset(variables(sent)),
            )

        made = {*self._state, *self.results, *(x for each in others for x in each.outvars)}
        given = [x for x in variables([*read, *sent]) if x not in made]
        if lacking := next((x for x in equations if set(x.outvars) & set(given)), None):
            raise NotElementwise(lacking.primitive.name + source_line(lacking))
        self._parameters, self._inputs = ([x for x in given if (x in fixed) == k] for k in (1, 0))
        known = [*self._parameters, *self._state, *self._inputs, *self.results]
        self._function = part_of(closed, others, known, [*after, *outputs, *sent])
        self._outputs = len(outputs)

        widest = max((x.aval for x in (*made, *sent)), key=lambda x: x.shape[-1:])
        has_floats = any(jnp.issubdtype(x.aval.dtype, jnp.floating) for x in self._state)
        # A kernel takes its shape from a state, and its backward pass needs one of floats.
        self._spare = [self.results[0].aval] if sparse and not has_floats else []
        self._whole = Whole(widest.shape, bool(sparse))
        traced, shapes = jax.make_jaxpr(
            lambda: self._operands(lambda x: zeros_of(x.aval), 1), return_shape=True
        )()
        avals = jax.tree.unflatten(jax.tree.structure(shapes), traced.out_avals)
        self.cycle = Cycle(self._step, avals, wiring, self._whole)

    def _step(self, parameters: Arrays, state: Arrays, inputs: Arrays) -> Any:
        (parameters, spoilers), (state, spare) = (
            cut(parameters, len(self._parameters)),
            cut(state, len(self._state)),
        )
        xs, results = cut(inputs, len(self._inputs))
        if self._rings:
            results = [x + spoilers[k] for x, k in zip(results, self._rings.origins, strict=True)]
        results = [x.astype(y.aval.dtype) for x, y in zip(results, self.results, strict=True)]
        found = self._function(*parameters, *state, *xs, *results)
        after, ys, sent = cut(found, len(state), self._outputs)
        return after + spare, ys + [x.astype(self._real) for x in sent], []

    def _operands(self, read: Reader, steps: int) -> Operands:
        parameters, state, xs = (
            list(map(read, x)) for x in (self._parameters, self._state, self._inputs)
        )
        if not self._rings:
            matrices = [read(x.invars[1]).astype(self._real) for x in self.products]
            return Operands(parameters, matrices, state, xs, [], [])
        matrices, spoilers = self._rings.arrays(read, steps)
        rings = [
            read(x.outvars[0]) + spoiler
            for x, spoiler in zip(self._rings.carries, spoilers, strict=False)
        ]
        parameters += [*spoilers, jnp.arange(self._whole.shape[-1], dtype=np.int32)]
        return Operands(
            parameters, matrices, state + list(map(zeros_of, self._spare)), xs, rings, []
        )

    def __call__(self, read: Reader, steps: int) -> tuple[dict[Any, jax.Array], Arrays]:
        """The last value of each carry, and the outputs."""
        state, ys, rings = self.cycle(self._operands(read, steps), steps)
        names = [
            *self._state,
            *(x.outvars[0] for x in (self._rings.carries if self._rings else ())),
        ]
        return dict(zip(names, state[: len(self._state)] + rings, strict=True)), ys
