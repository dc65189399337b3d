"""A `QuantizedWeight` as a pytree: in files, and in other libraries' modules."""

import json
import pickle
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import f32, import_nnx, normal
from flax import linen as nn
from numpy.testing import assert_allclose, assert_array_equal
from weights import KINDS, draw, draw_act_order

import jax_nuvec as nv
from jax_nuvec import QuantizedWeight

VERSION_1 = Path(__file__).parents[1] / "fixtures/quantized_1.npz"


@pytest.fixture(scope="module")
def w():
    """It has every kind of leaf."""
    return draw_act_order(np.random.default_rng(0), (2, 64, 8))[0]


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(lambda x, y: assert_array_equal(x, y, strict=True), actual, expected)


@pytest.mark.parametrize("name", ["int8", "gptq", "fp8", "mxfp4"])
def test_version_1_always_loads(name):
    """Never write this file again: users hold its like."""
    with np.load(VERSION_1) as file:
        arrays = {x.partition(".")[2]: file[x] for x in file if x.startswith(f"{name}.")}
    floats = jax.jit(lambda w: w.dequantize(f32))(QuantizedWeight.from_arrays(arrays))
    assert_array_equal(floats, arrays["expected"], strict=True)


def test_savez_pickle_and_each_leaf_by_np_save(w, tmp_path):
    np.savez(tmp_path / "w.npz", **w.to_arrays())
    with np.load(tmp_path / "w.npz") as file:
        assert_same(QuantizedWeight.from_arrays(file), w)
    assert_same(pickle.loads(pickle.dumps(w)), w)

    def through_a_file(leaf):
        np.save(tmp_path / "leaf.npy", leaf)
        return np.load(tmp_path / "leaf.npy")

    assert_array_equal(jax.tree.map(through_a_file, w).dequantize(), w.dequantize())


def test_orbax_restores_it_but_not_as_another_format(w, tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint", exc_type=ImportError)
    other = w.format._replace(packing=w.format.packing._replace(scale_dtype="bf16"))
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", {"w": w})
        checkpointer.wait_until_finished()
        target = jax.tree.map(jnp.zeros_like, w)
        assert_same(checkpointer.restore(tmp_path / "step", {"w": target}), {"w": w})
        with pytest.raises(ValueError, match="v1_scales_f16"):
            checkpointer.restore(
                tmp_path / "step", {"w": QuantizedWeight(other, w.stored, w.order)}
            )


def test_np_save_of_the_whole_weight_names_to_arrays(w, tmp_path):
    with pytest.raises(TypeError, match="to_arrays"):
        np.save(tmp_path / "w.npy", w)


def test_key_paths_name_the_version(w):
    keys = [path[0].key for path, _ in jax.tree.leaves_with_path(w)]
    assert keys == ["v1_codes_int4", "v1_scales_f16", "v1_zero_points", "v1_order"]


@pytest.mark.usefixtures("real_cpu")
def test_an_exported_function_takes_one(w):
    exported = jax.export.export(jax.jit(lambda w: w[1].stored[1]), platforms=["cpu"])(w)
    assert jax.export.deserialize(exported.serialize()).in_tree == exported.in_tree


def with_format(w, **changes):
    text = json.dumps(json.loads(w.format.to_json()) | changes)
    return w.to_arrays() | {"format": np.frombuffer(text.encode(), np.uint8)}


def test_a_newer_version_is_refused(w):
    newer = QuantizedWeight(w.format._replace(version=2), w.stored, w.order)
    for use in (
        lambda: QuantizedWeight.from_arrays(with_format(w, version=2, packing="unknown")),
        lambda: pickle.loads(pickle.dumps(newer)),
        lambda: np.ones((1, 64), f32) @ newer,
    ):
        with pytest.raises(ValueError, match=r"version 2 .* needs a newer jax_nuvec"):
            use()


def test_arrays_that_are_no_weight_are_refused(w):
    whole = w.to_arrays()
    for message, arrays in {
        "'format' is missing": {},
        "v1_order'] are missing": {x: whole[x] for x in whole if x != "v1_order"},
        "not the format": with_format(w, padding=[0, 16]),
        "do not fit": whole | {"v1_order": np.int64(whole["v1_order"])},
    }.items():
        with pytest.raises(ValueError, match=message):
            QuantizedWeight.from_arrays(arrays)


@pytest.mark.parametrize(
    "change",
    [lambda x: x.astype(f32), lambda x: x[..., ::2], lambda x: x.mT, lambda x: x[0, 0], np.shape],
)
def test_leaves_that_do_not_fit_are_refused_when_used(w, change):
    changed = jax.tree.map(change, jax.device_get(w))
    assert "leaves=" in repr(changed)
    with pytest.raises(ValueError, match=r"do not fit its format.*v1_codes_int4 is"):
        changed.dequantize()


def test_indexing_takes_leading_axes(w):
    whole = np.asarray(w.dequantize())
    assert_array_equal(jax.jit(lambda w, i: w[i].dequantize())(w, 1), whole[1])
    assert_array_equal(jax.jit(lambda w: w[None, ::-1].dequantize())(w), whole[None, ::-1])
    for index in (0, 0), ..., 2, np.ones((2, 1), bool):
        with pytest.raises(IndexError):
            w[index]


def test_one_spec_shards_every_leaf(rng):
    w, _ = draw(rng, KINDS[1], (256, 32))
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("k", "n"))
    placed = jax.device_put(w, jax.NamedSharding(mesh, jax.P("k", "n")))
    last = jax.tree.map(lambda x: np.asarray(x.addressable_shards[-1].data), placed)
    assert_array_equal(last.dequantize(), w.dequantize()[128:, 16:])


