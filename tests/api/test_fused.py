"""`fused_matmul`, `linear` and `gated_linear`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import (
    DTYPES,
    assert_close,
    assert_like_float64,
    bf16,
    f16,
    f32,
    like,
    normal,
    normals,
    pull_back,
)
from jax import P, lax
from jax.sharding import Mesh

import jax_nuvec as nv


def unfused(a, b, epilogue, *operands):
    return epilogue(jnp.matmul(a, b), *operands)


def assert_fuses(fn, *args, roundings=0):
    """`fn` takes `fused_matmul`, or what it stands for, and the arguments."""
    ours, plain = (functools.partial(fn, fuse) for fuse in (nv.fused_matmul, unfused))
    assert "dot_general" not in str(jax.make_jaxpr(ours)(*args))
    assert_like_float64(jax.jit(ours)(*args), plain, *args, roundings=roundings)


def layer(rng, m=24, n=40, k=56, dtype=f32):
    return normal(rng, (m, k), dtype), (normal(rng, (k, n)) / k**0.5).astype(dtype)


def only_record(fn, *args, **kwargs):
    (record,) = nv.explain(fn)(*args, **kwargs)
    return record


@jax.custom_jvp
def straight_through_round(x):
    return jnp.round(x)


straight_through_round.defjvps(lambda tangent, _, x: tangent)


@jax.custom_vjp
def tripled_gradient(x):
    return x


tripled_gradient.defvjp(lambda x: (x, None), lambda _, g: (3 * g,))

EPILOGUES = {
    "bias": lambda s, x: s + x,
    "scale": lambda s, x: s * x,
    "gelu": lambda s, x: jax.nn.gelu(s + x),
    "gate": lambda s, x: jax.nn.silu(x) * s,
    "softplus": lambda s, x: jax.nn.softplus(s) - x**2,
    "jit": jax.jit(lambda s, x: jnp.where(x > 0, jnp.tanh(s), 2 * s)),
    "stop_gradient": lambda s, x: s * lax.stop_gradient(x) + x,
    "checkpoint": jax.checkpoint(lambda s, x: jnp.sin(s) * x),
    "without the sum": lambda s, x: jnp.zeros_like(s) + x,
}
each_epilogue = pytest.mark.parametrize("epilogue", EPILOGUES.values(), ids=EPILOGUES)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(256, 384, 320), (131, 257, 195), (1, 512, 640), (64, 64, 8192), (3, 3, 3)]
)
def test_linear_on_every_path(rng, dtype, m, n, k):
    args = *layer(rng, m, n, k, dtype), normal(rng, n, dtype)
    ours = functools.partial(nv.linear, activation=jax.nn.gelu)
    result = jax.jit(ours)(*args)
    assert_like_float64(result, lambda x, w, b: jax.nn.gelu(x @ w + b), *args, terms=k)
    assert "tanh" in only_record(ours, *args).epilogue


@pytest.mark.usefixtures("emulated")
def test_a_split_sum_is_whole_before_the_epilogue(rng):
    with nv.options(split_k=4):
        assert_fuses(lambda fuse, a, b: fuse(a, b, jnp.square), *layer(rng, k=1024))
        assert only_record(nv.linear, *layer(rng, k=1024), activation=jnp.square).split_k == 4


@pytest.mark.parametrize("shape", [(), (40,), (24, 1), (24, 40), (3, 1, 1), (3, 24, 40)], ids=str)
def test_operands_broadcast(rng, shape):
    args = normal(rng, (3, 24, 56)), layer(rng)[1], normal(rng, shape, bf16)
    assert_fuses(lambda fuse, a, b, x: fuse(a, b, EPILOGUES["jit"], x), *args)


def test_closed_over_values(rng):
    (a, b), (row, column) = layer(rng), normals(rng, 40, 24)
    inner = jax.jit(lambda s: s * row)

    def fn(fuse, a, b, traced):
        return fuse(a, b, lambda s: inner(s) + column[:, None] * np.float32(0.3) + traced[None])

    assert_fuses(fn, a, b, normal(rng, 40))


def test_one_operand_along_both_axes(rng):
    def fn(fuse, g, a, b, x):
        return pull_back(lambda x: fuse(a, b, lambda s, x: s * x[:, None] + jnp.exp(x), x), g, x)

    assert_fuses(fn, normal(rng, (24, 24)), *layer(rng, n=24), normal(rng, 24))


def test_xla_prepares_what_does_not_depend_on_the_sum(rng):
    def epilogue(s, x, ids):
        return jnp.where(ids % 3 > 0, s / jnp.linalg.norm(x, axis=0), 0) + ids[:, :1]

    args = *layer(rng), normal(rng, (5, 40)), rng.integers(0, 9, (24, 40), np.int32)
    assert_fuses(lambda fuse, a, b, *xs: fuse(a, b, epilogue, *xs), *args)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gated_linear_and_its_gradients(rng, dtype):
    args = *layer(rng, dtype=dtype), layer(rng, dtype=dtype)[1]

    def plain(x, w_gate, w_up):
        return jax.nn.silu(x @ w_gate) * (x @ w_up)

    assert_like_float64(nv.gated_linear(*args), plain, *args)
    args = normal(rng, (24, 40), dtype), *args
    gradients = jax.jit(functools.partial(pull_back, nv.gated_linear))(*args)
    assert_like_float64(gradients, functools.partial(pull_back, plain), *args, roundings=2)


@each_epilogue
def test_both_modes_of_differentiation(rng, epilogue):
    def fn(fuse, g, primals, tangents):
        def fused(a, b, x):
            return fuse(a, b, epilogue, x)

        return jax.jvp(fused, primals, tangents), pull_back(fused, g, *primals)

    primals, tangents = ([*layer(rng), normal(rng, 40)] for _ in range(2))
    assert_fuses(fn, normal(rng, (24, 40)), primals, tangents)


@pytest.mark.sweep
@each_epilogue
def test_second_derivatives(rng, epilogue):
    def fn(fuse, *args):
        return jax.hessian(lambda a, b, x: (fuse(a, b, epilogue, x) ** 2).sum(), (1, 2))(*args)

    assert_fuses(fn, *layer(rng, 3, 2, 4), normal(rng, 2))


@pytest.mark.parametrize("rule", [straight_through_round, tripled_gradient, jax.nn.relu])
@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, 0), (None, None, 0)], ids=str)
def test_custom_rules_hold_under_vmap(rng, rule, axes):
    """Small integers make exact sums, many of them at relu's corner."""

    def fn(fuse, *args):
        mapped = jax.vmap(lambda a, b, x: fuse(a, b, lambda s, x: rule(s + x), x), axes)
        return jax.value_and_grad(lambda *args: mapped(*args).sum(), (0, 1, 2))(*args)

    shapes = ((2,) * (x == 0) + y for x, y in zip(axes, [(5, 3), (3, 4), (4,)], strict=True))
    assert_fuses(fn, *(rng.integers(-1, 2, shape).astype(f32) for shape in shapes))


