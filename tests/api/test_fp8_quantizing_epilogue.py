"""A product's epilogue takes over the passes that quantise its results, and changes no bit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import ON_GPU, bf16, like
from fp8_checks import RECIPES, assert_same_bits, fp8_hardware, uneven  # noqa: F401
from jax.experimental.compute_on import compute_on

import jax_nuvec as nv
from jax_nuvec.ops.fp8.quantize.absorption import Absorption
from jax_nuvec.runtime import surroundings

pytestmark = pytest.mark.usefixtures("fp8_hardware")


def feed_forward(recipe, x, gate, up, down):
    hidden = nv.gated_linear(x, gate, up, fp8=recipe)
    return nv.linear(hidden, down, fp8=recipe)


def step(layer, *arguments):
    y, pull_back = jax.vjp(layer, *arguments)
    return y, pull_back(y)


def notes_on_passes(fn, *arguments):
    records = nv.explain(fn)(*arguments)
    return [x for r in records if r.kernel == "quantize" for x in r.notes if "epilogue" in x]


def assert_absorbing_keeps_bits(monkeypatch, fn, *arguments):
    """However little it gains at this size. With K whole, every tile sums in the same order."""
    results = []
    for saved in np.inf, -np.inf:
        monkeypatch.setattr(Absorption, "saved_microseconds", lambda *_, saved=saved: saved)
        jax.clear_caches()
        assert bool(notes_on_passes(fn, *arguments)) == (saved > 0)
        results.append(jax.jit(fn)(*arguments))
    assert_same_bits(*results)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step(monkeypatch, rng, recipe):
    tokens, width, hidden = (2, 650), 128, 1040 if ON_GPU else 144
    shapes = (*(tokens if ON_GPU else (2, 70)), width), *[(width, hidden)] * 2, (hidden, width)
    arguments = [(uneven(rng, shape) / 8).astype(bf16) for shape in shapes]
    layer = functools.partial(feed_forward, recipe)
    assert_absorbing_keeps_bits(monkeypatch, functools.partial(step, layer), *arguments)


@pytest.mark.parametrize("recipe", ["tensor", "block"])
def test_under_vmap_and_scan_with_another_reader(monkeypatch, rng, recipe):
    def layer(x, w):
        hidden = nv.linear(x, w, activation=jnp.tanh, fp8=recipe)
        return hidden + nv.linear(hidden, w, fp8=recipe), None

    model = jax.vmap(lambda x, stacked: jax.lax.scan(layer, x, stacked)[0])
    arguments = [(uneven(rng, x) / 8).astype(bf16) for x in [(2, 80, 112), (2, 3, 112, 112)]]
    assert_absorbing_keeps_bits(monkeypatch, functools.partial(step, model), *arguments)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_large_hidden_activation_is_not_read_back_to_be_measured(recipe):
    shapes = (4, 2048, 2048), (2048, 8192), (2048, 8192), (8192, 2048)
    arguments = [like(*x, dtype=bf16) for x in shapes]
    fn = functools.partial(step, functools.partial(feed_forward, recipe))
    verb = "written" if recipe == "block" else "measured"
    assert notes_on_passes(fn, *arguments)[0].startswith(verb)
    text = jax.jit(fn).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    gated = next(x for x in text.splitlines() if "@nuvec_gemm" in x).rpartition("->")[2]
    assert gated.count("8192x8192xbf16") == (2 if recipe == "block" else 3)


def passes_after_a_layer(reader):
    def fn(x, w):
        return reader(nv.linear(x, w, activation=jnp.tanh, fp8="block"), w)

    return notes_on_passes(nv.accelerate(fn, fp8="block"), *[like(4096, 4096, dtype=bf16)] * 2)


def test_a_direct_quantisation_is_taken_over():
    assert passes_after_a_layer(lambda y, _: nv.fp8.quantize(y, (1, 128)))


@pytest.mark.parametrize("axes", [(1, 2), (2, 1)])
def test_a_broadcast_that_swaps_axes_is_no_reshape(axes):
    def reader(y, w):
        return nv.linear(jax.lax.broadcast_in_dim(y, (1, *y.shape), axes), w, fp8="block")

    assert bool(passes_after_a_layer(reader)) == (axes == (1, 2))


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="this form of compute_on is gone")
def test_a_pass_on_the_host_reads_the_stored_result(allow_fall_back, monkeypatch):
    def fn(x, w):
        y = nv.linear(x, w, activation=jnp.sin, fp8="block")
        with compute_on("device_host"):
            return nv.linear(y, w, fp8="block")

    monkeypatch.setattr(Absorption, "saved_microseconds", lambda *_: np.inf)
    records = nv.explain(lambda *x: jax.vjp(fn, *x)[0])(*[like(128, 128, dtype=bf16)] * 2)
    assert [x.notes for x in records if x.kernel == "wgmma"] == [()]


def test_one_token_keeps_its_own_tile():
    arguments = [like(*x, dtype=bf16) for x in [(1, 4096), *[(4096, 4096)] * 3]]
    fn = functools.partial(step, functools.partial(feed_forward, "block"))
    assert not notes_on_passes(fn, *arguments)


def test_slopes_take_the_memory_of_the_preactivations_and_keep_their_bits(
    request, monkeypatch, rng
):
    if not ON_GPU:
        request.getfixturevalue("emulated")
    tokens, hidden = (4000, 1040) if ON_GPU else (70, 144)
    shapes = (tokens, 128), *[(128, hidden)] * 2, (hidden, 128)
    arguments = [(uneven(rng, shape) / 8).astype(bf16) for shape in shapes]
    fn, results = functools.partial(step, functools.partial(feed_forward, "row")), []
    for count in 1, 0:
        assert sum("overwrites its inputs" in x.notes for x in nv.explain(fn)(*arguments)) >= count
        results.append(jax.jit(fn)(*arguments))
        monkeypatch.setattr(surroundings, "is_last_read", lambda *_: False)
        jax.clear_caches()
    assert not any("overwrites its inputs" in x.notes for x in nv.explain(fn)(*arguments))
    assert_same_bits(*results)
