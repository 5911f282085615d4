"""What a probe has recorded, with its times and its neurons."""

from typing import Any, Self

import jax
import numpy as np

from jax_ops._arrays import as_size, concrete
from jax_ops._bits.pack import pack_bits
from jax_ops._sim.model.clock import as_time
from jax_ops._sim.model.node import Node, check_kind, static
from jax_ops._sim.model.population import Group, as_choice
from jax_ops._sim.model.probes import Counts, Probe, Spikes, Weights, stride_of
from jax_ops._sparse.packed import PackedSpikes


class Record(Node):
    """What `run` and `simulate` give for a probe with `labelled=True`. A pytree.

    `record[10:20, [3, 1]]` takes rows and columns, also in a batch from `vmap`. Counts have only
    columns.

    Attributes:
        values: What the probe gives without labels.
        clock: The step in which the run started, as two uint32.
        columns: Its neurons, or the entries of a projection.
        rows: Of those of the run.
        every: The steps from one of those to the next.
        is_raster: Whether it is of `Spikes`.
        variable: What a `Trace` or `Weights` has recorded.

    >>> source = SpikeSource("source", 9, times=[0.5, 2.0, 3.5], ids=[7, 4, 7])
    >>> network = Network([source], dt=0.5)
    >>> record = network.run(network.init(), 10, Spikes(source[4:]), labelled=True)[1]
    >>> [x.tolist() for x in spike_times(record.between(1, 5))]
    [[2.0, 3.5], [4, 7]]
    """

    values: Any
    clock: Any
    columns: Group = static()
    rows: range | None = static()
    every: int = static()
    is_raster: bool = static()
    dt: float = static()
    variable: str | None = static(default=None)

    @property
    def ids(self) -> np.ndarray:
        """Of each column: the neuron's index in its population, or the entry's in `W.data`."""
        return self.columns.ids

    @property
    def times(self) -> np.ndarray:
        """Of each row, in ms: the start of a raster's step, and the end of any other's."""
        if self.rows is None:
            raise TypeError("counts are over a whole run, and have no times")
        if (words := concrete(self.clock)) is None:
            raise TypeError("times are float64 on the host, so take them outside of jit and vmap")
        first = (words[..., 1:].astype(np.int64) << 32 | words[..., :1]) // self.every
        return (first + np.array(self.rows, np.int64) + (not self.is_raster)) * self.every * self.dt

    def between(self, start: float, stop: float) -> Self:
        """The rows from `start` up to `stop` ms."""
        times = self.times
        ends = [as_time(*x, least=0) - self.dt / 1024 for x in (("start", start), ("stop", stop))]
        counts = [np.unique((times < end).sum(-1)) for end in ends]
        if any(len(count) != 1 for count in counts):
            raise ValueError("the trials of this batch start at different times; take one first")
        return self[int(counts[0][0]) : int(counts[1][0])]

    def trial(self, number: int) -> Self:
        """One of a batch."""
        if np.ndim(self.clock) < 2:
            raise TypeError("this record is not of a batch")
        number = as_size("number", number, -len(self.clock), len(self.clock) - 1)
        return jax.tree.map(lambda x: x[number], self)

    def __getitem__(self, index: Any) -> Self:
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) > 1 + (self.rows is not None):
            raise IndexError("a record takes rows and columns; for one of a batch, call trial")
        if self.rows is None:
            return self._with_columns(*parts)
        rows, *columns = parts
        check_kind("the index of rows", rows, slice, "a slice")
        values = jax.tree.map(lambda x: x[..., rows, :], self.values)
        own = self._changed(values=values, rows=self.rows[rows])
        return own._with_columns(*columns) if columns else own

    def _with_columns(self, chosen: Any) -> Self:
        chosen = chosen if isinstance(chosen, slice) else as_choice(chosen, self.columns.size)
        columns, values = self.columns[chosen], self.values
        if isinstance(values, PackedSpikes):
            values = PackedSpikes(pack_bits(values.unpack()[..., chosen]), columns.size)
        else:
            values = values[..., chosen]
        return self._changed(values=values, columns=columns)


def with_labels(probe: Probe, values: Any, clock: Any, dt: float) -> Record | None:
    """For a run that started at this clock."""
    if values is None:
        return None
    size = values.shape[-1]
    columns = Group(probe.projection, 0, size) if isinstance(probe, Weights) else probe.group
    rows = None if isinstance(probe, Counts) else range(values.shape[0])
    is_raster, variable = isinstance(probe, Spikes), getattr(probe, "variable", None)
    return Record(values, clock, columns, rows, stride_of(probe), is_raster, dt, variable)
