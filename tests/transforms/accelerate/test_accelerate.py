"""`accelerate`. Under the suite's `strict`, it takes every product that a kernel covers."""

import functools
import gc
import random
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_like_float64, bf16, f16, f32, like, normal, normals, pull_back
from jax import P, lax
from jax.experimental import pallas
from jax.extend.core import check_jaxpr
from jax.sharding import AxisType, Mesh, NamedSharding

import jax_nuvec as nv

pytestmark = pytest.mark.usefixtures("true_f32")


def square(rng, count, size=12):
    return [x / size**0.5 for x in normals(rng, *[(size, size)] * count)]


def with_gradients(fn):
    return jax.value_and_grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1))


def assert_all_taken(ours, plain, *args):
    assert "dot_general" not in str(jax.make_jaxpr(ours)(*args))
    assert_like_float64(jax.jit(ours)(*args), plain, *args)


def fused_in(fn, *args):
    return [record.epilogue for record in nv.explain(nv.accelerate(fn))(*args)]


@jax.custom_jvp
def with_jvp_rule(x, w):
    return x @ w


with_jvp_rule.defjvps(lambda dx, _, x, w: 2 * dx @ w, lambda dw, _, x, w: 3 * x @ dw)


@jax.custom_vjp
def with_vjp_rule(x, w):
    return x @ w


with_vjp_rule.defvjp(lambda x, w: (x @ w, (x, w)), lambda xs, g: (2 * g @ xs[1].T, xs[0].T @ g))


def scanned(x, w):
    return lax.scan(lambda x, _: (jnp.tanh(x @ w), x @ x), x, length=3)[1]


def solved(x, w):
    matrix = w @ w.T + jnp.eye(len(w))

    def iterate(matvec, b):
        return lax.fori_loop(0, 4, lambda _, y: y + (b - matvec(y)) / 4, b)

    return lax.custom_linear_solve(lambda y: matrix @ y, x, iterate, symmetric=True)


FUNCTIONS = {
    "plain": lambda x, w: x @ w,
    "layers": lambda x, w: jax.nn.relu(jax.nn.gelu(x @ w + w[0]) @ w.T) + x,
    "gated": lambda x, w: (jax.nn.silu(x @ w) * (x @ w.T)) @ w,
    "shared result": lambda x, w: (y := x @ w) * 2 + y.sum(0) + jnp.tanh(y),
    "transposes": lambda x, w: (x.T @ w.T).T * 0.5,
    "attention": lambda x, w: jnp.einsum(
        "qhk,khd->qhd", jax.nn.softmax(x.reshape(6, 4, 6)), w.reshape(6, 4, 6)
    ),
    "vectors": lambda x, w: (x[0] @ w) @ w[1] + 1,
    "jit": lambda x, w: jax.jit(lambda x: jax.jit(jnp.matmul)(x, w) @ np.eye(12, dtype=f32))(x),
    "scan": scanned,
    "cond": lambda x, w: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: w @ x),
    "checkpoint": jax.checkpoint(lambda x, w: jnp.tanh(x @ w) @ w),
    "custom_jvp": with_jvp_rule,
    "custom_vjp": with_vjp_rule,
    "custom rules in scan and vmap": lambda x, w: lax.map(
        lambda x: jax.vmap(with_vjp_rule, (0, None))(with_jvp_rule(x, w)[:, None], w), x[None]
    ),
    "linear solve": solved,
}


@pytest.mark.sweep
@pytest.mark.parametrize("fn", FUNCTIONS.values(), ids=FUNCTIONS)
def test_values_and_gradients_inside_and_outside(rng, fn):
    args = square(rng, 2)
    assert_all_taken(nv.accelerate(fn), fn, *args)
    assert_all_taken(nv.accelerate(with_gradients(fn)), with_gradients(fn), *args)
    assert_all_taken(with_gradients(nv.accelerate(fn)), with_gradients(fn), *args)


def test_while(rng):
    def fn(x, w):
        return lax.while_loop(lambda x: (x @ x.T)[0, 0] > 1e-2, lambda x: x @ w / 3, x)

    assert_all_taken(nv.accelerate(fn), fn, *square(rng, 2))