@pytest.mark.parametrize("bias_dtype", [bf16, f32], ids=str)
@pytest.mark.parametrize("activation", [None, jax.nn.gelu])
def test_gradient_products_keep_the_operands_dtype(activation, bias_dtype):
    def loss(*args):
        return nv.linear(*args, activation=activation).sum()

    args = like(64, 64, dtype=bf16), like(64, 64, dtype=bf16), like(64, dtype=bias_dtype)
    forward, *backward = nv.explain(jax.value_and_grad(loss, (0, 1, 2)))(*args)
    assert [(x.dtype, x.result_dtype) for x in backward] == [("bfloat16", "bfloat16")] * 2
    assert ("add" in forward.epilogue, "tanh" in forward.epilogue) == (True, bool(activation))
    assert ("saves its sums" in forward.notes) == bool(activation)


@pytest.mark.parametrize("gated", [False, True])
def test_a_backward_pass_keeps_only_the_rounded_sums(gated):
    def fn(x, w):
        return nv.gated_linear(x, w, -w) if gated else nv.linear(x, w, activation=jax.nn.gelu)

    args = like(32, 64, dtype=bf16), like(64, 48, dtype=bf16)
    kept = jax.tree.leaves(jax.eval_shape(lambda *xs: jax.vjp(fn, *xs)[1], *args))
    assert [x.dtype for x in kept if x.shape == (32, 48)] == [bf16] * (1 + gated)


