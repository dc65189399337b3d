"""The layer under JAX's transformations and on meshes, and the work that it is lowered to."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_like_float64, bf16, f32, like
from expert_layers import dense_loop, draw_layer, step_of
from jax import lax
from meshes import compile_and_watch, cpu_mesh, place, traffic

import jax_nuvec as nv

TOKENS, WIDTH, HIDDEN, EXPERTS, TOP_K = 4096, 512, 256, 16, 4
LARGE = {
    "x": like(TOKENS, WIDTH, dtype=bf16),
    **dict.fromkeys(("w_gate", "w_up"), like(EXPERTS, WIDTH, HIDDEN, dtype=bf16)),
    "w_down": like(EXPERTS, HIDDEN, WIDTH, dtype=bf16),
    "weights": like(TOKENS, TOP_K),
}
INDICES = like(TOKENS, TOP_K, dtype="int32")


def _applied(layer):
    return lambda learned, indices: layer(indices=indices, **learned)


def _grad(fn):
    return jax.grad(lambda *x: sum(jnp.square(y).sum() for y in jax.tree.leaves(fn(*x))))


def _pairs(x):
    return jax.tree.map(lambda y: jnp.stack([y, y[::-1]]), x)


def _mapped(fn, *names):
    def run(learned, indices):
        own = _pairs({name: learned[name] for name in names})
        return jax.vmap(lambda own, y: fn(learned | own, y))(own, _pairs(indices))

    return run


def _scanned(fn):
    def run(learned, indices):
        def layer(x, stacked):
            return x + fn(stacked[0] | {"x": x}, stacked[1]), None

        return lax.scan(layer, learned["x"], _pairs((learned, indices)))[0]

    return run


def _forward(fn):
    return lambda x, y: jax.jvp(lambda x: fn(x, y), (x,), (jax.tree.map(jnp.cos, x),))


USES = {
    "grad of vmap": lambda f: _grad(_mapped(f, "x")),
    "grad of vmap over a weight": lambda f: _grad(_mapped(f, "w_up")),
    "vmap of grad": lambda f: _mapped(_grad(f), "x", "weights"),
    "grad of scan": lambda f: _grad(_scanned(f)),
    "grad of remat": lambda f: _grad(_scanned(jax.checkpoint(f))),
    "jvp": _forward,
    "jvp of grad": lambda f: _forward(_grad(f)),
    "accelerate": lambda f: nv.accelerate(_grad(_scanned(f)), precision="highest"),
}


@pytest.mark.sweep
@pytest.mark.parametrize("use", USES)
def test_a_transformation_agrees_with_the_dense_loop(rng, use):
    learned, indices = draw_layer(rng, 6, 8, 8, 3, 2, f32, biases="d" * ("jvp" in use))
    indices[0, 0] = 7
    ours = USES[use](_applied(nv.experts))
    other = USES["grad of scan" if use == "accelerate" else use](_applied(dense_loop))
    assert_like_float64(jax.jit(ours)(learned, indices), other, learned, indices, terms=256)


@pytest.mark.usefixtures("hopper")
def test_a_training_step_is_six_products_and_two_sums_with_no_permuted_copy():
    records = nv.explain(step_of(nv.experts))(LARGE, INDICES, LARGE["x"])
    products = [x for x in records if x.kernel == "wgmma"]
    assert [(x.kernel, x.m) for x in records if x not in products] == [("gather_sum", TOKENS)] * 2
    gathering = ["gathers its rows" in x.notes for x in products]
    assert gathering == [True, False, True, True, True, False]
    assert not any("XLA" in note for x in records for note in x.notes)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("use", [lambda f: f, lambda f: _mapped(f, "x")], ids=["plain", "vmap"])
def test_inference_saves_nothing(use):
    records = nv.explain(use(_applied(nv.experts)))(LARGE, INDICES)
    assert [x.kernel for x in records] == ["wgmma", "wgmma", "gather_sum"]
    assert records[0].notes[1:3] == ("with its gate", "gathers its rows")
    assert not any(re.search("saves|writes", note) for note in records[0].notes)


def test_only_the_pre_activations_are_saved_beside_the_arguments():
    _, pull_back = jax.eval_shape(
        lambda x, y: jax.vjp(lambda x: nv.experts(indices=y, **x), x), LARGE, INDICES
    )
    large = [x.shape for x in jax.tree.leaves(pull_back) if x.size > TOKENS * TOP_K and x.ndim == 2]
    assert sorted(large) == [(TOKENS, WIDTH), *[(TOKENS * TOP_K, HIDDEN)] * 2]


@pytest.mark.parametrize("target", ["sm_80", "sm_89"])
def test_older_cards_run_it_on_our_kernels(target):
    with nv.options(target=target):
        records = nv.explain(step_of(nv.experts))(LARGE, INDICES, LARGE["x"])
    assert {x.kernel for x in records} == {"mma", "gather_sum"}


@pytest.mark.sweep
@pytest.mark.parametrize("spec", [("x",), ("x", "y")])
def test_sharded_tokens_stay_where_they_are(rng, mesh, spec):
    learned, indices = draw_layer(rng, (2, 256), 8, 8, 3, 2, f32, biases="d")
    of_tokens = {name: place(mesh, learned[name], *spec) for name in ("x", "weights")}
    placed = jax.tree.map(functools.partial(place, mesh), learned) | of_tokens
    arguments = placed, place(mesh, indices, *spec), of_tokens["x"]
    with jax.set_mesh(mesh):
        compiled, hlo = compile_and_watch(jax.jit(step_of(nv.experts)).lower(*arguments))
        actual = compiled(*arguments)
    assert_like_float64(actual, step_of(dense_loop), learned, indices, learned["x"], terms=512)
    # On automatic axes the tokens are divided further, and the results gathered again.
    allowed = {"all-reduce"} if mesh.explicit_axes or spec[1:] else {"all-reduce", "all-gather"}
    assert set(traffic(hlo)) <= allowed


def test_sharded_experts_in_shard_map(rng, explicit_mesh):
    learned, indices = draw_layer(rng, 16, 8, 8, 4, 2, f32)
    specs = {name: jax.P("x" if name in ("x", "weights") else "y") for name in learned}

    @jax.shard_map(in_specs=(specs, jax.P("x")), out_specs=jax.P("x"))
    def layer(learned, indices):
        return lax.psum(nv.experts(indices=indices - 2 * lax.axis_index("y"), **learned), "y")

    placed = {
        k: jax.tree.map(lambda x, k=k: jax.reshard(x, specs[k]), v) for k, v in learned.items()
    }
    actual = jax.jit(_grad(layer))(placed, jax.reshard(indices, jax.P("x")))
    with jax.set_mesh(None):
        assert_like_float64(
            jax.device_get(actual), _grad(_applied(dense_loop)), learned, indices, terms=64
        )


def _assert_on_mesh(mesh, ours, other, *arguments, specs):
    """The gradients, with each argument placed by its spec."""
    placed = [place(mesh, x, *spec) for x, spec in zip(arguments, specs, strict=True)]
    with jax.set_mesh(mesh):
        actual = jax.jit(ours)(*placed)
    assert_like_float64(actual, other, *arguments, terms=64)


def _small(rng, tokens):
    """A function of the layer, and then of `x`, `w_up`, the indices and the activation."""
    learned, indices = draw_layer(rng, tokens, 8, 8, 2, 1, f32, gate=False)

    def apply(layer, x, w, indices, activation=jnp.sin):
        return layer(x, None, w, w, indices, x[..., :1], activation=activation)

    return apply, (learned["x"], learned["w_up"], indices)


def _gradients(fn, argnums=(0, 1)):
    return jax.grad(lambda *x: jnp.square(fn(*x)).sum(), argnums)


def test_an_activation_may_close_over_an_array_on_a_mesh(rng, mesh):
    (apply, arguments), slopes = _small(rng, 4), np.linspace(-1, 2, 8, dtype=f32)

    def closing(layer, x, w, indices, slopes):
        return apply(layer, x, w, indices, lambda y: jax.nn.softplus(slopes * y))

    ours, other = (
        _gradients(functools.partial(closing, f), (0, 3)) for f in (nv.experts, dense_loop)
    )
    _assert_on_mesh(mesh, ours, other, *arguments, slopes, specs=["x", "", "x", "y"])


def test_a_gradient_through_a_partly_manual_shard_map(rng):
    apply, arguments = _small(rng, 4)
    ours, other = (functools.partial(apply, f) for f in (nv.experts, dense_loop))
    rows = jax.P("x")
    ours = jax.shard_map(ours, in_specs=(rows, jax.P(), rows), out_specs=rows, axis_names={"x"})
    mesh = cpu_mesh(jax.sharding.AxisType.Auto)
    _assert_on_mesh(mesh, _gradients(ours), _gradients(other), *arguments, specs=["x", "", "x"])


def test_vmap_over_a_sharded_batch(rng, mesh):
    """On explicit axes, of a loss. By `spmd_axis_name`, of each example's gradients."""
    apply, arguments = _small(rng, (2, 2))

    def mapped(layer, name=None):
        fn = functools.partial(apply, layer)
        if mesh.explicit_axes:
            return _gradients(jax.vmap(fn, (0, None, 0)))
        return jax.vmap(_gradients(fn), (0, None, 0), spmd_axis_name=name)

    ours, other = mapped(nv.experts, "x"), mapped(dense_loop)
    _assert_on_mesh(mesh, ours, other, *arguments, specs=["xy", "", "xy"])