@pytest.mark.parametrize(
    "outer", [jax.jacfwd, jax.vmap, lambda f: jax.hessian(lambda *xs: f(*xs).sum()), nv.accelerate]
)
def test_other_transformations_outside(rng, outer):
    fn, args = FUNCTIONS["layers"], square(rng, 2, size=3)
    args = [np.stack([x, -x]) for x in args] if outer is jax.vmap else args
    plain = fn if outer is nv.accelerate else outer(fn)
    assert_all_taken(outer(nv.accelerate(fn)), plain, *args)


@pytest.mark.sweep
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=lambda x: x.name)
def test_shard_map(rng, axis_type, check_vma):
    mesh = Mesh(jax.devices("cpu")[:2], ("x",), axis_types=(axis_type,))

    def local(x, w):
        return lax.psum(scanned(jax.nn.gelu(x @ w + w[0]).T @ x, w), "x")

    fn = jax.jit(
        jax.shard_map(local, mesh=mesh, in_specs=(P("x"), P()), out_specs=P(), check_vma=check_vma)
    )
    x, w = square(rng, 2)
    args = jax.device_put((x, w), (NamedSharding(mesh, P("x")), NamedSharding(mesh, P())))
    assert "tanh" in fused_in(fn, *args)[0]

    def plain(x, w):
        return jax.vmap(local, (0, None), None, axis_name="x")(x.reshape(2, 6, 12), w)

    for ours in with_gradients(nv.accelerate(fn)), nv.accelerate(with_gradients(fn)):
        with jax.set_mesh(mesh):
            assert "dot_general" not in str(jax.make_jaxpr(ours)(*args))
            results = jax.jit(ours)(*args)
        assert_like_float64(results, with_gradients(plain), x, w)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(30))
def test_random_graphs(rng, seed):
    steps = [
        *[lambda x, y: x @ y] * 3,
        lambda x, y: x.T,
        lambda x, y: x + y,
        lambda x, y: x * y[0],
        lambda x, y: jnp.tanh(x),
        lambda x, y: jax.nn.silu(x) - y,
        lambda x, y: x - x.mean(0),
        lambda x, y: lax.broadcast_in_dim(x[:, 0], x.shape, (0,)) * y,
        lambda x, y: jnp.where(y > 9, 1, x),
    ]

    def fn(*values):
        dice, values = random.Random(seed), list(values)
        for _ in range(14):
            values.append(dice.choice(steps)(values[-dice.choice([1, 1, 2])], dice.choice(values)))
        return values[-1], dice.choice(values)

    args = square(rng, 2)
    check_jaxpr(jax.make_jaxpr(jax.jit(nv.accelerate(fn)))(*args).jaxpr)
    assert_all_taken(nv.accelerate(fn), fn, *args)


def test_an_activation_is_folded_though_the_backward_pass_reads_its_steps(rng):
    x, w = square(rng, 2)
    fn = with_gradients(lambda x, w, bias: jax.nn.gelu(x @ w + bias) @ w)
    forward, *_ = nv.explain(nv.accelerate(fn))(x, w, w[0])
    assert ("tanh" in forward.epilogue, forward.notes) == (True, ("saves its sums",))
    assert_all_taken(nv.accelerate(fn), fn, x, w, w[0])


def test_two_products_that_save_their_totals_stay_in_order(rng):
    def fn(x, w):
        first, second = x @ w, w @ x
        curved = jnp.tanh(first), jnp.tanh(second + first)
        return curved, first.sum() + second.sum()

    check_jaxpr(jax.make_jaxpr(jax.jit(nv.accelerate(fn)))(*(args := square(rng, 2))).jaxpr)
    assert_all_taken(nv.accelerate(fn), fn, *args)


