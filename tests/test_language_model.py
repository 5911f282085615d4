"""`examples/spiking_llm.py`, on a pretrained model and on tiny ones that are made here.

`python -m tests.test_language_model FOLDER` saves the captured layers, for a machine that cannot
download the model.
"""

import json
import os
import re
import sys
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from tests.quant.reference import assert_product, rounded

MODEL, CAPTURED = "distilbert/distilgpt2", "distilgpt2_layers.npz"


@pytest.fixture(scope="module")
def llm():
    return pytest.importorskip("examples.spiking_llm", exc_type=ModuleNotFoundError)


def pretrained(llm):
    try:
        folder = llm.find(MODEL)
    except OSError as error:
        pytest.skip(f"the model could not be downloaded: {error}")
    return llm.load(folder), llm.cut_into_windows(folder, llm.default_text(), 1024, 512)


def dequantized(w):
    groups = np.split(np.asarray(w), np.arange(128, w.shape[-1], 128), axis=-1)
    scales = [abs(group).max(-1, keepdims=True) / 127 for group in groups]
    return np.hstack([np.round(g / s) * np.float64(s) for g, s in zip(groups, scales, strict=True)])


def with_formulas(model):
    """The model with the weights of `quantize_int8`, and the layer of `spike_linear`, in floats."""

    def linear(x, layer):
        threshold = jnp.clip(abs(x).mean(-1, keepdims=True) / 3, 1e-5, 1e4)
        return threshold * (jnp.round(x / threshold) @ layer.weight.T) + layer.bias, None

    def convert(block):
        linears = block.linears.items()
        return block._replace(
            linears={n: v._replace(weight=jnp.asarray(dequantized(v.weight))) for n, v in linears}
        )

    return model._replace(blocks=list(map(convert, model.blocks))), linear


@pytest.mark.many_launches
def test_perplexity_is_near_the_float_models(llm):
    model, windows = pretrained(llm)
    exact, _ = llm.evaluate(model, llm.float_linear, windows, "")
    spiking, _ = llm.evaluate(
        llm.quantize(model, 128), partial(llm.spiking_linear, k=3), windows, ""
    )
    assert 20 < exact < 35
    assert spiking == pytest.approx(exact, rel=0.1)


@pytest.mark.many_launches
def test_perplexity_equals_that_of_the_formulas(llm, x64):
    # In f32 a count on a tie may round either way, which changes those after it, and the perplexity
    # of a short text by a few percent. In f64 the two runs have the same counts.
    model, windows = pretrained(llm)
    model, windows = model._replace(embedding=model.embedding.astype(np.float64)), windows[:1, :128]
    expected, _ = llm.evaluate(*with_formulas(model), windows, "")
    spiking, _ = llm.evaluate(
        llm.quantize(model, 128), partial(llm.spiking_linear, k=3), windows, ""
    )
    assert spiking == pytest.approx(expected, rel=1e-6)


def capture(llm):
    """For each kind of layer, the one with the largest count: its input, weights and counts."""
    model, windows = pretrained(llm)
    model = llm.quantize(model, 128)
    linear = lambda x, layer: (jo.spike_linear(x, layer.weight), x)
    _, inputs = llm.evaluate(model, linear, windows[:1, :200], "")
    arrays = {}
    for name in inputs[0]:
        block = np.argmax([abs(jo.dynamic_spikes(x[name])[0]).max() for x in inputs])
        x, Q = inputs[block][name], model.blocks[block].linears[name].weight
        parts = {"x": x, "values": Q.values, "scales": Q.scales, "counts": jo.dynamic_spikes(x)[0]}
        arrays |= {f"{name}/{part}": np.asarray(array) for part, array in parts.items()}
    return arrays


@pytest.fixture(scope="module")
def captured(request):
    saved = Path(os.environ.get("JAX_OPS_TEST_DATA", ".")) / CAPTURED
    return dict(np.load(saved)) if saved.exists() else capture(request.getfixturevalue("llm"))


@pytest.mark.many_launches
def test_captured_activations(captured):
    names = {key.split("/")[0] for key in captured}
    assert max(abs(captured[f"{name}/counts"]).max() for name in names) > 512
    for name in names:
        x, values, scales, counts = (
            captured[f"{name}/{p}"] for p in ("x", "values", "scales", "counts")
        )
        differs = np.asarray(jo.dynamic_spikes(x)[0]) != counts
        quotients = x / (abs(np.float64(x)).mean(-1, keepdims=True) / 3)
        assert np.all(abs(quotients[differs] % 1 - 0.5) < 1e-6 * abs(quotients[differs]))
        # More outputs, and fewer rows, each lead to other kernels.
        for copies in 1, 16_000 // len(values):
            Q = jo.QuantizedInt8(np.tile(values, (copies, 1)), np.tile(scales, (copies, 1)))
            for rows in slice(16), slice(None):
                assert_product(jo.spike_linear(x[rows], Q), rounded(x[rows]), Q)


