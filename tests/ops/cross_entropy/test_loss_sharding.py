"""The loss on meshes of CPU devices."""

import functools

import jax
import numpy as np
import pytest
from checks import f32
from jax.sharding import AxisType, NamedSharding
from losses import assert_within, draw_head, in_float64, step
from meshes import compile_and_watch, cpu_mesh, place, traffic

import jax_nuvec as nv

TOKENS, FEATURES, CLASSES = (4, 32), 4, 1024
LOGIT_BYTES = 4 * np.prod(TOKENS) * CLASSES
# Of x, and of the embedding whose transpose is w.
SPECS = {
    "tokens": ((("x", "y"),), ()),
    "classes": ((), (("x", "y"),)),
    "both": (("x",), ("y",)),
    "sequence, and w as in FSDP": (("y", "x"), ("x", "y")),
    "features": (("x", None, "y"), (None, "y")),
}


_step = functools.partial(step, is_tied=True, z_loss=0.01)


def _assert_right(results, x, w, labels, **keywords):
    value, of_x, of_embedding, _ = results
    expected = in_float64(x, w, labels, z_loss=0.01, **keywords)
    for actual, wanted in zip((value, of_x, np.asarray(of_embedding).T), expected, strict=False):
        assert_within(actual, wanted)


@pytest.mark.sweep
@pytest.mark.parametrize("specs", SPECS)
def test_no_logits_travel(rng, mesh, specs, request):
    index = list(SPECS).index(specs)
    reduction = "none" if index % 2 else "mean"
    if (index < 3) == (mesh.axis_types[0] is AxisType.Auto):
        request.getfixturevalue("real_cpu")
    (x, w, labels), (of_x, of_w) = draw_head(rng, TOKENS, FEATURES, CLASSES, f32), SPECS[specs]
    weights = rng.random(TOKENS).astype(f32)
    placed = place(mesh, x, *of_x), place(mesh, w.T, *of_w), place(mesh, labels, *of_x[:1]), weights
    with jax.set_mesh(mesh):
        lowered = jax.jit(functools.partial(_step, reduction=reduction)).lower(*placed)
        compiled, hlo = compile_and_watch(lowered)
        results = compiled(*placed)
    _assert_right(results, x, w, labels, weights=weights, reduction=reduction)
    assert sum(traffic(hlo).values()) < LOGIT_BYTES / 8
    assert f"{np.prod(TOKENS)},{CLASSES}]" not in hlo
    for gradient, operand in zip(results[1:3], placed, strict=False):
        is_explicit = mesh.axis_types[0] is AxisType.Explicit
        assert not is_explicit or gradient.sharding.is_equivalent_to(operand.sharding, operand.ndim)


def test_shards_that_do_not_divide(rng, kernel_calls):
    mesh, (x, w, labels) = cpu_mesh(AxisType.Auto), draw_head(rng, 13, 8, 51, f32)

    def constrained(x, embedding, labels):
        x = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, jax.P("x")))
        embedding = jax.lax.with_sharding_constraint(embedding, NamedSharding(mesh, jax.P("y")))
        return _step(x, embedding, labels)

    _assert_right(jax.jit(constrained)(*(place(mesh, y) for y in (x, w.T, labels))), x, w, labels)
    assert [(y.m, y.n) for y in kernel_calls if y.reductions] == [(7, 51)]


def test_explain_lists_one_devices_shard(rng, explicit_mesh):
    x, w, labels = draw_head(rng, 16, 8, 64)
    placed = jax.reshard((x, w, labels), (jax.P("x"), jax.P("x", "y"), jax.P()))
    (record,) = nv.explain(nv.linear_cross_entropy)(*placed)
    assert (record.m, record.n, record.k, record._shards) == (8, 32, 8, 4)
    assert record.notes[:2] == ("one device's shard", "XLA gathers w over x")


def test_forward_mode_higher_derivatives_and_a_sharded_vmap(rng, mesh):
    x, w, labels = draw_head(rng, (4, 6), 8, 22, f32)

    def uses(x, w, labels):
        def losses(x, w):
            return nv.linear_cross_entropy(x, w, labels, reduction="none")

        gradient = jax.grad(nv.linear_cross_entropy, 1)
        return (
            jax.jvp(losses, (x, w), (x, w)),
            jax.jvp(lambda w: gradient(x, w, labels), (w,), (w,)),
            jax.vmap(gradient, (0, None, 0))(x, w, labels),
            jax.vmap(nv.linear_cross_entropy, (0, None, 0))(x, w, labels),
        )

    expected = jax.device_get(jax.jit(uses)(x, w, labels))
    with jax.set_mesh(mesh):
        actual = jax.jit(uses)(
            place(mesh, x, "x"), place(mesh, w, None, "y"), place(mesh, labels, "x")
        )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), actual, expected)
