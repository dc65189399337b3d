"""`experts(fp8=...)` against a dense loop over the experts in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import widened
from expert_layers import assert_step_is_right, draw_layer, step_of
from fp8_checks import RECIPES, fp8_hardware  # noqa: F401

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
    assert [x.kernel for x in records].count("quantize") == 8
    assert [x.kernel for x in records].count("gather_sum") == 2