WORDS = list("abcdefgh")
LLAMA = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 4}
LLAMA |= {"rms_norm_eps": 1e-5, "max_position_embeddings": 16}
GPT2 = {
    "model_type": "gpt2",
    "n_layer": 1,
    "n_head": 4,
    "layer_norm_epsilon": 1e-5,
    "n_positions": 16,
}


def tensor_shapes(config):
    if config["model_type"] == "llama":
        layer = {f"self_attn.{n}_proj": (16 if n in "kv" else 32, 32) for n in "qkvo"}
        layer |= {"mlp.gate_proj": (48, 32), "mlp.up_proj": (48, 32), "mlp.down_proj": (32, 48)}
        layer |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
        shapes = {f"model.layers.0.{name}": shape for name, shape in layer.items()}
        shapes |= {"model.embed_tokens": (8, 32), "model.norm": (32,), "lm_head": (8, 32)}
        return {f"{name}.weight": shape for name, shape in shapes.items()}
    layer = {"attn.c_attn": (32, 96), "attn.c_proj": (32, 32), "mlp.c_fc": (32, 48)}
    layer |= {"mlp.c_proj": (48, 32), "ln_1": (32,), "ln_2": (32,)}
    shapes = {f"h.0.{name}": shape for name, shape in layer.items()} | {"ln_f": (32,)}
    biases = {f"{name}.bias": shape[-1:] for name, shape in shapes.items()}
    shapes |= {"wte": (8, 32), "wpe": (16, 32)}
    return biases | {f"{name}.weight": shape for name, shape in shapes.items()}


def make_model(folder, rng, config):
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers

    shapes = tensor_shapes(config)
    tensors = {
        name: rng.normal(0, 0.3, shape).astype(jnp.bfloat16) for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(
        models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="a")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "text").write_text(" ".join(rng.choice(WORDS, 40)))


def run(llm, monkeypatch, folder, *options):
    arguments = [folder, "--text", folder / "text", "--plot", folder / "plot.png", *options]
    monkeypatch.setattr(sys, "argv", ["spiking_llm.py", *map(str, arguments)])
    llm.main()


@pytest.mark.parametrize("config", [LLAMA, GPT2], ids=lambda config: config["model_type"])
def test_a_local_folder(llm, rng, tmp_path, monkeypatch, capsys, config):
    make_model(tmp_path, rng, config)
    run(llm, monkeypatch, tmp_path, "-k", 100)
    printed = capsys.readouterr().out
    exact, spiking = map(float, re.search(r"([\d.]+) float, ([\d.]+) spiking", printed).groups())
    assert spiking == pytest.approx(exact, rel=0.01)
    assert "32 tokens" in printed
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", json.dumps(LLAMA | {"model_type": "t5"}), "model_type must be"),
        (
            "config.json",
            json.dumps(LLAMA | {"rope_scaling": {"factor": 8}}),
            "rope_scaling must be",
        ),
        ("config.json", json.dumps(LLAMA | {"num_hidden_layers": 2}), "it has no 'layers.1."),
        ("config.json", "{", "cannot run"),
        ("model.safetensors", "cut short", "cannot run"),
        ("model.safetensors", None, "no model.safetensors"),
        ("tokenizer.json", None, "cannot run"),
        ("text", "a", "at least two tokens"),
        ("text", None, "cannot read"),
    ],
)
def test_bad_folders(llm, rng, tmp_path, monkeypatch, capsys, file, content, message):
    make_model(tmp_path, rng, LLAMA)
    (tmp_path / file).unlink()
    if content is not None:
        (tmp_path / file).write_text(content)
    with pytest.raises(SystemExit):
        run(llm, monkeypatch, tmp_path)
    assert message in capsys.readouterr().err


def test_a_tokenizer_of_another_model(llm, rng, tmp_path, monkeypatch, capsys):
    make_model(tmp_path, rng, LLAMA)
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["z"] = len(WORDS)
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "text").write_text("a z b")
    with pytest.raises(SystemExit):
        run(llm, monkeypatch, tmp_path)
    assert "tokens that its weights do not" in capsys.readouterr().err


if __name__ == "__main__":
    from examples import spiking_llm

    np.savez_compressed(Path(sys.argv[1]) / CAPTURED, **capture(spiking_llm))
