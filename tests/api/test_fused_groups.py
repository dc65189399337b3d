"""`linear`, `gated_linear` and `fused_matmul` with `group_sizes`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import ON_GPU, assert_like_float64, bf16, f16, f32, like, normal
from meshes import place

import jax_nuvec as nv

SIZES, ROWS, K, N = np.int32([70, 0, 1, 45]), 130, 40, 72


def _groups(sizes, rows):
    return jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(rows), "right")


def _product(x, w, sizes):
    return jnp.einsum("mk,mkn->mn", x, w[jnp.minimum(_groups(sizes, len(x)), len(w) - 1)])


def _masked(y, sizes):
    return jnp.where((_groups(sizes, len(y)) < len(sizes))[:, None], y, 0)


def _per_row(values, sizes, rows):
    return values.at[_groups(sizes, rows)].get(mode="clip")


def _scaled(total, scale, residual):
    return jnp.tanh(total) * scale + residual


# Ours, the plain function before its last rows are zeroed, and the other arguments' shapes.
CASES = {
    "a bias for each group": (
        lambda s, x, w, b: nv.linear(x, w, b, activation=jax.nn.gelu, group_sizes=s),
        lambda s, x, w, b: jax.nn.gelu(_product(x, w, s) + _per_row(b, s, len(x))),
        [(4, N)],
    ),
    "one bias": (
        lambda s, x, w, b: nv.linear(x, w, b, activation=jax.nn.sigmoid, group_sizes=s),
        lambda s, x, w, b: jax.nn.sigmoid(_product(x, w, s) + b),
        [(N,)],
    ),
    "no activation": (
        lambda s, x, w, b: nv.linear(x, w, b, group_sizes=s),
        lambda s, x, w, b: _product(x, w, s) + _per_row(b, s, len(x)),
        [(4, N)],
    ),
    "gated": (
        lambda s, x, w, v: nv.gated_linear(x, w, v / 6, group_sizes=s),
        lambda s, x, w, v: jax.nn.silu(_product(x, w, s)) * _product(x, v / 6, s),
        [(4, K, N)],
    ),
    "operands": (
        lambda s, x, w, c, r: nv.fused_matmul(x, w, _scaled, c, r, group_sizes=s),
        lambda s, x, w, c, r: _scaled(_product(x, w, s), _per_row(c[:, 0], s, len(x)), r),
        [(4, 1, 1), (ROWS, N)],
    ),
}


def _draw(rng, case, dtype):
    w = (normal(rng, (4, K, N)) / 6).astype(dtype)
    return normal(rng, (ROWS, K), dtype), w, *(normal(rng, x, dtype) for x in CASES[case][2])


def _both(case):
    ours, plain, _ = CASES[case]
    return ours, lambda sizes, *arrays: _masked(plain(sizes, *arrays), sizes)


def _step(fn):
    def step(sizes, cotangent, *arrays):
        result, pull_back = jax.vjp(functools.partial(fn, sizes), *arrays)
        return result, pull_back(cotangent)

    return step


def _assert_step(rng, case, dtype):
    arguments = SIZES, normal(rng, (ROWS, N), dtype), *_draw(rng, case, dtype)
    ours, plain = map(_step, _both(case))
    actual = jax.jit(ours)(*arguments)
    assert_like_float64(actual, plain, *arguments, roundings=0 if dtype == f32 else 2, terms=ROWS)
    assert not np.any(actual[0][SIZES.sum() :])


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [bf16, f32])
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(rng, case, dtype):
    _assert_step(rng, case, dtype)


@pytest.mark.parametrize(("case", "target"), [("a bias for each group", None), ("gated", "sm_80")])
def test_on_the_kernels(rng, case, target, request):
    if not ON_GPU:
        request.getfixturevalue("emulated")
    with nv.options(target=target):
        _assert_step(rng, case, f16)


@pytest.mark.parametrize("case", ["a bias for each group", "gated"])
def test_through_lax(rng, case, real_cpu):
    _assert_step(rng, case, bf16)


def _squares(fn):
    return lambda *arguments: jnp.square(fn(*arguments)).sum()


USES = {
    "jvp": lambda f: lambda s, *x: jax.jvp(functools.partial(f, s), x, tuple(map(jnp.cos, x))),
    "remat": lambda f: jax.grad(_squares(jax.checkpoint(f)), (1, 2, 3)),
    "grad of vmap": lambda f: jax.grad(
        _squares(lambda s, *x: jax.vmap(lambda s: f(s, *x))(jnp.stack([s, s[::-1]]))), (1, 2, 3)
    ),
    "second order": lambda f: jax.grad(_squares(jax.grad(_squares(f), 1)), (2, 3)),
}


@pytest.mark.parametrize("use", USES)
def test_transformations(rng, use):
    case = "gated" if use == "remat" else "a bias for each group"
    arguments = SIZES, *_draw(rng, case, f32)
    ours, plain = map(USES[use], _both(case))
    assert_like_float64(jax.jit(ours)(*arguments), plain, *arguments, terms=4 * ROWS)


def test_on_a_mesh(rng, mesh):
    (x, w, bias), (ours, plain) = (
        _draw(rng, "a bias for each group", f32),
        _both("a bias for each group"),
    )
    gradient = functools.partial(jax.grad, argnums=(1, 2, 3))
    if mesh.explicit_axes:
        how = {"activation": jax.nn.gelu, "out_sharding": jax.P("x")}
        ours = lambda sizes, *arrays: nv.linear(*arrays, group_sizes=sizes, **how)  # noqa: E731
    with jax.set_mesh(mesh):
        actual = jax.jit(gradient(_squares(ours)))(
            SIZES, place(mesh, x, "x"), place(mesh, w), place(mesh, bias)
        )
    assert_like_float64(actual, gradient(_squares(plain)), SIZES, x, w, bias, terms=ROWS)


@pytest.mark.parametrize("fp8", [None, "row"])
def test_grad_of_a_shard_map_that_leaves_an_axis_explicit(rng, explicit_mesh, real_cpu, fp8):
    x, w, bias = (normal(rng, shape) / 4 for shape in [(8, 16), (2, 16, 16), (2, 16)])

    def layer(x, w, bias, **keywords):
        how = {"activation": jnp.tanh, "group_sizes": np.int32([1, 2]), "fp8": fp8}
        return nv.linear(x, w, bias, **how, **keywords)

    nested = jax.shard_map(
        functools.partial(layer, out_sharding=jax.P("y")),
        in_specs=(jax.P("x"), jax.P(), jax.P()),
        out_specs=jax.P("x"),
        axis_names={"x"},
    )
    gradient = jax.jit(jax.grad(lambda *arrays: nested(*arrays).sum(), 2))
    actual = gradient(place(explicit_mesh, x, ("x", "y")), w, bias)
    rows = x.reshape(2, 4, 16)
    slopes = (np.cosh(rows[:, own] @ w[i] + bias[i]) ** -2 for i, own in enumerate([[0], [1, 2]]))
    np.testing.assert_allclose(actual, [y.sum((0, 1)) for y in slopes], 0.03 if fp8 else 1e-5)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("is_gated", [False, True])
def test_a_backward_pass_applies_the_derivative_in_the_product_before_it(is_gated):
    def loss(x, w, bias, down, sizes):
        if is_gated:
            hidden = nv.gated_linear(x, w, w, group_sizes=sizes)
        else:
            hidden = nv.linear(x, w, bias, activation=jax.nn.gelu, group_sizes=sizes)
        return nv.ragged_dot(hidden, down, sizes).astype(f32).var()

    shapes = (8192, 512), (8, 512, 1024), (8, 1024), (8, 1024, 512)
    arrays = *(like(*x, dtype=bf16) for x in shapes), like(8, dtype="int32")
    first, _, *backward = nv.explain(jax.grad(loss, (1, 2)))(*arrays)
    assert first.epilogue
    assert ("with its gate" in first.notes) == is_gated
    assert [bool(x.epilogue) for x in backward] == [True, False, False]
    assert not any("XLA" in note for x in (first, *backward) for note in x.notes)


def test_an_epilogue_without_a_kernel_runs_in_xla_unless_strict(rng):
    x, w = _draw(rng, "gated", f32)[:2]
    ours = functools.partial(nv.fused_matmul, epilogue=jax.nn.softmax, group_sizes=SIZES)
    with pytest.raises(NotImplementedError, match="XLA would apply the epilogue"):
        ours(x, w)
    with nv.options(strict=False):
        (record,), actual = nv.explain(ours)(x, w), ours(x, w)
    assert any(note.startswith("XLA applies the epilogue") for note in record.notes)
    assert_like_float64(
        actual, lambda x, w: _masked(jax.nn.softmax(_product(x, w, SIZES)), SIZES), x, w, terms=K
    )


FEW = np.int32([2, 0, 1])


def _few(rng, dtype=f32):
    """Five rows, of which the last two are in no group."""
    return normal(rng, (5, 8), dtype), normal(rng, (3, 8, 8), dtype)


@pytest.mark.parametrize("use", ["scale", "bias", "vmap", "second order"])
def test_rows_past_the_groups_add_nothing_to_a_gradient(rng, use):
    (x, w), residual = map(np.abs, _few(rng)), np.abs(normal(rng, (5, 8)))
    residual[3:] = np.nan

    def epilogue(total, shared, residual):
        return jnp.log(total + shared if use == "bias" else total * shared) * residual

    def ours(x, shared):
        # The second product's backward kernel applies the epilogue's derivative.
        hidden = nv.fused_matmul(x, w, epilogue, shared, residual, group_sizes=FEW)
        return nv.ragged_dot(hidden, w, FEW) if use == "bias" else hidden

    def plain(x, shared):
        product = functools.partial(_product, w=jnp.asarray(w, x.dtype), sizes=FEW)
        hidden = epilogue(product(x[:3]), shared, residual[:3])
        return product(hidden) if use == "bias" else hidden

    def gradient(fn):
        if use == "vmap":
            return jax.grad(_squares(jax.vmap(fn, (0, None))), (0, 1))
        inner = jax.grad(_squares(fn)) if use == "second order" else fn
        return jax.grad(_squares(inner), (0, 1))

    arguments = x[None] if use == "vmap" else x, np.linspace(1, 2, 8, dtype=f32)
    assert_like_float64(jax.jit(gradient(ours))(*arguments), gradient(plain), *arguments, terms=64)


@pytest.mark.usefixtures("allow_fall_back")
@pytest.mark.parametrize(("dtype", "value"), [("int32", 2**24 + 1), ("complex64", 1 + 2j)])
def test_other_dtypes_are_exact(dtype, value):
    x, w = np.ones((5, 8), dtype), np.ones((3, 8, 8), dtype)
    bias = value * np.arange(24).reshape(3, 8).astype(dtype)
    expected = np.pad(8 + bias[[0, 0, 2]], ((0, 2), (0, 0)))
    np.testing.assert_array_equal(nv.linear(x, w, bias, group_sizes=FEW), expected, strict=True)


def test_a_weakly_typed_bias_promotes_nothing(rng):
    layer = lambda x, w: nv.linear(x, w, jnp.full((3, 8), 0.5), group_sizes=FEW)  # noqa: E731
    assert jax.eval_shape(layer, *_few(rng, bf16)).dtype == bf16


def test_an_activation_may_close_over_an_array_on_an_explicit_mesh(rng, explicit_mesh):
    def ours(slopes, x, w):
        how = {"activation": lambda y: jnp.sin(slopes * y), "out_sharding": jax.P()}
        return nv.linear(x, w, group_sizes=FEW, **how)

    def plain(slopes, x, w):
        return jnp.sin(slopes * _product(x[:3], w, FEW))

    arguments = normal(rng, 8), *_few(rng)
    actual = jax.jit(jax.grad(_squares(ours)))(*(place(explicit_mesh, x) for x in arguments))
    with jax.set_mesh(None):
        assert_like_float64(jax.device_get(actual), jax.grad(_squares(plain)), *arguments, terms=64)


def test_symbolic_shapes_run_through_lax(rng, real_cpu):
    arguments = FEW, *_few(rng), normal(rng, (3, 8))
    ours, plain = (jax.grad(_squares(f), (1, 3)) for f in _both("a bias for each group"))
    m, n = jax.export.symbolic_shape("m, n")
    types = FEW, like(m, 8), like(3, 8, n), like(3, n)
    actual = jax.export.export(jax.jit(ours))(*types).call(*arguments)
    assert_like_float64(actual, plain, *arguments, terms=64)


@pytest.mark.parametrize(("case", "count"), [("operands", 1), ("a bias for each group", 0)])
def test_explain_shows_an_operand_that_is_expanded(rng, case, count):
    records = nv.explain(jax.grad(_squares(CASES[case][0]), 1))(SIZES, *_draw(rng, case, bf16))
    assert sum("is expanded" in note for x in records for note in x.notes) == count


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x, w, s: nv.linear(x, w[0], group_sizes=s),
            TypeError,
            "linear: x, w and group_sizes must have",
        ),
        (
            lambda x, w, s: nv.linear(x, w, group_sizes=s / 2),
            TypeError,
            "group_sizes must hold integers",
        ),
        (
            lambda x, w, s: nv.gated_linear(x, w, w, group_sizes=s[1:]),
            TypeError,
            "x, w_up and group_sizes",
        ),
        (
            lambda x, w, s: nv.linear(x, w, x, group_sizes=s),
            ValueError,
            r"bias must broadcast to \[G, N\]",
        ),
        (
            lambda x, w, s: nv.fused_matmul(x, w, jnp.add, w[:, 0], group_sizes=s),
            ValueError,
            r"a row for each group as \(4, 1, 8\) has; got \(4, 8\)",
        ),
        (
            lambda x, w, s: nv.fused_matmul(x, w, jnp.sum, group_sizes=s),
            ValueError,
            "must keep the 9 rows",
        ),
    ],
)
def test_an_error_names_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call, like(9, 8), like(4, 8, 8), like(4, dtype="int32"))
