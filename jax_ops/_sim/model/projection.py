"""Connections between neurons, with their delays and plasticity."""

import math
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np

from jax_ops._arrays import (
    MAX_AXIS,
    AnyArray,
    as_array,
    as_flag,
    check_range,
    extremes,
    is_concrete,
    is_integer,
    to_jax_with_extremes,
)
from jax_ops._jax import eagerly
from jax_ops._k2.graph import K2Tree
from jax_ops._sim.model.clock import fractional_steps, steps_per_ms
from jax_ops._sim.model.node import Node, check_finite, check_kind, static
from jax_ops._sim.model.population import as_group
from jax_ops._sim.model.rules import Rule
from jax_ops._sparse.dense import as_entries, as_matrix
from jax_ops._sparse.matrix import CSC, CSR
from jax_ops._synapse.delay import Timing
from jax_ops._synapse.low_rank import LowRank
from jax_ops._synapse.procedural import Procedural

MAX_DELAY_STEPS = 2**15 - 1


class Projection(Node):
    """Takes the spikes of `source` through `W` to a synapse of `target`.

    Args:
        W: `[source.size, target.size]`: a `CSR`, or a dense array, all of whose values are entries.
            Without plasticity, also a `LowRank`, or a `Procedural`, which has one delay. A `K2Tree`
            is expanded.
        synapse: Its name, which may be left out if the target has only one.
        delay: In ms, rounded to the nearest step and up from halfway: one number, a matrix with
            `W`'s structure, or an array in the order of `W.data`. The least and the default is
            one step, with which a spike acts in the next step.
        delay_steps: The same in whole steps. uint8 takes the least memory.
        interpolate: Whether the two steps around a `delay` share its spike, which gives the delay a
            derivative.
        plasticity: What happens on its edges. The weights are then part of the state.
        frozen: Whether the rule leaves the weights alone. All else goes on, with the same state.
        name: The key of plastic weights in the state. The default is like "cells_to_cells".
    """

    source: Any = static()
    target: Any = static()
    W: Any
    synapse: str | None = static(default=None)
    _: KW_ONLY
    delay: Any = None
    delay_steps: Any = None
    interpolate: bool = static(default=False)
    plasticity: Rule | None = None
    frozen: bool = static(default=False)
    name: str = static(default="")

    def __post_init__(self) -> None:
        source, target = as_group("source", self.source), as_group("target", self.target)
        self._set(W=_as_weights(self.W), interpolate=as_flag("interpolate", self.interpolate))
        if (structure := structure_of(self)) is not None:
            self._set(
                **{x: as_entries(x, getattr(self, x), structure) for x in ("delay", "delay_steps")}
            )
        check_kind("synapse", self.synapse, str | None, "the name of a synapse")
        check_kind("plasticity", self.plasticity, Rule | None, "a Rule, such as an STDP, or None")
        self._set(frozen=as_flag("frozen", self.frozen))
        check_kind("name", self.name, str, "a string")
        if self.W.shape != (shape := (source.size, target.size)):
            raise ValueError(f"W must have shape {shape}, sources by targets, got {self.W.shape}")
        if structure is not None and structure.nnz > MAX_AXIS:
            raise ValueError(f"a projection may have {MAX_AXIS} entries; split it by source")
        for part in {LowRank: ("U", "V"), Procedural: ("weights",)}.get(type(self.W), ("data",)):
            check_finite(f"W.{part}", getattr(self.W, part))
        if self.plasticity and not isinstance(self.W, CSR):
            raise TypeError("plasticity needs a weight for each entry; give W.tocsr()")
        if structure is None and (self.W._is_transposed or source._chosen or target._chosen):
            raise TypeError(
                "a Procedural must not be transposed, and must join populations or slices; give "
                "W.tocsr()"
            )
        if self.plasticity:
            self._place_rule(self.plasticity)
        if self.delay is not None and self.delay_steps is not None:
            raise TypeError("give delay or delay_steps, not both")
        if self.interpolate and (self.delay is None or self.plasticity):
            raise TypeError("interpolate needs a delay in ms, and a projection without plasticity")
        name = self.name or f"{source.population}_to_{target.population}"
        self._set(source=source, target=target, name=name)
        self._store()

    def _place_rule(self, rule: Rule) -> None:
        """Makes matrices of parameters that differ by entry, so that they stay on their entries."""
        matrices = {}
        for name, value in rule._parameters().items():
            if isinstance(value, CSR):
                self.W._shares_structure(name, value)
            elif np.shape(value) not in ((), (self.W.nnz,)):
                raise ValueError(
                    f"{name} must be one number, or one for each of the {self.W.nnz} entries, got "
                    f"shape {np.shape(value)}"
                )
            elif np.ndim(value):
                self.W._check_bare(name, value)
                matrices[name] = self.W.with_data(value)
        rule._check_weights(self.W.data)
        self._set(plasticity=rule._changed(**matrices) if matrices else rule)

    def _store(self) -> None:
        """Puts the delays in the types that kernels read, and gives plasticity its columns."""
        self._set(W=self.W._with_view() if self.plasticity else self.W)
        if self.delay is None and self.delay_steps is None:
            return
        name, values, given = delays_of(self)
        if name == "delay_steps":
            check_range(name, values, 1, MAX_DELAY_STEPS, f"must be from 1 to {MAX_DELAY_STEPS}")
        with eagerly():
            if isinstance(values, np.ndarray) and not values.ndim:
                self._set(**{name: values.item()})
            elif name == "delay":
                dtype = float if self.interpolate else np.float32
                values = to_jax_with_extremes(name, values, dtype)
                self._set(delay=given.with_data(values) if given else values)
            elif not given and is_concrete(values):
                narrowest = np.min_scalar_type(extremes(values)[1] if values.size else 1)
                self._set(delay_steps=to_jax_with_extremes(name, values, narrowest))
            elif not given:
                self._set(delay_steps=values)

    def _load(self, fields: dict[str, Any]) -> None:
        super()._load(fields)
        self._store()

    def replace(self, **changes: Any) -> Self:
        name, values, given = delays_of(self)
        changes["W"] = _as_weights(changes.get("W", self.W))
        old, W = structure_of(self), structure_of(self._changed(W=changes["W"]))
        if old and W and W is not old and values.size > 1 and not (given or name in changes):
            # Kept delays belong to the old entries, so the new ones must be the same.
            changes[name] = old._unchecked(old.shape, values, old.indices, old.indptr)
            if W._shares_structure(name, changes[name]) is True and not W._is_reordered:
                del changes[name]
        return super().replace(**changes)