def test_a_checkpoint_saves_no_sum_in_its_forward_pass():
    layer = jax.checkpoint(functools.partial(nv.linear, activation=jax.nn.gelu))
    step = jax.value_and_grad(lambda x, w: layer(x, w).sum())
    saving = ["saves its sums" in x.notes for x in nv.explain(step)(like(64, 64), like(64, 64))]
    assert saving == [False, True, False]


LARGE_GATED = like(4, 512, 1024, dtype=bf16), *[like(1024, 2048, dtype=bf16)] * 2


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    "fn",
    [
        nv.gated_linear,
        jax.vmap(nv.gated_linear, (1, None, None)),
        lambda x, *ws: nv.gated_linear(x, *(w.reshape(2048, 1024).T for w in ws)),
        lambda *xs: jax.vjp(nv.gated_linear, *xs),
    ],
    ids=["plain", "vmap", "transposed weights", "vjp"],
)
def test_a_large_gated_product_is_one_kernel(fn):
    record = only_record(fn, *LARGE_GATED)
    assert ("with its gate" in record.notes, record.workspace_bytes) == (True, 0)
    assert not any("lays out" in note for note in record.notes)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "axes", [(0, None, None), (None, 0, 0), (1, 0, 2), (None, None, 0), (0, 0, None)], ids=str
)
def test_gated_linear_under_vmap_and_derivatives(rng, axes):
    def plain(x, w_gate, w_up, activation):
        return activation(x @ w_gate) * (x @ w_up)

    def fn(gated, scale, *args):
        one = functools.partial(gated, activation=lambda x: jax.nn.relu(x) * scale)
        mapped = jax.vmap(one, axes)
        return jax.value_and_grad(lambda *xs: jax.jvp(mapped, xs, xs)[1].sum(), (0, 1, 2))(*args)

    shapes = zip([(5, 8), (8, 4), (8, 4)], axes, strict=True)
    args = normals(rng, 4, *(x if at is None else (*x[:at], 3, *x[at:]) for x, at in shapes))
    results = jax.jit(functools.partial(fn, nv.gated_linear))(*args)
    assert_like_float64(results, functools.partial(fn, plain), *args)


def test_a_result_is_the_same_under_differentiation(rng):
    a, b = layer(rng, dtype=bf16)
    assert_fuses(lambda fuse, a, b: jax.vjp(lambda a: fuse(a, b, jnp.exp), a)[0], a, b)


def test_nested_vmap_is_one_call(rng):
    def fn(fuse, *args):
        inner = jax.vmap(lambda a, b, x: fuse(a, b, EPILOGUES["gelu"], x), (1, None, None))
        return jax.vmap(inner, (None, 0, 1))(*args)

    args = normals(rng, (5, 2, 7), (3, 7, 4), (4, 3))
    assert_fuses(fn, *args)
    assert "tanh" in only_record(functools.partial(fn, nv.fused_matmul), *args).epilogue


@pytest.mark.parametrize("varying", ["a", "operand", "closed over"])
@pytest.mark.usefixtures("allow_fall_back")
def test_shard_map_with_one_varying_value(rng, varying):
    mesh = Mesh(jax.devices("cpu")[:2], ("x",))
    specs = [P("x" if name == varying else None) for name in ("a", "operand", "closed over")]

    def fn(fuse, a, b, x, y):
        def local(a, x, y, b):
            return fuse(a, b, lambda s, x: jax.nn.gelu(s + x.sum(0)) * y[:1], x)

        sharded = jax.shard_map(local, mesh=mesh, in_specs=(*specs, P()), out_specs=P("x"))
        return jax.value_and_grad(lambda *xs: sharded(*xs).sum(), (0, 1, 2, 3))(a, x, y, b)

    assert_fuses(fn, *layer(rng), *normals(rng, (2, 40), (2, 40)))


