"""`experts(fp8=...)` against a dense loop over the experts in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, bf16, widened
from expert_layers import assert_step_is_right, dense_loop, draw_layer, step_of
from fp8_checks import RECIPES, fp8_hardware, quantized, real  # noqa: F401

import jax_nuvec as nv

pytestmark = pytest.mark.usefixtures("fp8_hardware")


@pytest.mark.parametrize(
    ("recipe", "sizes", "forms"),
    [
        ("block", (70, 48, 32, 3, 2), {"biases": "gud"}),
        ("tensor", (40, 32, 48, 5, 1), {"gate": False}),
        *(
            pytest.param(*case, marks=pytest.mark.gpu)
            for case in [
                *((recipe, (600, 256, 384, 8, 3), {}) for recipe in RECIPES),
                ("row", (300, 200, 136, 40, 4), {"biases": "gud"}),
                ("block", (1, 256, 128, 200, 8), {}),
            ]
        ),
    ],
    ids=str,
)
def test_the_result_and_every_gradient(rng, recipe, sizes, forms):
    learned, indices = draw_layer(rng, *sizes, **forms)
    indices[::7, 0], indices[indices == 1] = -1, 0
    assert_step_is_right(rng, learned, indices, fp8=recipe)


def test_padding_reaches_nothing_though_its_activation_is_not_finite(rng):
    learned, indices = draw_layer(rng, 20, 32, 32, 2, 2, gate=False)
    learned |= {"biases": (None, np.zeros((2, 32), np.float32), None), "gain": np.float32(2)}

    def layer(gain, **given):
        return nv.experts(**given, activation=lambda up: gain * jnp.log(abs(up)), fp8="tensor")

    results = jax.jit(step_of(layer))(learned, indices, learned["x"])
    assert all(np.isfinite(widened(x)).all() for x in jax.tree.leaves(results))


def test_tokens_on_a_mesh(rng, mesh):
    def on_mesh(step):
        def run(learned, indices, cotangent):
            def divided(x):
                return jax.device_put(x, jax.P(mesh.axis_names))

            with jax.set_mesh(mesh):
                placed = {name: divided(learned[name]) for name in ("x", "weights")}
                return jax.jit(step)(learned | placed, divided(indices), divided(cotangent))

        return run

    assert_step_is_right(rng, *draw_layer(rng, 32, 32, 32, 2, 2), run=on_mesh, fp8="row")


def test_every_product_is_ours_and_in_fp8(rng):
    learned, indices = draw_layer(rng, 256, 256, 128, 4, 2)
    records = nv.explain(step_of(nv.experts, fp8="block"))(learned, indices, learned["x"])
    products = [(x.kernel, x.dtype) for x in records if x.k]
    assert products == [("wgmma", "float8_e4m3fn")] * 8
    assert [x.kernel for x in records].count("quantize") == 10
    assert [x.kernel for x in records].count("gather_sum") == 2
    assert sum("logistic" in x.epilogue for x in records) == 2
    # Only the copies of x and of the cotangent are gathered.
    assert sum("gathers its rows" in x.notes for x in records) == 4


def test_on_the_emulator(rng, emulated):
    assert_step_is_right(rng, *draw_layer(rng, 20, 32, 144, 2, 2), fp8="block")


@pytest.mark.parametrize(
    ("name", "products"), [("x", 3), ("w_up", 2), ("w_down", 1), ("weights", 1), ("biases", 1)]
)
def test_one_gradient_runs_only_its_own_products(rng, name, products):
    learned, indices = draw_layer(rng, 16, 32, 64, 2, 2, biases="gud")

    def step(own, others, cotangent):
        def layer(own):
            return nv.experts(**others | {name: own}, indices=indices, fp8="row")

        result, pull_back = jax.vjp(layer, own)
        return result, pull_back(cotangent)

    records = nv.explain(step)(learned[name], learned, learned["x"])
    assert sum(x.dtype == "float8_e4m3fn" for x in records if x.k) == 2 + products


def test_forward_mode(rng):
    learned, indices = draw_layer(rng, 20, 32, 32, 2, 2)
    changes, _ = draw_layer(rng, 20, 32, 32, 2, 2)

    def tangent(layer, learned, changes):
        return jax.jvp(lambda x: layer(**x, indices=indices), [learned], [changes])[1]

    in_fp8 = functools.partial(nv.experts, fp8="block")
    found = jax.jit(functools.partial(tangent, in_fp8))(learned, changes)
    for name in "w_gate", "w_up", "w_down":
        learned[name] = real(*quantized(learned[name], (128, 128))).astype(bf16)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        exact = np.asarray(tangent(dense_loop, *jax.tree.map(widened, (learned, changes))))
    assert_close(found, exact, abs(exact).max(1, keepdims=True).repeat(32, 1), 2.0**-6)