def test_a_total_that_is_read_twice_stays_linear_known_and_unmapped(rng):
    x, w = square(rng, 2)

    @jax.custom_jvp
    def scaled(x, scale):
        return x @ w

    scaled.defjvp(lambda primals, tangents: (y := primals[0] @ w, jnp.tanh(y) * tangents[1]))

    def results(wrap):
        twice = jax.linear_transpose(wrap(lambda x: (y := x @ w, y * 2)), x)((x, w))
        slope = jax.grad(lambda scale: (jax.checkpoint(wrap(scaled))(x, scale) ** 2).sum())(w)
        layer = wrap(lambda x, bias: (y := x @ w, jnp.tanh(y + bias)))
        return twice, slope, jax.vmap(layer, (None, 0), (None, 0))(x, w)

    for ours, plain in zip(
        *(jax.tree.leaves(results(x)) for x in (nv.accelerate, jax.jit)), strict=True
    ):
        np.testing.assert_allclose(ours, plain, rtol=1e-4, atol=1e-5)


def test_a_cast_that_one_product_reads_through_is_not_taken_by_the_next(rng):
    def fn(x, w):
        return x @ w + jnp.matmul(w, x, preferred_element_type=f16).astype(bf16)

    args = [x.astype(bf16) for x in square(rng, 2)]
    assert_like_float64(jax.jit(nv.accelerate(fn))(*args), fn, *args, roundings=2)


MATRIX, ROW = like(256, 256, dtype=bf16), like(256, dtype=bf16)


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x, b: x @ x + b, [("add",)]),
        (lambda x, b: jax.nn.relu(x @ x + b) @ x, [("add", "max"), ()]),
        (lambda x, b: (x @ x + x).sum(), [("add",)]),
        (lambda x, b: (x @ x).T * b.astype(f32).astype(bf16), [("mul",)]),
        (lambda x, b: jax.nn.sigmoid(x @ x) * (x @ x.T), [(), ("logistic", "mul")]),
        # The first value is needed as well.
        (lambda x, b: ((y := x @ x + b), jnp.exp(y)), [("add", "exp")]),
        (lambda x, b: ((y := x @ x), y + b), [()]),
        (lambda x, b: ((y := x @ x), jax.nn.relu(y + b)), [("add", "max")]),
        (lambda x, b: ((y := x @ x), jnp.exp(y) + y.sum(0)), [()]),
        # XLA fuses these into what reads them, or would have more bytes to read.
        (lambda x, b: jax.nn.softmax(x @ x * 0.125), [()]),
        (lambda x, b: (x @ x).astype(f32), [()]),
        (lambda x, b: jnp.where(jnp.tri(256, dtype=bool), x @ x, 0), [()]),
        (lambda x, b: x @ x > 0, [()]),
    ],
)
def test_what_is_folded(fn, expected):
    assert fused_in(fn, MATRIX, ROW) == expected


def test_an_activations_gradient_is_recomputed_from_the_stored_product():
    def loss(x, w, bias):
        return jnp.square(jax.nn.gelu(x @ w + bias) @ w).sum()

    records = nv.explain(nv.accelerate(jax.grad(loss)))(MATRIX, MATRIX, ROW)
    _, inputs = (x._task.problem.inputs for x in records if "tanh" in x.epilogue)
    assert sorted(x.row_stride for x in inputs) == [0, 256]


def test_no_transpose_is_left_around_a_product_or_its_gradients():
    fn = nv.accelerate(lambda x, w: (x @ w.T).T)
    assert "transpose" not in str(jax.make_jaxpr(functools.partial(pull_back, fn))(*[MATRIX] * 3))


def test_each_product_keeps_its_precision():
    def fn(x):
        with jax.default_matmul_precision("highest"):
            y = x @ x
        return x @ x, y, jnp.dot(x, x, precision=lax.DotAlgorithmPreset.TF32_TF32_F32_X3)

    with jax.default_matmul_precision(None):
        true, default, named = nv.explain(nv.accelerate(fn))(like(4096, 4096))
    assert (default.method, named.method) == ("tf32", "3xtf32")
    assert true.method in ("3xf16", "3xtf32")