def test_scan_and_checkpoint(rng):
    def fn(fuse, x, weights, biases):
        @jax.checkpoint
        def step(x, parameters):
            return fuse(x, parameters[0], EPILOGUES["gelu"], parameters[1]), None

        return jax.grad(lambda *xs: lax.scan(step, x, xs)[0].sum(), (0, 1))(weights, biases)

    x, weights, biases = normals(rng, (5, 8), (3, 8, 8), (3, 8))
    assert_fuses(fn, x, weights / 3, biases)


@pytest.mark.parametrize(
    ("epilogue", "operands", "preferred", "expected"),
    [
        (jnp.add, [like(4)], None, f32),
        (jnp.add, [like(4, dtype=bf16)], None, bf16),
        (jnp.add, [1.5], None, bf16),
        (jnp.add, [like(4)], f16, f16),
        (lambda s: s.astype(f16), [], None, f16),
        (lambda s: s > 0, [], None, np.bool_),
    ],
)
def test_the_result_has_the_unfused_dtype(epilogue, operands, preferred, expected):
    def fn(a, *xs):
        return nv.fused_matmul(a, a, epilogue, *xs, preferred_element_type=preferred)

    assert jax.eval_shape(fn, like(4, 4, dtype=bf16), *operands).dtype == expected


@pytest.mark.usefixtures("emulated")
def test_the_epilogue_sees_the_unrounded_sum():
    a, b = np.array([[1, 2**-10]], bf16), np.ones((2, 1), bf16)
    assert nv.fused_matmul(a, b, lambda s: s - 1).item() == 2**-10
    assert nv.fused_matmul(a, b, lambda s: s.astype(bf16) - 1).item() == 0
    assert nv.gated_linear(a, b, b, activation=lambda gate: gate - 1).item() == 2**-10


def test_a_function_of_its_dtype_sees_the_unfused_one(rng):
    (a, b), row = layer(rng, dtype=bf16), normal(rng, 40, bf16)
    masked = nv.fused_matmul(a, b, lambda s: jnp.where(row > 0, s, jnp.finfo(s.dtype).min))
    np.testing.assert_array_equal(masked[:, row <= 0], jnp.finfo(bf16).min)
    result = nv.fused_matmul(a, b, lambda s: lax.add(s, row[None]))
    assert_like_float64(result, lambda a, b, row: a @ b + row, a, b, row, roundings=1)
    with jax.numpy_dtype_promotion("strict"):
        result = nv.fused_matmul(a, b, lambda s: s * row)
    assert_like_float64(result, lambda a, b, row: a @ b * row, a, b, row)


@pytest.mark.parametrize("x64", [False, True])
def test_python_numbers_as_operands_keep_the_kernel(rng, x64):
    def epilogue(s, scale, power):
        return jnp.clip((s > 0).astype("i4"), -1, 1) * scale * jnp.clip(s, 0, 6) ** power

    with jax.enable_x64(x64):
        assert_fuses(lambda fuse, a, b: fuse(a, b, epilogue, 0.3, 2), *layer(rng))


def chain(x, length):
    return functools.reduce(lambda x, i: x * 0.5 + i / length, range(length), x)


UNTRANSLATABLE = {
    "no kernel has reduce_sum": lambda s: s / jnp.square(s).sum(),
    "no kernel has cumsum": lambda s: jnp.cumsum(s, 0),
    "no kernel has transpose": lambda s: s.T,
    "no kernel has reshape": lambda s: s.reshape(-1),
    "no kernel has convert_element_type on int8": lambda s: (s * 0).astype(jnp.int8) + s,
    "no kernel has pow on uint8": lambda s: lax.pow(s, np.uint8(2)),
    "no kernel writes bool": lambda s: s > 100,
    r"it changes the shape to (2, 24, 40)": lambda s: s + jnp.ones((2, 1, 1)),
    "it reads more than 8 arrays": lambda s: sum((np.full(40, i, f32) for i in range(9)), s),
    "it is more than 100 steps deep": lambda s: chain(s, 600),
}