@pytest.fixture(scope="module")
def adapted():
    """x, a weight, an adapter before it, and the adapter's gradient."""
    rng = np.random.default_rng(0)
    x, (w, values) = normal(rng, (2, 32)), draw(rng, KINDS[0], (32, 8))
    return x, w, jnp.eye(32), np.outer(x.sum(0), values.sum(1))


def test_equinox_trains_an_adapter(adapted):
    class Layer(eqx.Module):
        w: QuantizedWeight
        adapter: jax.Array

    x, w, adapter, expected = adapted
    gradient = eqx.filter_grad(lambda layer: (nv.matmul(x, layer.adapter) @ layer.w).sum())
    gradients = eqx.filter_jit(gradient)(Layer(w, adapter))
    assert_allclose(gradients.adapter, expected, atol=1e-4)
    assert_same(eqx.apply_updates(Layer(w, adapter), gradients).w, w)


def test_nnx_trains_an_adapter(adapted):
    nnx, (x, w, adapter, expected) = import_nnx(), adapted

    class Layer(nnx.Module):
        def __init__(self):
            self.variable, self.data, self.adapter = (
                nnx.Variable(w),
                nnx.data(w),
                nnx.Param(adapter),
            )

    def loss(layer):
        y = nv.matmul(x, layer.adapter)
        return (nv.linear(y, layer.variable) + y @ layer.data).sum() / 2

    assert_allclose(nnx.jit(nnx.grad(loss))(Layer())["adapter"][...], expected, atol=1e-4)


def test_linen_trains_an_adapter(adapted):
    x, w, adapter, expected = adapted

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x):
            frozen = self.variable("frozen", "w", lambda: w).value
            return (nv.matmul(x, self.param("adapter", lambda _: adapter)) @ frozen).sum()

    variables = jax.jit(Layer().init)(jax.random.key(0), x)
    gradient = jax.jit(jax.grad(lambda own, rest: Layer().apply(rest | {"params": own}, x)))
    assert_allclose(gradient(variables["params"], variables)["adapter"], expected, atol=1e-4)