@pytest.mark.usefixtures("allow_fall_back", "hopper")
@pytest.mark.parametrize(
    ("fn", "shapes", "dtype", "reason"),
    [
        (jnp.matmul, [(4096, 4096)] * 2, f32, None),
        (jnp.matmul, [(4096, 768), (768, 50257)], bf16, None),
        (lambda x, w: jax.nn.gelu(x @ w), [(8192, 768), (768, 3072)], bf16, None),
        (lambda b, x: 3 * x + b @ x, [(4096, 4096), (4096, 14336)], bf16, None),
        (jnp.matmul, [(4096, 4096)] * 2, bf16, "XLA is expected to be as fast"),
        (lambda x, w: x @ w + 1, [(16, 4096), (4096, 4096)], bf16, "XLA is expected to be as fast"),
        (jnp.matmul, [(8, 8)] * 2, f32, "XLA is expected to be as fast"),
        (jnp.matmul, [(8, 8)] * 2, np.int32, "no kernel takes int32"),
        (jnp.matmul, [(8, 8)] * 2, jnp.float8_e4m3fn, "no kernel takes float8_e4m3fn"),
        (lambda x, w: lax.ragged_dot(x, w, jnp.array([3, 5])), [(8, 4), (2, 4, 6)], bf16, None),
    ],
)
def test_explain_lists_what_is_taken_and_what_is_left(fn, shapes, dtype, reason):
    (record,) = nv.explain(nv.accelerate(fn))(*(like(*shape, dtype=dtype) for shape in shapes))
    assert (record.reason, record.kernel == "xla") == (reason, reason is not None)
    assert (record.m, record.k, record.n) == (*shapes[0], shapes[1][-1])


@pytest.mark.usefixtures("allow_fall_back")
def test_a_narrower_weight_is_not_widened_for_the_backward_pass():
    args = like(8, 64), like(64, 64, dtype=bf16)
    kept = jax.eval_shape(lambda *xs: jax.vjp(nv.accelerate(jnp.matmul), *xs)[1], *args)
    assert [x.dtype for x in jax.tree.leaves(kept) if x.shape == (64, 64)] == [bf16]


def test_strict_forbids_leaving_a_product():
    traced = jax.jit(nv.accelerate(jnp.matmul)).trace(*[like(8, 8, dtype=np.int32)] * 2)
    with pytest.raises(NotImplementedError, match="no kernel takes int32"):
        traced.lower(lowering_platforms=("cuda",))


@pytest.mark.usefixtures("allow_fall_back")
def test_left_products_keep_their_values_under_every_transformation(rng):
    def fn(x, w):
        return (x @ (1j * w)).imag

    args, ours = list(map(jnp.asarray, square(rng, 2))), nv.accelerate(fn)
    assert_like_float64(with_gradients(ours)(*args), with_gradients(fn), *args)
    whole = [np.arange(18, dtype=np.int32).reshape(2, 3, 3)] * 2
    np.testing.assert_array_equal(jax.vmap(nv.accelerate(jnp.matmul))(*whole), np.matmul(*whole))


def test_on_a_cpu_the_bits_are_xlas(rng, real_cpu):
    fn, args = with_gradients(FUNCTIONS["layers"]), [x.astype(bf16) for x in square(rng, 2)]
    jax.tree.map(
        np.testing.assert_array_equal, jax.jit(nv.accelerate(fn))(*args), jax.jit(fn)(*args)
    )


@pytest.mark.parametrize("name", ["dots_saveable", "dots_with_no_batch_dims_saveable", None])
def test_checkpoint_policies_keep_their_meaning(name):
    @functools.partial(jax.checkpoint, policy=name and getattr(jax.checkpoint_policies, name))
    def fn(x, w):
        y = jax.nn.gelu(x @ w + 1)
        return jnp.tanh(jnp.einsum("bi,bj->bij", y, y) @ w)

    def saved(fn):
        residuals = jax.eval_shape(lambda *xs: jax.vjp(fn, *xs)[1], MATRIX, MATRIX)
        return sorted((x.shape, x.dtype.name) for x in jax.tree.leaves(residuals))

    assert saved(nv.accelerate(fn)) == saved(fn)
    products = jax.jit(with_gradients(fn)).lower(MATRIX, MATRIX).as_text().count("dot_general")
    assert len(nv.explain(with_gradients(nv.accelerate(fn)))(MATRIX, MATRIX)) == products


