"""Quantises a small language model, generates text with it, and measures its perplexity.

    pip install ".[examples]"
    python examples/quantized_llm.py --prompt "Why is the sky blue?" --formats bf16 int4/32

It runs on a CPU too, through XLA, where a quantised weight saves memory but no time.
"""

import argparse
import functools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from tokenizers import CompiledTokenizer, Tokenizer

import jax_nuvec as nv

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "tokenizer.json", "model.safetensors"]
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
# The arguments of `QuantizedWeight.quantize`.
FORMATS: dict[str, dict[str, Any] | None] = {
    "bf16": None,
    "int8": {"format": "int8"},
    "fp8": {"format": "fp8"},
    "int4/32": {"format": "int4", "group_size": 32},
    "int4/32+zero": {"format": "int4", "group_size": 32, "zero_points": True},
    "int4/128": {"format": "int4", "group_size": 128},
    "int4/128+zero": {"format": "int4", "group_size": 128, "zero_points": True},
    "mxfp4": {"format": "mxfp4"},
}


class Config(NamedTuple):
    """Named as in the model's config.json."""

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    rms_norm_eps: float
    rope_theta: float
    eos_token_id: int

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


class Model(NamedTuple):
    """The layers' arrays are stacked, [layers, ...], for `scan`."""

    embedding: jax.Array
    """[vocabulary, width]. It is the output layer too."""
    final_norm: jax.Array
    norms: dict[str, jax.Array]
    linears: dict[str, Any]
    """[layers, K, N]: arrays, or `QuantizedWeight`s in their place."""


class Cache(NamedTuple):
    """Each is [layers, positions, heads, head size]."""

    keys: jax.Array
    values: jax.Array


def find_model(name: str) -> Path:
    """A folder as it is, or else a model on the Hugging Face hub, which is downloaded once."""
    if Path(name).is_dir():
        return Path(name)
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=FILES))


def load(folder: Path) -> tuple[Config, Model, CompiledTokenizer]:
    config = json.loads((folder / "config.json").read_text())
    is_plain_llama = config.get("model_type") == "llama" and not config.get("rope_scaling")
    if not (is_plain_llama and config.get("tie_word_embeddings")):
        raise SystemExit(f"{folder} must hold a Llama with tied embeddings and no RoPE scaling")
    arrays = safetensors.numpy.load_file(folder / "model.safetensors")

    def stacked(name: str) -> jax.Array:
        layers = range(config["num_hidden_layers"])
        # A checkpoint's linear weights are [N, K], and `x @ w` takes [K, N].
        stack = np.stack([arrays[f"model.layers.{i}.{name}.weight"].T for i in layers])
        return jnp.asarray(stack, jnp.bfloat16)

    model = Model(
        jnp.asarray(arrays["model.embed_tokens.weight"], jnp.bfloat16),
        jnp.asarray(arrays["model.norm.weight"], jnp.bfloat16),
        {"attention": stacked("input_layernorm"), "mlp": stacked("post_attention_layernorm")},
        {x: stacked(f"self_attn.{x}_proj") for x in "qkvo"}
        | {x: stacked(f"mlp.{x}_proj") for x in ("gate", "up", "down")},
    )
    tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()
    return Config(*(config[x] for x in Config._fields)), model, tokenizer


def quantize(model: Model, format: str) -> Model:
    """Nothing else in this file knows whether a weight is quantised."""
    if (how := FORMATS[format]) is None:
        return model
    linears = {name: nv.QuantizedWeight.quantize(w, **how) for name, w in model.linears.items()}
    return model._replace(linears=linears)


def rms_norm(config: Config, x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + config.rms_norm_eps)
    return wide.astype(x.dtype) * scale


