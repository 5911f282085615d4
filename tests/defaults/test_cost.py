"""Work grows no faster than the job."""

import json
import re

import jax
import numpy as np
import pytest

import jax_ops as jo
from jax_ops import sim
from tests.sim.networks import Summer
from tests.support import assert_equal


def test_slices_of_an_input_are_drawn_and_sampled_together(rng):
    cells, values = sim.Population("cells", 1000, Summer(threshold=np.inf)), rng.random((3, 1000))
    cuts = [slice(i, i + 37) for i in range(0, 1000, 37)]
    inputs = [sim.Poisson(cells[cut], 0) for cut in cuts]
    inputs += [sim.Timed(cells[cut], values[:, cut], start=cut.start % 2) for cut in cuts]
    network = sim.Network([cells], inputs=inputs)
    run, state = jax.jit(lambda state: network.run(state, 1)[0]), network.init(jax.random.key(0))
    text = run.lower(state).as_text().replace("\\22", '"')
    (described,) = json.loads(re.search(r'plan = "({.*?})"[,}]', text)[1])["populations"]
    assert (len(described["layers"]), str(described).count("poisson")) == (1, 1)
    assert_equal(
        run(state).variables["cells"]["v"], np.float32(values[0]) * (np.arange(1000) // 37 % 2 == 0)
    )


@pytest.mark.parametrize("weights", [1.0, jax.nn.initializers.normal(0.1)])
def test_matrices_of_many_sizes_compile_little(caplog, weights):
    with jax.log_compiles():
        build = lambda seed: jo.connect.fixed_probability(
            jax.random.key(seed), (99, 99), 0.3, weights
        )
        sizes = {build(seed).nnz for seed in range(40)}
    assert len(sizes) > 30 and caplog.text.count("Compiling") < 15