def test_pytrees_keywords_and_values_that_are_not_arrays(rng):
    def fn(layers, x, *, activation, repeat, label):
        for w in layers["weights"] * repeat:
            x = activation(x @ w)
        return {"y": x, "label": label.upper(), "count": repeat, "nothing": None}

    x, *weights = map(jnp.asarray, square(rng, 3))
    settings = {"activation": jnp.tanh, "repeat": 2, "label": "a"}
    result = nv.accelerate(fn)({"weights": weights}, x=x, **settings)
    assert_like_float64(
        result.pop("y"), lambda *xs: fn(*xs, **settings)["y"], {"weights": weights}, x
    )
    assert result == {"label": "A", "count": 2, "nothing": None}


def test_dicts_keep_their_order(rng):
    def fn(x, layers, **more):
        return {"z": functools.reduce(jnp.matmul, [*layers.values(), *more.values()], x), "a": 1}

    x, *ws = map(jnp.asarray, square(rng, 5))
    result = nv.accelerate(fn)(x, {"up": ws[0], "down": ws[1]}, second=ws[2], last=ws[3])
    assert list(result) == ["z", "a"]
    assert_like_float64(result["z"], lambda *xs: functools.reduce(jnp.matmul, xs), x, *ws)


def test_numpy_arrays_stay_numpys():
    def fn(x, times, mask):
        return (x @ x)[mask], times - times[0]

    rows, gaps = nv.accelerate(fn)(jnp.ones((2, 2)), np.array([1e9, 1e9 + 1]), np.array([1, 0]) > 0)
    np.testing.assert_array_equal(rows, [[2, 2]])
    np.testing.assert_array_equal(gaps, np.float64([0, 1]), strict=True)


def test_it_keeps_the_signature_that_jit_reads(rng):
    def fn(x, times):
        """Repeats."""
        return functools.reduce(jnp.matmul, [x] * times)

    ours, (x,) = jax.jit(nv.accelerate(fn), static_argnames="times"), square(rng, 1)
    assert_like_float64(ours(x, 3), lambda x: fn(x, 3), x)
    assert (ours.__name__, ours.__doc__) == ("fn", "Repeats.")


def test_a_change_to_an_argument_is_refused():
    def fn(x, cache):
        cache["keys"].append(x @ x)

    with pytest.raises(ValueError, match=re.escape("changes args[1]['keys'][0] in place")):
        nv.accelerate(fn)(np.ones((2, 2)), {"keys": []})


def test_effects_and_refs_keep_their_order(rng):
    seen, (x, w) = [], square(rng, 2)

    @jax.jit
    def fn(ref, w):
        y = ref[...] @ w
        ref[...] = w
        jax.debug.callback(seen.append, 1, ordered=True)
        ref[...] = y + ref[...]

    ref = jax.new_ref(jnp.asarray(x))
    nv.accelerate(fn)(ref, w)
    jax.effects_barrier()
    assert_like_float64(ref[...], lambda x, w: x @ w + w, x, w)
    assert seen == [1]


def test_a_pallas_kernel_is_not_touched():
    def kernel(x, out):
        out[...] = x[...] @ x[...]

    fn = nv.accelerate(pallas.pallas_call(kernel, like(16, 16), interpret=True))
    assert "nuvec" not in str(jax.make_jaxpr(fn)(like(16, 16)))


@pytest.mark.parametrize("inner", [jax.jit, lambda fn: fn], ids=["jit inside", "eager"])
def test_a_second_call_compiles_nothing(rng, caplog, inner):
    fn, args = nv.accelerate(inner(FUNCTIONS["layers"])), [jnp.asarray(x) for x in square(rng, 2)]
    first = fn(*args)
    with jax.log_compiles():
        np.testing.assert_array_equal(fn(*args), first)
    assert "Compiling" not in caplog.text


def test_nothing_is_kept_alive(rng):
    w = jnp.asarray(normal(rng, (12, 12)))
    watched = weakref.ref(w)
    with jax.checking_leaks():
        jax.jit(nv.accelerate(jax.jit(lambda x, w=w: jax.nn.relu(x @ w) @ w)))(w + 1)
    del w
    jax.clear_caches()
    gc.collect()
    assert watched() is None


def test_what_is_not_a_function_is_named():
    with pytest.raises(TypeError, match=r"accelerate\(fn\)\(\*args\); got ndarray"):
        nv.accelerate(np.ones(3))
