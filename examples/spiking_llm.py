"""Runs a pretrained language model on spike counts and INT8 weights, beside the float model.

Every linear layer of every block becomes `jo.spike_linear`. It prints perplexity, spike sparsity
and weight memory, and plots the counts. Needs `pip install 'jax-ops[examples]'`.
"""

import argparse
import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from matplotlib.figure import Figure
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tqdm import tqdm

import jax_ops as jo

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "tokenizer.json", "model*.safetensors"]
# Every Python has its language reference, so the default text needs no download.
DEFAULT_TOPICS = ["objects", "execmodel", "exceptions", "types"]
# Count sizes by bit length: 0, 1, 2 to 3, 4 to 7, and so on.
BINS = 32


class Affine(NamedTuple):
    """A linear layer, whose weight is `[out, in]` floats or `jo.QuantizedInt8`, or a norm."""

    weight: Any
    bias: jax.Array | None


class Block(NamedTuple):
    norms: list[Affine]
    linears: dict[str, Affine]


class Design(NamedTuple):
    """Llama has rotary positions, RMS norms and a gated MLP. GPT-2 has none of them."""

    is_llama: bool
    heads: int
    epsilon: float
    rotary_base: float
    context: int


class Model(NamedTuple):
    design: Design
    embedding: jax.Array
    positions: jax.Array | None
    blocks: list[Block]
    last_norm: Affine
    head: jax.Array


# Applies a layer, and also returns anything that is to be recorded about its input.
Linear = Callable[[jax.Array, Affine], tuple[jax.Array, Any]]


def float_linear(x: jax.Array, layer: Affine) -> tuple[jax.Array, None]:
    y = jnp.matmul(x, layer.weight.T, precision="highest")
    return y if layer.bias is None else y + layer.bias, None


def spiking_linear(x: jax.Array, layer: Affine, k: float) -> tuple[jax.Array, jax.Array]:
    counts, _ = jo.dynamic_spikes(x, k)  # Only for the report.
    histogram = jnp.bincount(32 - jax.lax.clz(jnp.abs(counts)).ravel(), length=BINS)
    return jo.spike_linear(x, layer.weight, layer.bias, k), histogram


def quantize(model: Model, group_size: int) -> Model:
    def convert(block: Block) -> Block:
        linears = {
            name: Affine(jo.quantize_int8(layer.weight, group_size), layer.bias)
            for name, layer in block.linears.items()
        }
        return block._replace(linears=linears)

    return model._replace(blocks=[convert(block) for block in model.blocks])


def normalize(design: Design, x: jax.Array, norm: Affine) -> jax.Array:
    if not design.is_llama:
        x = x - x.mean(-1, keepdims=True)
    x = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + design.epsilon) * norm.weight
    return x if norm.bias is None else x + norm.bias


def rotate(x: jax.Array, base: float) -> jax.Array:
    tokens, _, width = x.shape
    angles = np.arange(tokens)[:, None, None] * base ** (-np.arange(0, width, 2) / width)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


@partial(jax.jit, static_argnums=(0, 1))
def run_block(
    design: Design, linear: Linear, block: Block, x: jax.Array
) -> tuple[jax.Array, dict[str, Any]]:
    records = {}

    def apply(name: str, x: jax.Array) -> jax.Array:
        y, records[name] = linear(x, block.linears[name])
        return y

    h = normalize(design, x, block.norms[0])
    if design.is_llama:
        q, k, v = (apply(name, h) for name in ("query", "key", "value"))
    else:
        q, k, v = jnp.split(apply("query, key, value", h), 3, axis=-1)
    q, k, v = (part.reshape(len(x), -1, q.shape[-1] // design.heads) for part in (q, k, v))
    if design.is_llama:
        q, k = rotate(q, design.rotary_base), rotate(k, design.rotary_base)
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    x += apply("attention out", attended.reshape(len(x), -1))

    h = normalize(design, x, block.norms[1])
    up = apply("up", h)
    h = jax.nn.silu(apply("gate", h)) * up if design.is_llama else jax.nn.gelu(up)
    return x + apply("down", h), records


def evaluate(model: Model, linear: Linear, windows: np.ndarray, label: str) -> tuple[float, list]:
    """The perplexity of each window's tokens after its first, and what each block recorded."""
    losses, records = [], []
    with tqdm(total=len(windows) * len(model.blocks), desc=label, unit="block") as progress:
        for tokens in windows:
            x = model.embedding[tokens]
            if model.positions is not None:
                x += model.positions[: len(tokens)]
            for block in model.blocks:
                x, record = jax.block_until_ready(run_block(model.design, linear, block, x))
                records.append(record)
                progress.update()
            logits = normalize(model.design, x[:-1], model.last_norm) @ model.head.T
            losses.append(-jax.nn.log_softmax(logits)[np.arange(len(logits)), tokens[1:]].mean())
    return math.exp(np.mean(losses)), records


def find(name: str) -> Path:
    """A local folder, or else a download from the Hugging Face Hub."""
    return Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=FILES))


