"""The examples in docstrings and in the manual run."""

import doctest
import importlib
import pkgutil
from pathlib import Path

import jax
import jax.numpy as jnp

import jax_ops as jo
from tests.support import assert_equal


def test_docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(jo.__path__, "jax_ops.")]
    modules = [jo, *map(importlib.import_module, names)]
    results = [doctest.testmod(module, extraglobs={"jax": jax, "jnp": jnp}) for module in modules]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def run_first_example(page, **names):
    text = (Path(__file__).parent.parent / page).read_text()
    exec(text.split("```python")[1].split("```")[0], names)
    return names


def test_readme_example():
    names = run_first_example("README.md")
    assert_equal(names["spikes"] @ names["W"], [0, 2.5, 1])


def test_synapses_example():
    key, other_key = jax.random.split(jax.random.key(0))
    given = {"jax": jax, "jnp": jnp, "jo": jo, "key": key, "other_key": other_key, "n": 200}
    names = run_first_example("docs/synapses.md", **given)
    start = names["W"], names["ring"], jnp.linspace(0, 1, 200), jnp.zeros(200)
    (W, *_), spikes = jax.lax.scan(names["advance"], start, jnp.arange(100))
    assert spikes.any(axis=0).all() and (W.data != names["W"].data).any()


def test_simulation_example():
    assert 15 < run_first_example("docs/simulation.md")["counts"].mean() < 30


def test_templates_example():
    traces = jnp.arange(2000, dtype="int16").reshape(1000, 2)
    given = {"jo": jo, "traces": traces, "times": [100, 200, 5], "units": [7, 7, 7]}
    names = run_first_example("docs/templates.md", **given)
    assert (names["templates"][7, 30, 0], names["noise"][7, 30, 0]) == (300, 100)


def test_recordings_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_first_example("docs/recordings.md", jo=jo, voltages=jnp.full((1500, 3), 2.5))
    assert capsys.readouterr().out.split() == ["2.5", "2.5"]