def test_linear_transpose_in_the_last_weight(rng):
    learned, indices = draw_layer(rng, 4, 8, 8, 2, 2, f32)

    def transposed(layer, learned):
        apply = lambda w: layer(indices=indices, **learned | {"w_down": w})  # noqa: E731
        if layer is dense_loop:
            return jax.vjp(apply, learned["w_down"])[1](learned["x"])
        return jax.linear_transpose(apply, learned["w_down"])(learned["x"])

    ours, other = (functools.partial(transposed, f) for f in (nv.experts, dense_loop))
    assert_like_float64(jax.jit(ours)(learned), other, learned, terms=64)


def test_symbolic_shapes_run_through_lax(rng, real_cpu):
    learned, indices = draw_layer(rng, 6, 8, 8, 3, 2, f32, biases="d")
    (tokens,) = jax.export.symbolic_shape("tokens")
    of_tokens = {"x": like(tokens, 8), "weights": like(tokens, 2)}
    types = learned | of_tokens, like(tokens, 2, dtype="int32")
    exported = jax.export.export(jax.jit(_grad(_applied(nv.experts))))(*types)
    other = _grad(_applied(dense_loop))
    assert_like_float64(exported.call(learned, indices), other, learned, indices, terms=64)


@pytest.mark.usefixtures("hopper")
def test_explain_shows_what_narrow_experts_cost():
    narrow = LARGE | dict.fromkeys(("w_gate", "w_up"), like(EXPERTS, WIDTH, 32, dtype=bf16))
    narrow["w_down"] = like(EXPERTS, 32, WIDTH, dtype=bf16)
    copy, product = nv.explain(step_of(nv.experts))(narrow, INDICES, LARGE["x"])[3:5]
    assert copy.notes == ("a copy of the rows, in order",)
    assert any(note.startswith("XLA applies the epilogue") for note in product.notes)


@pytest.mark.usefixtures("hopper")
def test_accelerate_says_that_it_takes_fp8_itself():
    first, *_ = nv.explain(nv.accelerate(_applied(nv.experts), fp8="tensor"))(LARGE, INDICES)
    assert "not FP8, since it is a call of experts, which takes fp8 itself" in first.notes


def test_an_export_runs(rng, real_cpu):
    learned, indices = draw_layer(rng, 8, 8, 8, 3, 2)
    export = functools.partial(jax.export.export, disabled_checks=nv.export_checks())
    exported = export(jax.jit(_applied(nv.experts)), platforms=["cpu", "cuda"])(learned, indices)
    assert "@nuvec_gather_sum" in exported.mlir_module()
    actual = exported.call(learned, indices)
    assert_like_float64(actual, _applied(dense_loop), learned, indices, roundings=2)
    np.testing.assert_array_equal(actual, _applied(nv.experts)(learned, indices))