def read_design(config: dict[str, Any]) -> Design:
    kind = config.get("model_type")
    if kind not in ("llama", "gpt2"):
        raise ValueError(f"model_type must be 'llama' or 'gpt2', got {kind!r}")
    rotary = config.get("rope_parameters") or {}
    supported = {
        "hidden_act": "silu",
        "rope_scaling": None,
        "rope_type": "default",
        "rope_interleaved": False,
        "quantization_config": None,
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    }
    for option, value in supported.items():
        if (got := (config | rotary).get(option, value)) != value:
            raise ValueError(f"{option} must be {value!r}, got {got!r}")
    if kind == "gpt2":
        return Design(
            False, config["n_head"], config["layer_norm_epsilon"], 0, config["n_positions"]
        )
    base = (config | rotary).get("rope_theta", 10_000)
    heads, context = config["num_attention_heads"], config["max_position_embeddings"]
    return Design(True, heads, config["rms_norm_eps"], base, context)


def load(folder: Path) -> Model:
    config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
    design = read_design(config)
    tensors = {
        name.removeprefix("model.").removeprefix("transformer."): jnp.asarray(array, jnp.float32)
        for file in folder.glob(FILES[-1])
        for name, array in load_file(file).items()
    }
    if not tensors:
        raise ValueError("it has no model.safetensors")

    def affine(name: str) -> Affine:
        return Affine(tensors[f"{name}.weight"], tensors.get(f"{name}.bias"))

    def llama_block(at: str) -> Block:
        attention = {"query": "q", "key": "k", "value": "v", "attention out": "o"}
        linears = {role: affine(f"{at}.self_attn.{key}_proj") for role, key in attention.items()}
        linears |= {role: affine(f"{at}.mlp.{role}_proj") for role in ("gate", "up", "down")}
        norms = [affine(f"{at}.{norm}_layernorm") for norm in ("input", "post_attention")]
        return Block(norms, linears)

    def gpt2_block(at: str) -> Block:
        names = {"query, key, value": "attn.c_attn", "attention out": "attn.c_proj"}
        names |= {"up": "mlp.c_fc", "down": "mlp.c_proj"}
        stored = {role: affine(f"{at}.{name}") for role, name in names.items()}  # as [in, out]
        linears = {role: Affine(layer.weight.T, layer.bias) for role, layer in stored.items()}
        return Block([affine(f"{at}.ln_1"), affine(f"{at}.ln_2")], linears)

    if design.is_llama:
        embedding, positions, last_norm = tensors["embed_tokens.weight"], None, affine("norm")
        blocks = [llama_block(f"layers.{i}") for i in range(config["num_hidden_layers"])]
    else:
        embedding, positions = tensors["wte.weight"], tensors["wpe.weight"]
        blocks, last_norm = [gpt2_block(f"h.{i}") for i in range(config["n_layer"])], affine("ln_f")
    is_tied = config.get("tie_word_embeddings", not design.is_llama)
    head = embedding if is_tied else tensors["lm_head.weight"]
    return Model(design, embedding, positions, blocks, last_norm, head)