def _as_weights(W: Any) -> CSR | LowRank | Procedural:
    if isinstance(W, LowRank) and not isinstance(W.graph, CSR):
        return LowRank(W.graph.tocsr(), W.U, W.V)
    if isinstance(W, K2Tree):
        return W.tocsr()
    return W if isinstance(W, LowRank | Procedural) else as_matrix("W", W)


def structure_of(projection: Projection) -> CSR | None:
    """Its entries, unless they are never stored."""
    W = projection.W.graph if isinstance(projection.W, LowRank) else projection.W
    return W if isinstance(W, CSR) else None


def waits_at_source(projection: Projection) -> bool:
    """Whether its spikes reach the edges after their delay, and not at once."""
    return projection.plasticity is not None and projection.plasticity._waits_for_arrival()


def bare_rule(projection: Projection, rule: Rule) -> Rule:
    """Its rule with arrays in the order of `W.data`."""
    W, parameters = projection.W, rule._parameters().items()
    return rule._changed(**{k: W.with_data(x).data for k, x in parameters if isinstance(x, CSR)})


def delays_of(projection: Projection) -> tuple[str, AnyArray, CSR | CSC | None]:
    """The field that has them, their values, and the matrix that those are on, if any."""
    name, W = "delay_steps" if projection.delay is None else "delay", structure_of(projection)
    value = getattr(projection, name)
    given = value if isinstance(value, CSR | CSC) else None
    values = as_array(name, given.data if given else 1 if value is None else value)
    if W is None:
        if given or values.ndim:
            raise ValueError(f"a Procedural has one {name}, got shape {values.shape}")
    elif given:
        W._shares_structure(name, given)
    elif values.shape not in ((), (W.nnz,)):
        raise ValueError(f"{name} must have shape () or ({W.nnz},), got {values.shape}")
    else:
        W._check_bare(name, values)
    if name == "delay_steps" and values.size and not is_integer(values):
        raise TypeError(f"delay_steps must be integers, got dtype {values.dtype}")
    return name, values, given


def timed_delays(projection: Projection, dt: float, most: int) -> tuple[AnyArray, Timing]:
    """Its delays as kernels or `Taps` take them, where `most` steps are valid."""
    name, values, _ = delays_of(projection)
    if name == "delay_steps":
        return values, Timing(1, most)
    if projection.interpolate:
        return fractional_steps(values, dt, most), Timing(1, most)
    return values.astype(np.float32), Timing(1, most, steps_per_ms(dt))


def least_delay(projection: Projection, dt: float) -> int | None:
    """In steps, no more than the least. None if that is traced."""
    if not is_concrete(delays_of(projection)[1]):
        return None
    with eagerly():
        values, timing = timed_delays(projection, dt, MAX_DELAY_STEPS)
        least = np.array(
            extremes(values)[0] if values.size else MAX_DELAY_STEPS,
            values.dtype if values.size else int,
        )
    # The last slot of a ring shares with the one before it.
    return max(int(timing.in_steps(least) if values.size else least) - projection.interpolate, 1)


def longest_delay(projection: Projection, dt: float, most: int | None) -> int | None:
    """In steps, the longest there may be. None if that is traced."""
    if not is_concrete(delays_of(projection)[1]):
        return most
    with eagerly(), np.errstate(all="ignore"):
        values, timing = timed_delays(projection, dt, most or MAX_DELAY_STEPS)
        ends = timing.in_steps(np.array(extremes(values) if values.size else [], values.dtype))
        if not all(1 <= end <= timing.most for end in ends):
            rule = f"must be from 1 to {timing.most}, at dt = {dt} ms"
            steps = np.asarray(timing.in_steps(np.asarray(values)))
            check_range(f"in steps, {projection.name}'s delay", steps, 1, timing.most, rule)
    return most or math.ceil(ends.max(initial=1))
