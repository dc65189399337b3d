"""Trains a small transformer on the bytes of Python's own reference text, in bf16 and in FP8."""

import functools
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jax_nuvec as nv
from benchmarks.lines import Line
from benchmarks.tables import LOSS_SUITE
from benchmarks.trial import failures_noted_in

_LARGEST_EXCESS = 0.02
_BYTES = 256
_PEAK_RATE = 2e-3
_HELD_OUT_EVERY = 16
# Tuning would take longer than the training does.
_QUICK_TO_COMPILE = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}

_RECIPES = {"bf16": None, **{name: name for name in ("tensor", "row", "block")}}
_TOP_K = 2


class Sizes(NamedTuple):
    width: int = 256
    heads: int = 4
    layers: int = 4
    batch: int = 64
    length: int = 128
    experts: int = 0


_TINY = Sizes(width=16, heads=2, layers=1, batch=2, length=8)


def _draw_parameters(sizes: Sizes, rng: np.random.Generator) -> dict[str, Any]:
    def normal(*shape: int, fan_in: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) * fan_in**-0.5

    width = sizes.width
    shapes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
    parameters = {
        "embedding": normal(_BYTES, width, fan_in=1),
        "layers": [normal(sizes.layers, k, n, fan_in=2 * k) for k, n in shapes],
        "head": normal(width, _BYTES, fan_in=4 * width),
    }
    if not sizes.experts:
        return parameters
    weights = [normal(sizes.experts, width, width, fan_in=2 * width) for _ in range(3)]
    return parameters | {"router": normal(width, sizes.experts, fan_in=width), "experts": weights}


def _draw_passages(sizes: Sizes, steps: int, rng: np.random.Generator) -> list[np.ndarray]:
    """A batch for each step, and some passages that are in none."""
    text, length = np.frombuffer("".join(topics.values()).encode(), np.uint8), sizes.length + 1
    passages = text[: len(text) // length * length].reshape(-1, length)
    held_out, rest = passages[::_HELD_OUT_EVERY], np.delete(passages, np.s_[::_HELD_OUT_EVERY], 0)
    starts = rng.integers(rest.size - length, size=(steps, sizes.batch, 1))
    return [rest.ravel()[starts + np.arange(length)], held_out[: 4 * sizes.batch]]


def _normed(x: jax.Array) -> jax.Array:
    return (x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)).astype(jnp.bfloat16)


def _loss(recipe: str | None, sizes: Sizes, parameters: Any, passages: jax.Array) -> jax.Array:
    """The recipe is for all but the router. Each head prefers near bytes at its own rate."""
    product: Any = functools.partial(nv.fp8.matmul, recipe=recipe) if recipe else jnp.matmul
    parameters = jax.tree.map(lambda x: x.astype(jnp.bfloat16), parameters)
    distances = jnp.arange(sizes.length) - jnp.arange(sizes.length)[:, None]
    nearness = distances * 0.25 ** jnp.arange(sizes.heads)[:, None, None]

    def block(x: jax.Array, weights: list[jax.Array]) -> tuple[jax.Array, None]:
        projected = product(_normed(x), weights[0]).reshape(*x.shape[:2], 3 * sizes.heads, -1)
        query, key, value = jnp.split(projected, 3, axis=2)
        attended = jax.nn.dot_product_attention(query, key, value, nearness, is_causal=True)
        x += product(attended.reshape(x.shape), weights[1])
        return x + product(jax.nn.gelu(product(_normed(x), weights[2])), weights[3]), None

    passages = passages.astype(jnp.int32)
    embedded = jax.nn.one_hot(passages[:, :-1], _BYTES) @ parameters["embedding"]
    x, _ = lax.scan(block, embedded, parameters["layers"])
    if sizes.experts:
        scores, chosen = lax.top_k(_normed(x) @ parameters["router"], _TOP_K)
        gate, up, down = parameters["experts"]
        x += nv.experts(_normed(x), gate, up, down, chosen, jax.nn.softmax(scores), fp8=recipe)
    logits = product(_normed(x), parameters["head"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, passages[:, 1:]).mean()


def _train(
    recipe: str | None, sizes: Sizes, parameters: Any, batches: jax.Array, held_out: jax.Array
) -> dict[str, jax.Array]:
    loss, tenth = functools.partial(_loss, recipe, sizes), -(-len(batches) // 10)
    schedule = optax.warmup_cosine_decay_schedule(0, _PEAK_RATE, tenth, len(batches) + 1)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, b2=0.95))

    def step(state: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(state[0], batch)
        updates, moments = optimizer.update(gradients, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), value

    (trained, _), losses = lax.scan(step, (parameters, optimizer.init(parameters)), batches)
    return {"first": losses[0], "last": losses[-tenth:].mean(), "held_out": loss(trained, held_out)}


def measure(steps: int, seed: int, *, tiny: bool, experts: int = 0) -> Line:
    """Every run starts from the same parameters and sees the same batches."""
    sizes = (_TINY if tiny else Sizes())._replace(experts=experts)
    rng = np.random.default_rng(seed)
    arguments = _draw_parameters(sizes, rng), *_draw_passages(sizes, steps, rng)
    contenders: dict[str, Line] = {name: {} for name in _RECIPES}

    def compile_run(name: str) -> Any:
        with nv.options(strict=True):
            run = jax.jit(functools.partial(_train, _RECIPES[name], sizes))
            return run.lower(*arguments).compile(dict(_QUICK_TO_COMPILE))

    with ThreadPoolExecutor(len(contenders)) as pool:
        compiling = {name: pool.submit(compile_run, name) for name in contenders}
    for name, findings in contenders.items():
        with failures_noted_in(findings):
            findings["losses"] = losses = jax.tree.map(float, compiling[name].result()(*arguments))
            if plain := contenders["bf16"].get("losses"):
                findings["excess"] = excess = losses["held_out"] / plain["held_out"] - 1
                if not excess <= _LARGEST_EXCESS:
                    findings["breach"] = f"its held-out loss is {excess:.1%} over bf16's"
    case = f"{steps} steps{' tiny' * tiny}{f', {experts} experts' * bool(experts)}, seed {seed}"
    return {"suite": LOSS_SUITE, "case": case, "contenders": contenders}
