import re

import numpy as np

from examples import balance, coba_sim, decision, microcircuit, reservoir
from tests.support import needs_gpu, run_example

PNG = b"\x89PNG"


def test_coba(tmp_path, monkeypatch, capsys):
    path = tmp_path / "a.png"
    printed = run_example(coba_sim, monkeypatch, capsys, "--duration", 200, "--plot", path)
    assert 15 < float(re.search(r"mean rate: (\S+) Hz", printed)[1]) < 30
    assert path.read_bytes().startswith(PNG)


def test_inhibition_learns_to_balance(tmp_path, monkeypatch, capsys):
    options = "--neurons", 1000, "--duration", 4000, "--plot", tmp_path / "a.png"
    first, last, target = np.float64(
        re.findall(r"(\S+) Hz", run_example(balance, monkeypatch, capsys, *options))
    )
    assert first > 100 and target / 2 < last < 2 * target


def test_the_evidence_decides_and_the_choice_is_held(tmp_path, monkeypatch, capsys):
    printed = run_example(
        decision, monkeypatch, capsys, "--coherence", -0.8, "--plot", tmp_path / "a.png"
    )
    a, b = np.float64(re.findall(r"(\S+) Hz", printed))
    assert a < 3 and b > 10


def test_the_reservoir_beats_the_readout_alone(monkeypatch, capsys):
    printed = run_example(reservoir, monkeypatch, capsys)
    alone, unconnected, connected = np.float64(re.findall(r"(\S+)%", printed)).reshape(-1, 3).T
    assert alone.max() < 55 and connected.min() > 80 and connected.mean() > unconnected.mean()


def microcircuit_rates(python, *arguments):
    run = python(microcircuit.__file__, *arguments)
    assert run.returncode == 0, run.stderr
    return np.float64(re.findall(r"^L\w+ +(\S+)", run.stdout, re.MULTILINE))


def test_a_small_microcircuit_keeps_its_rates_within_a_factor(python, tmp_path):
    rates = microcircuit_rates(
        python, "--scale", 0.1, "--duration", 500, "--plot", tmp_path / "a.png"
    )
    assert (abs(np.log(rates / microcircuit.REFERENCE_HZ)) < np.log(2.5)).all()
    assert (tmp_path / "a.png").read_bytes().startswith(PNG)


@needs_gpu
def test_the_full_microcircuit_has_the_reference_rates(python):
    np.testing.assert_allclose(microcircuit_rates(python), microcircuit.REFERENCE_HZ, rtol=0.15)