def rotate(config: Config, x: jax.Array, positions: jax.Array) -> jax.Array:
    """Rotary position embedding, of [tokens, heads, head size]."""
    frequencies = config.rope_theta ** -jnp.linspace(0, 1, x.shape[-1] // 2, endpoint=False)
    angles = positions[:, None, None] * frequencies
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def empty_cache(config: Config, length: int) -> Cache:
    shape = config.num_hidden_layers, length, config.num_key_value_heads, config.head_size
    return Cache(jnp.zeros(shape, jnp.bfloat16), jnp.zeros(shape, jnp.bfloat16))


@functools.partial(jax.jit, static_argnames="config")
def forward(
    config: Config, model: Model, tokens: jax.Array, cache: Cache, start: int
) -> tuple[jax.Array, Cache]:
    """The logits after each token, and the cache, which holds `start` earlier tokens."""
    positions = start + jnp.arange(len(tokens))
    is_visible = jnp.arange(cache.keys.shape[1]) <= positions[:, None]

    def layer(x: jax.Array, own: tuple[Any, Any, Cache]) -> tuple[jax.Array, Cache]:
        norms, w, (keys, values) = own
        h = rms_norm(config, x, norms["attention"])
        q, k, v = (nv.matmul(h, w[y]).reshape(len(x), -1, config.head_size) for y in "qkv")
        q, k = rotate(config, q, positions), rotate(config, k, positions)
        keys, values = keys.at[positions].set(k), values.at[positions].set(v)
        attended = jax.nn.dot_product_attention(q, keys, values, mask=is_visible)
        x += nv.matmul(attended.reshape(x.shape), w["o"])
        h = rms_norm(config, x, norms["mlp"])
        x += nv.matmul(nv.gated_linear(h, w["gate"], w["up"], activation=jax.nn.silu), w["down"])
        return x, Cache(keys, values)

    x, cache = jax.lax.scan(layer, model.embedding[tokens], (model.norms, model.linears, cache))
    x = rms_norm(config, x, model.final_norm)
    return nv.matmul(x, model.embedding.T, preferred_element_type=jnp.float32), cache


def generate(config: Config, model: Model, prompt: list[int], limit: int) -> Iterator[int]:
    """Takes the likeliest token each time."""
    cache, tokens, start = empty_cache(config, len(prompt) + limit), prompt, 0
    for _ in range(limit):
        logits, cache = forward(config, model, jnp.array(tokens), cache, start)
        start, tokens = start + len(tokens), [int(logits[-1].argmax())]
        if tokens == [config.eos_token_id]:
            return
        yield tokens[0]


def passages(tokenizer: CompiledTokenizer, text: str, count: int, length: int) -> np.ndarray:
    """Spread evenly over the text. Each has a first token, and `length` more to predict."""
    tokens = np.array(tokenizer.encode(text).ids)
    if len(tokens) < count * (length + 1):
        raise SystemExit(f"the text has {len(tokens)} tokens: too few for {count} × {length + 1}")
    return np.stack([x[: length + 1] for x in np.array_split(tokens, count)])


def perplexity(config: Config, model: Model, passages: np.ndarray) -> float:
    losses = []
    for tokens in jnp.asarray(passages):
        logits, _ = forward(config, model, tokens[:-1], empty_cache(config, len(tokens) - 1), 0)
        losses.append(-jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[1:, None], 1).mean())
    return math.exp(np.mean(losses))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--new-tokens", type=int, default=24, help="the most to generate")
    parser.add_argument("--text", type=Path, help="for perplexity; by default Python's reference")
    parser.add_argument("--passages", type=int, default=8, help="how many to take from the text")
    parser.add_argument("--length", type=int, default=512, help="of a passage, in tokens")
    args = parser.parse_args()
    if min(args.passages, args.length) < 1:
        parser.error("--passages and --length must be at least 1")

    config, original, tokenizer = load(find_model(args.model))
    prompt = tokenizer.encode(CHAT.format(args.prompt)).ids
    text = args.text.read_text("utf-8") if args.text else "\n".join(topics.values())
    held = passages(tokenizer, text, args.passages, args.length)
    print(f"Perplexity is over {held[:, 1:].size} tokens, on {jax.devices()[0].device_kind}.")
    print(f"{'format':14}{'linears, MB':>12}{'perplexity':>12}  answer")
    for format in args.formats:
        model = quantize(original, format)
        megabytes = sum(w.nbytes for w in model.linears.values()) / 1e6
        answer = tokenizer.decode(list(generate(config, model, prompt, args.new_tokens)))
        score = perplexity(config, model, held)
        print(f"{format:14}{megabytes:12.1f}{score:12.2f}  {answer!r}", flush=True)


if __name__ == "__main__":
    main()
