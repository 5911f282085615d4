"""Records as the objects of Neo, and as tables of pandas."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_ops._arrays import as_array, is_float
from jax_ops._extras import imported
from jax_ops._sim.model.clock import as_time
from jax_ops._sim.model.population import Group
from jax_ops._sim.model.record import Record
from jax_ops._sim.plots import spike_times
from jax_ops._sparse.packed import PackedSpikes


def _labelled(given: Any, dt: float | None) -> Record:
    """A bare record starts at time 0 and at neuron 0, and has a row for each `dt`."""
    if isinstance(given, Record):
        if dt is not None and as_time("dt", dt) != given.dt:
            raise ValueError(f"this record has a dt of {given.dt}, not {dt}; leave dt out")
        return jax.tree.map(np.asarray, given)
    if dt is None:
        raise TypeError("dt is needed, unless the run had labelled=True")
    values = given if isinstance(given, PackedSpikes) else np.asarray(as_array("record", given))
    is_raster, shape = isinstance(values, PackedSpikes) or values.dtype == bool, values.shape
    is_counts = not is_raster and len(shape) == 1
    is_trace = isinstance(values, np.ndarray) and is_float(values)
    if not (is_counts or ((is_raster or is_trace) and len(shape) == 2)):
        raise ValueError(
            f"a bare record must be of one trial, got shape {shape}; run with labelled=True"
        )
    rows, columns = None if is_counts else range(shape[0]), Group("", 0, shape[-1])
    return Record(values, np.zeros(2, np.uint32), columns, rows, 1, is_raster, as_time("dt", dt))


def _for_each(
    convert: Callable[[Record], Any], join: Callable[[list[Any]], Any], tree: Any, dt: Any
) -> Any:
    def one(record: Record) -> Any:
        if record.clock.ndim == 1:
            return convert(record)
        return join([one(record.trial(k)) for k in range(len(record.clock))])

    is_leaf = lambda x: isinstance(x, Record | PackedSpikes)  # noqa: E731
    return jax.tree.map(lambda x: one(_labelled(x, dt)), tree, is_leaf=is_leaf)


def _sizes(record: Record) -> dict[str, np.ndarray]:
    """Of its spikes, in the order of `spike_times`, if it has them."""
    values = record.values
    return (
        {"size": values[values != 0]} if isinstance(values, np.ndarray) and is_float(values) else {}
    )


def to_neo(record: Any, dt: float | None = None, *, units: str | None = None) -> Any:
    """A raster as a list with a `neo.SpikeTrain` for each neuron, or a trace as an `AnalogSignal`.

    A train's annotation `id`, and a signal's array annotation of that name, are the neurons'
    indexes. A batch gives a list over its trials, and a pytree of records a pytree.

    Args:
        record: From a run with `labelled=True`, which gives it its times and ids.
        dt: For a bare record, the ms from one row to the next.
        units: Of a trace. The default is mV for `v`, and none for other variables.
    """
    neo, ms = imported("neo", "neo"), imported("quantities", "neo").ms

    def convert(record: Record) -> Any:
        if record.rows is None or not record.rows or record.rows.step < 0:
            raise ValueError("Neo takes rasters and traces whose times rise, and no counts")
        (start, *_), named = record.times, {"population": record.columns.population}
        if not record.is_raster:
            return neo.AnalogSignal(
                record.values,
                units=units or ("mV" if record.variable == "v" else "dimensionless"),
                t_start=start * ms,
                sampling_period=record.rows.step * record.every * record.dt * ms,
                name=record.variable,
                array_annotations={"id": record.ids},
                **named,
            )
        (times, ids), sizes = spike_times(record), _sizes(record)
        order, span = (
            np.argsort(ids, kind="stable"),
            {"t_start": start, "t_stop": start + len(record.rows) * record.dt},
        )
        firsts, ends = (np.searchsorted(ids[order], record.ids, side) for side in ("left", "right"))
        trains = []
        for neuron, first, end in zip(record.ids.tolist(), firsts, ends, strict=True):
            own = {name: x[order[first:end]] for name, x in sizes.items()}
            trains.append(
                neo.SpikeTrain(
                    times[order[first:end]],
                    units="ms",
                    **span,
                    array_annotations=own,
                    id=neuron,
                    **named,
                )
            )
        return trains

    return _for_each(convert, list, record, dt)


def to_pandas(record: Any, dt: float | None = None) -> Any:
    """A record as a `DataFrame`, and a pytree of records as a pytree. The arguments are `to_neo`'s.

    A raster has a row for each spike, with `time_ms`, `id` and any `size`. A trace has the index
    `time_ms`, and a column for each id. Counts have the index `id`. In a batch, the index starts
    with `trial`.
    """
    pandas = imported("pandas", "pandas")

    def convert(record: Record) -> Any:
        ids = pandas.Index(record.ids, name="id")
        if record.rows is None:
            return pandas.DataFrame({"count": record.values}, ids)
        if record.is_raster:
            times, neurons = spike_times(record)
            return pandas.DataFrame({"time_ms": times, "id": neurons, **_sizes(record)})
        return pandas.DataFrame(
            record.values, pandas.Index(record.times, name="time_ms"), ids, copy=True
        )

    return _for_each(
        convert, lambda x: pandas.concat(dict(enumerate(x)), names=["trial"]), record, dt
    )
