"""The examples in docstrings and in the manual run."""

import doctest
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from docs import make_reference
from tests.support import assert_close, assert_equal

ROOT = Path(__file__).parent.parent


def test_the_reference_is_what_the_docstrings_say():
    assert make_reference.PAGE.read_text() == make_reference.reference(), "run `make docs`"


def test_the_examples_of_the_reference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"jax": jax, "jnp": jnp}
    for module in make_reference.MODULES:
        names |= make_reference.public(module)
    text = make_reference.reference().replace("```", "")
    test = doctest.DocTestParser().get_doctest(text, names, "api.md", None, 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    in_source = sum(path.read_text().count(">>> ") for path in ROOT.glob("jax_ops/**/*.py"))
    assert (failed, attempted) == (0, in_source)


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page.name, name, anchor)


def run_examples(page, count=1, only="", **names):
    blocks = [text.split("```")[0] for text in (ROOT / page).read_text().split("```python")[1:]]
    for block in [block for block in blocks if only in block][:count]:
        exec(block, names)
    return names


def test_readme_example():
    names = run_examples("README.md")
    assert_equal(names["spikes"] @ names["W"], [0, 2.5, 1])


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


def test_simulation_example():
    assert 15 < run_examples("docs/simulation.md")["counts"].mean() < 30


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
    names = run_examples("docs/distributed.md", 3, **given, f=lambda s: s @ W, args=[spikes])
    assert_equal(names["gradient"], [16, 24])
    assert_equal(names["v"], [0, 2.5])