@pytest.mark.sweep
@pytest.mark.parametrize(("reason", "epilogue"), UNTRANSLATABLE.items(), ids=UNTRANSLATABLE)
def test_xla_applies_what_no_kernel_can(rng, reason, epilogue):
    args = layer(rng)
    record = only_record(nv.fused_matmul, *args, epilogue)
    assert record.kernel != "xla"
    assert f"XLA applies the epilogue, since {reason}" in record.notes[-1]
    with pytest.raises(NotImplementedError, match="XLA would apply the epilogue"):
        nv.fused_matmul(*args, epilogue)
    with nv.options(strict=False):
        assert_fuses(lambda fuse, a, b: fuse(a, b, epilogue), *args)


@pytest.mark.usefixtures("allow_fall_back")
def test_an_epilogues_side_effects_happen(rng):
    seen = []

    def epilogue(s):
        jax.debug.callback(seen.append, s)
        return s

    result = nv.fused_matmul(*layer(rng), epilogue)
    jax.effects_barrier()
    np.testing.assert_array_equal(seen, [result])


@pytest.mark.usefixtures("allow_fall_back")
@pytest.mark.parametrize("dtype", [np.int32, np.complex64, np.float64], ids=str)
def test_types_without_a_kernel(rng, dtype):
    a, b, bias = (rng.integers(-3, 4, shape).astype(dtype) for shape in [(5, 7), (7, 4), (4,)])
    with jax.enable_x64(True):
        result = nv.linear(a, b, bias, activation=jnp.square)
    np.testing.assert_array_equal(result, (a @ b + bias) ** 2, strict=True)


def test_python_numbers_in_64_bit_mode(rng):
    with jax.enable_x64(True):
        assert_fuses(lambda fuse, a, b: fuse(a, b, lambda s: jnp.where(s > 0, 0, s)), *layer(rng))


@pytest.mark.parametrize(("m", "k"), [(0, 3), (2, 0)])
def test_empty_operands(rng, m, k):
    bias = normal(rng, 4)
    result = nv.linear(np.ones((m, k), f32), np.ones((k, 4), f32), bias, activation=jnp.abs)
    np.testing.assert_array_equal(result, np.broadcast_to(abs(bias), (m, 4)))


def test_on_a_cpu(rng, real_cpu):
    assert_fuses(
        lambda fuse, a, b, x: fuse(a, b, EPILOGUES["gelu"], x), *layer(rng), np.ones(40, f32)
    )


def test_eager_calls_compile_once(rng, caplog):
    args = [jnp.asarray(x) for x in layer(rng)]
    first = nv.linear(*args, activation=lambda x: jax.nn.relu(x) * 2)
    with jax.log_compiles():
        nv.linear(*args, activation=lambda x: jax.nn.relu(x) * 2)
    assert "Compiling" not in caplog.text
    other = nv.linear(*args, activation=lambda x: jax.nn.relu(x) * 4)
    assert_close(other, 2 * np.asarray(first), 0)


def test_nothing_leaks_from_a_trace(rng):
    def fn(fuse, a, b, x):
        return jax.grad(lambda x: fuse(a, b, lambda s: jax.nn.relu(s + x)).sum())(x)

    with jax.checking_leaks():
        assert_fuses(fn, *layer(rng), normal(rng, 40))


A, B = np.ones((5, 7), f32), np.ones((7, 4), f32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nv.fused_matmul(A, B, "gelu"), TypeError, "epilogue must be a function.*'gelu'"),
        (lambda: nv.fused_matmul(A, B, jnp.add, [1]), TypeError, r"operands\[0\] must be an array"),
        (lambda: nv.fused_matmul(A, B, lambda s: (s, s)), TypeError, "result must be an.*tuple"),
        (lambda: nv.fused_matmul(A, B, lambda s: None), TypeError, "result must be an.*NoneType"),
        (lambda: nv.linear(A, B, activation="relu"), TypeError, "activation must be a function"),
        (lambda: nv.linear(A, B, np.ones(3)), ValueError, r"bias of shape \(3,\).*\(5, 4\)"),
        (lambda: nv.linear(A, B.T), TypeError, r"linear: x's last axis.*w has shape \(4, 7\)"),
        (lambda: nv.gated_linear(A, B, B[:, :2]), ValueError, r"w_up has shape \(7, 2\)"),
        (lambda: nv.gated_linear(A, B, B, activation=None), TypeError, "got None"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
