"""`accelerate` enters every primitive that holds a jaxpr, under each of JAX's modes."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from checks import assert_like_float64, assert_trees_close, like, normals
from jax import custom_batching, custom_derivatives, lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jax_nuvec as nv

pytestmark = pytest.mark.usefixtures("true_f32")

MODES = [
    None,
    *("jax_custom_vjp3", "jax_custom_jvp3", "jax_remat3", "jax_use_simplified_jaxpr_constants"),
    "jax_use_direct_linearize",
]


@contextlib.contextmanager
def flipped(flag):
    if not hasattr(jax.config, flag):
        pytest.skip(f"this JAX has no {flag}")
    before = getattr(jax.config, flag)
    jax.config.update(flag, not before)
    try:
        yield
    finally:
        jax.config.update(flag, before)


@pytest.fixture(params=MODES)
def mode(request):
    with flipped(request.param) if request.param else contextlib.nullcontext():
        yield request.param


def root(x, w):
    def residual(y):
        return y + y @ w / 8 - x

    def solve(f, y):
        return lax.fori_loop(0, 12, lambda _, y: y - f(y), y)

    def tangent_solve(f, b):
        return lax.custom_linear_solve(f, b, *[lambda g, c: solve(lambda y: g(y) - c, c)] * 2)

    return lax.custom_root(residual, x, solve, tangent_solve)


def with_vjp(x, w, **more):
    product = jax.custom_vjp(lambda x, w: x @ w)
    product.defvjp(
        lambda x, w: (x @ w, (x, w)), lambda xs, g: (2 * g @ xs[1].T, xs[0].T @ g), **more
    )
    return product(x, w)


def with_jvp(x, w):
    product = jax.custom_jvp(lambda x, w: x @ w)
    product.defjvp(lambda xs, ts: (xs[0] @ xs[1], 2 * ts[0] @ xs[1] + xs[0] @ ts[1]))
    return product(x, w)


def linear_call(x, w):
    w = lax.stop_gradient(w)
    return custom_derivatives.linear_call(lambda w, x: x @ w, lambda w, g: 3 * g @ w.T, w, x)


HOLDERS = {
    "custom_root": root,
    "custom_vjp": with_vjp,
    "optimize_remat": jax.checkpoint(lambda x, w: jnp.sin(with_vjp(x, w, optimize_remat=True))),
    "custom_jvp": with_jvp,
    "linear_call": linear_call,
    "checkpoint": lambda x, w: jax.checkpoint(lambda x: jnp.tanh(x @ w) @ w)(x),
    "scan": lambda x, w: lax.scan(lambda x, _: (jax.nn.relu(with_jvp(x, w)), None), x, length=2)[0],
}


def operands(rng):
    return [x / 4 for x in normals(rng, (8, 8), (8, 8))]


def gradients(fn):
    return jax.value_and_grad(lambda x, w: jnp.sin(fn(x, w)).sum(), (0, 1))


def assert_all_taken(ours, plain, *args):
    records = nv.explain(ours)(*args)
    assert records
    assert {record.reason for record in records} == {None}
    assert_like_float64(jax.jit(ours)(*args), plain, *args)


@pytest.mark.sweep
@pytest.mark.parametrize("name", HOLDERS)
def test_values_and_gradients_inside_and_outside(rng, mode, name):
    def fn(x, w):
        return HOLDERS[name](x, w)

    args = operands(rng)
    assert_all_taken(nv.accelerate(gradients(fn)), gradients(fn), *args)
    assert_all_taken(gradients(nv.accelerate(fn)), gradients(fn), *args)


@pytest.mark.sweep
@pytest.mark.parametrize("fn", [root, with_vjp, with_jvp])
def test_vmap_outside(rng, mode, fn):
    x, w = operands(rng)
    ours, plain = (gradients(jax.vmap(f, (0, None))) for f in (nv.accelerate(fn), fn))
    assert_all_taken(ours, plain, jnp.stack([x, x.T]), w)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "policy",
    [
        jax.checkpoint_policies.dots_saveable,
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
        jax.checkpoint_policies.everything_saveable,
        jax.checkpoint_policies.save_only_these_names("hidden"),
    ],
    ids=["dots", "unbatched dots", "everything", "names"],
)
def test_a_policy_keeps_its_meaning_under_remat3(rng, policy):
    def layers(x, w):
        y = checkpoint_name(jnp.tanh(x @ w), "hidden")
        return jnp.sin(jnp.einsum("bi,bj->bij", y, y)) @ w

    with flipped("jax_remat3"):
        fn, args = jax.checkpoint(layers, policy=policy), operands(rng)
        ours, plain = gradients(nv.accelerate(fn)), gradients(fn)
        assert len(nv.explain(ours)(*args)) == len(nv.explain(plain)(*args))
        assert_all_taken(ours, plain, *args)
        assert_all_taken(nv.accelerate(fn), fn, *args)


@pytest.mark.usefixtures("hopper")
def test_fp8_inside_a_jit_lowers(mode):
    fn = nv.accelerate(jax.jit(lambda x: jnp.dot(x, x, precision="default")), fp8=lambda _: "row")
    assert nv.explain(fn)(like(16, 16))[-1].kernel == "cublaslt"


def test_a_library_that_keeps_a_jaxpr_among_its_static_data(rng):
    optimistix = pytest.importorskip("optimistix", exc_type=ImportError)
    solver = optimistix.FixedPointIteration(1e-7, 1e-7)

    def fn(x, w):
        step = lambda y, w: jnp.tanh(y @ w / 4 + x[0])  # noqa: E731
        return optimistix.fixed_point(step, solver, x[0], w, max_steps=40, throw=False).value

    args = operands(rng)
    assert_trees_close(*(jax.jit(gradients(f))(*args) for f in (nv.accelerate(fn), fn)))


def test_a_custom_batching_rule(rng):
    product = custom_batching.custom_vmap(lambda x, w: x @ w)
    product.def_vmap(lambda size, mapped, x, w: (2 * x @ w, True))
    ours, plain = (jax.vmap(f, (0, None)) for f in (nv.accelerate(product), product))
    assert_all_taken(ours, plain, *operands(rng))


def test_a_composite(rng):
    fn = lax.composite(lambda x, w: x @ w, "test.product")
    assert [x.kernel for x in nv.explain(fn)(like(8, 8), like(8, 8))] == ["xla"]
    assert_all_taken(nv.accelerate(fn), fn, *operands(rng))


def test_a_primitive_that_jax_does_not_have(rng):
    twice_p = Primitive("twice")
    twice_p.def_abstract_eval(lambda x, w, bodies: x)

    def twice(x, w, bodies):
        for body in bodies:
            (x,) = jax.core.eval_jaxpr(body.jaxpr, body.consts, x, w)
        return x

    mlir.register_lowering(twice_p, mlir.lower_fun(twice, multiple_results=False))

    def fn(x, w):
        return twice_p.bind(x, w, bodies=(jax.make_jaxpr(jnp.matmul)(x, w),) * 2)

    assert_all_taken(nv.accelerate(fn), lambda x, w: x @ w @ w, *operands(rng))


def test_a_reductions_scalar_function_is_not_entered():
    def fn(x):
        return lax.reduce(x, 1.0, lambda a, b: jnp.dot(a, b), (0,))

    assert "nuvec" not in str(jax.make_jaxpr(nv.accelerate(fn))(like(4)))


def test_an_activation_with_a_rule_is_fused(mode):
    def fn(x, w):
        return jax.nn.relu(x @ w)

    for ours in nv.accelerate(fn), lambda x, w: nv.linear(x, w, activation=jax.nn.relu):
        assert nv.explain(ours)(like(8, 8), like(8, 8))[0].epilogue == ("max",)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("outer", [None, "highest", "tensorfloat32"])
@pytest.mark.parametrize(
    ("precision", "method"),
    [
        ("highest", "3xf16"),
        (lax.Precision.HIGH, "tf32"),
        (("default", "highest"), "3xf16"),
        (lax.DotAlgorithmPreset.TF32_TF32_F32_X3, "3xtf32"),
    ],
    ids=str,
)
def test_precision_is_the_default_for_every_product(precision, method, outer):
    inner, large = jax.jit(jnp.matmul), like(4096, 4096)

    def fn(x, w):
        return with_vjp(with_jvp(inner(nv.matmul(x, w), w), w), w)

    def stated(x):
        return jnp.matmul(x, x, precision="tensorfloat32"), jnp.matmul(x, x, precision="highest")

    with jax.default_matmul_precision(outer):
        for step in (
            gradients(nv.accelerate(fn, precision=precision)),
            nv.accelerate(gradients(fn), precision=precision),
        ):
            assert [x.method for x in nv.explain(step)(large, large)] == [method] * 12
        records = nv.explain(nv.accelerate(stated, precision=precision))(large)
    assert [x.method for x in records] == ["tf32", "3xf16"]


@pytest.mark.parametrize("precision", ["exact", lax.DotAlgorithm("f2", "f2", "f4")], ids=str)
def test_a_bad_precision_is_refused_at_once(precision):
    with pytest.raises(ValueError, match=r"(?i)precision"):
        nv.accelerate(jnp.matmul, precision=precision)
