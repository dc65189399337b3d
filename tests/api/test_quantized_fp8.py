"""With `fp8=`, a weight that is stored in FP8 is multiplied as it is."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import weights
from checks import ON_GPU, assert_close, bf16, f32, like, widened
from fp8_checks import FP8_SUM, assert_scaled_product, fp8_hardware, quantized, real, uneven  # noqa: F401
from weights import Kind

import jax_nuvec as nv

pytestmark = pytest.mark.usefixtures("fp8_hardware")

BLOCKS, TENSOR, COLUMNS = (
    Kind("float8_e4m3fn", f32, *x) for x in [(128, 128), (None, None), (None, 1)]
)
OF_X = {"block": (1, 128), "tensor": "tensor", "row": "row"}


def _draw(rng, kind, shape):
    """No value is near the largest, so quantising the weight again would change it."""
    values, scales, _ = weights.draw_values(rng, kind, shape)
    values = (0.6 * widened(values)).astype(values.dtype)
    return weights.from_values(values, scales, group_size=kind.rows), weights.exact(
        kind, values, scales, None
    )


@pytest.mark.parametrize(
    ("kind", "recipe", "n", "k", "runs_on"),
    [
        (BLOCKS, "block", 256, 272, "emulated"),
        (BLOCKS, "row", 150, 200, "hopper"),
        (TENSOR, "tensor", 40, 144, "hopper"),
        (COLUMNS, "block", 200, 256, "real_cpu"),
    ],
    ids=str,
)
def test_a_dense_layer_and_its_gradient(request, rng, kind, recipe, n, k, runs_on):
    if not ON_GPU:
        request.getfixturevalue(runs_on)
    (w, values), x = _draw(rng, kind, (k, n)), uneven(rng, (300 if ON_GPU else 20, k), bf16)
    layer = functools.partial(nv.linear, fp8=recipe, preferred_element_type=f32)
    y, pull_back = jax.jit(lambda x, w: jax.vjp(lambda x: layer(x, w), x))(x, w)
    assert_scaled_product(y, real(*quantized(x, OF_X[recipe])), values.T)
    assert not any(z.size >= k * n and z.dtype.itemsize > 1 for z in jax.tree.leaves(pull_back))
    (of_x,) = jax.jit(lambda f, y: f(y))(pull_back, y)
    spread = np.sqrt(np.square(widened(y)) @ np.square(values.T))
    assert_close(of_x, widened(y) @ values.T, spread, 0.5)


def test_a_gate_with_groups(request, rng):
    if not ON_GPU:
        request.getfixturevalue("emulated")
    sizes, (k, n) = np.int32([5, 0, 130]), (144, 128)
    (gate, of_gate), (up, of_up) = (_draw(rng, BLOCKS, (3, k, n)) for _ in range(2))
    x = uneven(rng, (135, k), bf16)
    layer = functools.partial(
        nv.gated_linear,
        activation=lambda x: x,
        group_sizes=sizes,
        fp8="block",
        preferred_element_type=f32,
    )
    rows = real(*quantized(x, (1, 128)))
    first, second = (np.vecmat(rows, w.repeat(sizes, 0)) for w in (of_gate, of_up))
    sizes_of = (np.vecmat(abs(rows), abs(w).repeat(sizes, 0)) for w in (of_gate, of_up))
    assert_close(jax.jit(layer)(x, gate, up), first * second, np.multiply(*sizes_of), 2 * FP8_SUM)


def _in_scan(x, w):
    return jax.lax.scan(lambda x, w: (nv.linear(x, w, fp8="block"), None), x, w)[0]


LAYERS = {
    "bare": lambda x, w: nv.linear(x, w[0], fp8="block"),
    "scanned": _in_scan,
    "accelerated": nv.accelerate(_in_scan, fp8="block"),
    "ragged": lambda x, w: nv.linear(x, w, group_sizes=jnp.array([9, 9]), fp8="block"),
    "experts": lambda x, w: nv.experts(x, w, w, w, x[:, :2].astype(int), x[:, :2], fp8="block"),
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_the_weight_is_read_in_place(layer):
    w = jax.eval_shape(
        lambda w: nv.QuantizedWeight.quantize(w, "fp8"), like(2, 512, 512, dtype=bf16)
    )
    records = nv.explain(layer)(like(256, 512, dtype=bf16), w)
    assert all("reads the stored weight in place" in x.notes for x in records if x.k)
    assert not [x for x in records if x.kernel == "dequantize" or x.method == "128x128"]
