"""The examples in docstrings and in the manual run."""

import ast
import doctest
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.support import assert_close, assert_equal

ROOT = Path(__file__).parent.parent


def test_the_examples_of_docstrings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"jax": jax, "jnp": jnp}
    for module in jo, jo.connect, jo.sim, jo.parallel, jo.io:
        names |= {name: getattr(module, name) for name in module.__all__}
    runner, sources = (
        doctest.DocTestRunner(),
        {p: p.read_text() for p in ROOT.glob("jax_ops/**/*.py")},
    )
    for path, source in sources.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                text = ast.get_docstring(node) or ""
                runner.run(
                    doctest.DocTestParser().get_doctest(text, dict(names), path.name, None, 0)
                )
    assert (runner.failures, runner.tries) == (0, sum(x.count(">>> ") for x in sources.values()))


def test_links_into_the_manual_lead_somewhere():
    """`make docs` checks those within it."""
    for page in ROOT.glob("*.md"):
        for name, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page.name, name, anchor)


def run_examples(page, count=1, only="", skip=0, **names):
    blocks = [text.split("```")[0] for text in (ROOT / page).read_text().split("```python")[1:]]
    for block in [block for block in blocks if only in block][skip:][:count]:
        exec(block, names)
    return names


def test_readme_examples():
    names = run_examples("README.md", 3)
    assert names["gradient"].any() and 5 < names["counts"].mean() < 100
    assert_equal(names["arrivals"], [0, 2.5, 1])


def tutorial(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    names = run_examples(f"docs/tutorials/{name}.md", None)
    names["plt"].close(names["figure"])
    assert (folder / f"{name}.png").stat().st_size
    return names


def test_training_tutorial(tmp_path, monkeypatch):
    assert tutorial("train", tmp_path, monkeypatch)["accuracy"] > 0.9


def test_simulation_tutorial(tmp_path, monkeypatch):
    names = tutorial("simulate", tmp_path, monkeypatch)
    assert 15 < names["rates"].min() < names["rates"].max() < 30
    given = {name: names[name] for name in ("jax", "sim", "network", "cells")}
    key = jax.random.key(0)
    counts = run_examples("docs/distributed.md", **given, key=key)["counts"]
    assert counts.shape == (4000,) and counts.all()


def test_connectome_tutorial(tmp_path, monkeypatch):
    fired = np.asarray(tutorial("connectome", tmp_path, monkeypatch)["spikes"].values.unpack())
    assert np.all(np.diff(fired.reshape(-1, 5, 100).any(2).argmax(0)) > 0)


def test_layers_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = 1.0 * jax.random.bernoulli(key := jax.random.key(0), 0.5, (20, 2, 100))
    names = run_examples("docs/layers.md", 2, jax=jax, jo=jo, key=key, spikes=x)
    assert names["potentials"].any()
    assert_close(names["loaded"](x), names["potentials"], 1e-4)


def test_k2_tree_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"W": jo.CSR.fromdense(np.tri(8)), "sources": 1, "targets": 0, "s": np.ones(8, bool)}
    names = run_examples("docs/sparse.md", only="K2Tree", jo=jo, **given)
    assert_equal(names["arrivals"], np.arange(8, 0, -1))


def test_scan_example():
    weights = {"W_in": jnp.ones((5, 256)), "W_recurrent": jnp.eye(256), "decay": 0.9}
    names = run_examples("docs/scan.md", jnp=jnp, jo=jo, inputs=jnp.ones((3, 32, 5)), **weights)
    assert names["report"].fused and names["spikes"].all()


def test_synapses_example():
    key, other_key = jax.random.split(jax.random.key(0))
    given = {"jax": jax, "jnp": jnp, "jo": jo, "key": key, "other_key": other_key, "n": 200}
    names = run_examples("docs/synapses.md", **given)
    start = names["W"], names["ring"], jnp.linspace(0, 1, 200), jnp.zeros(200)
    (W, *_), spikes = jax.lax.scan(names["advance"], start, jnp.arange(100))
    assert spikes.any(axis=0).all() and (W.data != names["W"].data).any()


def test_rule_examples():
    names = run_examples("docs/rules.md", 3, sim=jo.sim, np=np, jax=jax, jnp=jnp)
    assert_close(names["weights"][:, 0], np.array([0.5, 0.5, 0.5 + 0.005 * np.exp(-10 / 20)]), 1e-6)
    source, neuron = names["source"], jo.sim.LI(tau=1)
    a, b = (
        jo.sim.Population("a", 1, neuron, {"own": names["Saturating"](tau=np.inf)}),
        jo.sim.Population("b", 1, neuron),
    )
    links = [
        jo.sim.Projection(source, a, np.array([[50.0]])),
        jo.sim.Projection(a, b, np.array([[2.0]]), plasticity=names["Graded"]()),
    ]
    network = jo.sim.Network([source, a, b], links, [jo.sim.Constant(a, 1)])
    after = network.run(network.init(), 500)[0].variables
    v = after["a"]["v"]
    assert_close(
        (v * (1 + jax.nn.sigmoid(v / 20)), after["b"]["v"]), (np.ones(1), 2 * np.tanh(v)), 1e-4
    )


def test_integrator_example():
    names = run_examples("docs/simulation.md", only="runge_kutta", sim=jo.sim)
    cells = jo.sim.Population("cells", 2, names["FitzHughNagumo"]())
    network = jo.sim.Network([cells], inputs=[jo.sim.Constant(cells, [-1, 0.8])])
    silent, driven = network.run(network.init(jax.random.key(0)), 4000, jo.sim.Counts(cells))[1]
    assert silent == 0
    assert driven >= 10


def test_gradient_of_a_run_example():
    synapses = {"ge": jo.sim.Conductance(tau=5, reversal=0)}
    cells = jo.sim.Population("cells", 3, jo.sim.LIF(tau=jnp.array([5, 9, 14.0])), synapses)
    given = {"cells": cells, "weights": jnp.full((3, 3), 0.1), "delays": jnp.full((3, 3), 1.25)}
    names = run_examples("docs/simulation.md", only="jax.grad", jax=jax, sim=jo.sim, **given)
    assert all(x.shape == (3, 3) and abs(x).min() > 0 for x in names["gradients"])


def test_templates_example():
    traces = jnp.arange(2000, dtype="int16").reshape(1000, 2)
    given = {"jo": jo, "traces": traces, "times": [100, 200, 5], "units": [7, 7, 7]}
    names = run_examples("docs/templates.md", **given)
    assert (names["templates"][7, 30, 0], names["noise"][7, 30, 0]) == (300, 100)


def test_recordings_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_examples("docs/recordings.md", jo=jo, voltages=jnp.full((1500, 3), 2.5))
    assert capsys.readouterr().out.split() == ["2.5", "2.5"]


def test_distributed_examples():
    W, spikes = jo.CSR.fromdense([[0.0, 2.0], [3.0, 0.0]]), jnp.ones((4, 2), bool)
    given = {"jax": jax, "jnp": jnp, "jo": jo, "W": W, "spikes": spikes, "v": [1.5, 0.5]}
    names = run_examples(
        "docs/distributed.md", 3, skip=1, **given, f=lambda s: s @ W, args=[spikes]
    )
    assert_equal(names["gradient"], [16, 24])
    assert_equal(names["v"], [0, 2.5])