def default_text() -> str:
    paragraphs = (part for name in DEFAULT_TOPICS for part in topics[name].split("\n\n"))
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)


def cut_into_windows(folder: Path, text: str, tokens: int, window: int) -> np.ndarray:
    tokenizer: Any = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0.
        tokenizer = tokenizer.compile()
    ids = tokenizer.encode(text).ids[:tokens]
    if len(ids) < 2:
        raise ValueError("the text must have at least two tokens")
    window = min(window, len(ids))
    return np.reshape(ids[: len(ids) // window * window], (-1, window))


def linear_megabytes(model: Model) -> float:
    weights = [layer.weight for block in model.blocks for layer in block.linears.values()]
    return sum(array.nbytes for array in jax.tree.leaves(weights)) / 1e6


def plot(histograms: dict[str, np.ndarray], title: str, path: Path) -> None:
    bins = max(np.flatnonzero(histogram)[-1] for histogram in histograms.values()) + 1
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    axes = figure.subplots()
    sharing_an_input: dict[tuple[float, ...], list[str]] = {}
    for name, histogram in histograms.items():
        sharing_an_input.setdefault(tuple(histogram[:bins] / histogram.sum()), []).append(name)
    for shares, names in sharing_an_input.items():
        axes.semilogy([share or np.nan for share in shares], "o-", label=", ".join(names))
    axes.set_xticks(range(bins), [f"{2**bits - 1:,}" for bits in range(bins)])
    axes.set(xlabel="size of a count, up to", ylabel="share of the inputs", title=title)
    axes.legend(title="layer")
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    about = "a Llama or GPT-2 model on the Hugging Face Hub, or its folder (default: %(default)s)"
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help=about)
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's reference)")
    parser.add_argument("--tokens", type=int, default=2048, help="the most to read")
    parser.add_argument("--window", type=int, default=512, help="tokens of context")
    parser.add_argument("-k", type=float, default=3.0, help="about the mean size of a count")
    parser.add_argument("--group-size", type=int, default=128)
    parser.add_argument("--plot", type=Path, default=Path("spiking_llm.png"))
    args = parser.parse_args()
    if min(args.tokens, args.window) < 2 or args.group_size < 1 or not 1e-30 < args.k < 1e30:
        parser.error("--tokens and --window must be at least 2, and -k and --group-size positive")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {args.plot.parent}")
    try:
        text = args.text.read_text(encoding="utf-8-sig") if args.text else default_text()
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")
    try:
        folder = find(args.model)
        model = load(folder)
        window = min(args.window, model.design.context)
        windows = cut_into_windows(folder, text, args.tokens, window)
        if windows.max() >= len(model.embedding):
            raise ValueError("its tokenizer has tokens that its weights do not")
    except Exception as error:  # The tokenizer and safetensors raise plain `Exception`s.
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        parser.error(f"cannot run {args.model}: {reason}")

    spiking = quantize(model, args.group_size)
    exact, _ = evaluate(model, float_linear, windows, "float")
    perplexity, records = evaluate(spiking, partial(spiking_linear, k=args.k), windows, "spiking")
    histograms = {name: np.sum([r[name] for r in records], 0, np.int64) for name in records[0]}
    shares = np.cumsum(
        np.sum(list(histograms.values()), axis=0) / np.sum(list(histograms.values()))
    )

    print(f"{args.model}, {windows.size:,} tokens, on {jax.devices()[0].device_kind}")
    print(
        f"perplexity: {exact:.3f} float, {perplexity:.3f} spiking ({perplexity / exact - 1:+.1%})"
    )
    print(
        f"counts: {shares[0]:.1%} are zero, {shares[3]:.1%} within 7, "
        f"and {max(1 - shares[7], 0):.4%} beyond 127"
    )
    before, after = linear_megabytes(model), linear_megabytes(spiking)
    print(f"linear weights: {before:.1f} MB in f32, {before / 2:.1f} in bf16, {after:.1f} in INT8")
    plot(histograms, f"Spike counts in {args.model}, k = {args.k:g}", args.plot)
    print(f"plot of the counts: {args.plot}")


if __name__ == "__main__":
    main()
