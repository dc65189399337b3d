"""Gated layers in plain JAX, and the backward passes of those and of `linear`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_like_float64, bf16, f32, like, normal, pull_back
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import check_jaxpr
from jax.sharding import NamedSharding

import jax_nuvec as nv
from jax_nuvec.gemm.planner import candidates
from jax_nuvec.ops.dot import lowering

pytestmark = pytest.mark.usefixtures("hopper")

TOKENS, WIDTH, HIDDEN = 48, 64, 32
silu, gelu = jax.nn.silu, jax.nn.gelu


@pytest.fixture(autouse=True)
def _one_kernel_at_any_size(monkeypatch):
    monkeypatch.setattr(lowering, "is_worth_one_kernel", lambda *task: any(candidates(*task)))


def halves(y, axis=-1):
    gate, up = jnp.split(y, 2, axis)
    return silu(gate) * up


def slices(y):
    return y[..., y.shape[-1] // 2 :] * gelu(y[..., : y.shape[-1] // 2])


def pair(y):
    return gelu(y[..., 0, :]) * y[..., 1, :]


# Each takes x, and then arrays of these shapes.
TWO, PACKED = [(WIDTH, HIDDEN)] * 2, [(WIDTH, 2 * HIDDEN)]
LAYERS = {
    "SwiGLU": (lambda x, g, u: silu(x @ g) * (x @ u), TWO),
    "GeGLU, up first": (lambda x, g, u: (x @ u) * gelu(x @ g, approximate=False), TWO),
    "biases": (lambda x, g, u, b, c: silu(x @ g + b) * (x @ u + c), [*TWO, (HIDDEN,), (HIDDEN,)]),
    "weights on the left": (
        lambda x, g, u: jax.vmap(lambda x: silu(g @ x) * (u @ x))(x),
        [(HIDDEN, WIDTH)] * 2,
    ),
    "named": (
        lambda x, g, u: silu(checkpoint_name(x @ g, "g")) * checkpoint_name(x @ u, "u"),
        TWO,
    ),
    "split": (lambda x, w: halves(x @ w), PACKED),
    "split, with a bias": (lambda x, w, b: halves(x @ w + b), [*PACKED, (2 * HIDDEN,)]),
    "split, transposed": (lambda x, w: halves(x @ w.T), [(2 * HIDDEN, WIDTH)]),
    "sliced": (lambda x, w: slices(x @ w), PACKED),
    "reshaped": (lambda x, w: pair((x @ w).reshape(len(x), 2, -1)), PACKED),
    "an axis of two": (lambda x, w: pair(jnp.einsum("td,sdh->tsh", x, w)), [(2, WIDTH, HIDDEN)]),
}


def draw(rng, shapes, dtype=bf16):
    return [(normal(rng, shape) / 8).astype(dtype) for shape in [(TOKENS, WIDTH), *shapes]]


def training(layer):
    """The output, and the gradients of all but the cotangent."""

    def step(g, down, *args):
        y, backward = jax.vjp(lambda down, *args: layer(*args) @ down, down, *args)
        return y, backward(g + y)

    return step


def for_training(rng, shapes, dtype=bf16):
    g, down = draw(rng, [(HIDDEN, WIDTH)], dtype)
    x, *weights = draw(rng, shapes, dtype)
    return [g, down, 8 * x, *weights]


def notes_of(fn, *args):
    return [note for record in nv.explain(fn)(*args) for note in record.notes]


def assert_right(ours, plain, *args, roundings=3):
    check_jaxpr(jax.make_jaxpr(ours)(*args).jaxpr)
    assert_like_float64(jax.jit(ours)(*args), plain, *args, roundings=roundings)


@pytest.mark.sweep
@pytest.mark.parametrize("name", LAYERS)
def test_a_gated_layer_is_one_kernel_and_so_is_its_derivative(rng, name):
    layer, shapes = LAYERS[name]
    args = for_training(rng, shapes)
    (record,) = nv.explain(nv.accelerate(layer))(*args[2:])
    assert (record.n, record.notes) == (HIDDEN, ("with its gate",))
    step = nv.accelerate(training(layer))
    notes = notes_of(step, *args)
    assert (notes.count("with its gate"), notes.count("writes 2 results")) == (1, 1)
    assert_right(step, training(layer), *args)


@pytest.mark.parametrize("name", ["biases", "split, with a bias", "an axis of two"])
def test_transformations_outside(rng, name):
    layer, shapes = LAYERS[name]

    def transformed(wrap, g, down, x, *weights):
        mapped = jax.vmap(wrap(layer), (None, *[1] * len(weights)))
        stacked = (jnp.stack([w, -w], 1) for w in weights)
        return training(wrap(layer))(g, down, x, *weights), mapped(x, *stacked)

    ours, plain = (functools.partial(transformed, x) for x in (nv.accelerate, jax.jit))
    # XLA rounds each step of a derivative that it runs itself.
    assert_right(ours, plain, *for_training(rng, shapes), roundings=6)


@pytest.mark.parametrize("name", ["SwiGLU", "split"])
def test_an_accelerated_backward_pass_can_be_differentiated_and_transposed(rng, true_f32, name):
    layer, shapes = LAYERS[name]

    def transformed(wrap, g, down, *args):
        second = jax.grad(lambda x: wrap(training(layer))(g, down, x, *args[1:])[1][1].var())
        backward = wrap(lambda g: pull_back(lambda *xs: layer(*xs) @ down, g, *args))
        return second(args[0]), jax.linear_transpose(backward, g)(tuple(args))

    ours, plain = (functools.partial(transformed, x) for x in (nv.accelerate, jax.jit))
    args = for_training(rng, shapes, f32)
    assert_like_float64(jax.jit(ours)(*args), plain, *args, terms=WIDTH)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, g, u: silu(x @ g) * (2 * x @ u),
        lambda x, g, u: silu(x @ g) * jnp.matmul(x, u, precision="highest"),
        lambda x, g, u: silu(y := x @ g) * (x @ (u * y.mean())),
        lambda x, g, u: (lambda y: silu(y[:, ::2]) * y[:, 1::2])(x @ g),
        lambda x, g, u: (lambda y: silu(y[:, :8]) * y[:, 8:16])(x @ g),
    ],
    ids=["two inputs", "two precisions", "one follows the other", "interleaved", "quarters"],
)
def test_what_is_no_gate(rng, fn):
    args = draw(rng, TWO)
    assert "with its gate" not in notes_of(nv.accelerate(fn), *args)
    assert_right(nv.accelerate(fn), fn, *args)


def reading_a_half(x, w, v):
    earlier, y = x @ v, jnp.einsum("td,sdh->tsh", x, w)
    gate, up = y[:, 0], y[:, 1]
    return silu(gate) * up, earlier + gate


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (reading_a_half, [(2, WIDTH, HIDDEN), (WIDTH, HIDDEN)]),
        (
            lambda x, g, p, q: silu(x @ g.T) * (x @ (p @ q).T),
            [(HIDDEN, WIDTH), (HIDDEN, 16), (16, WIDTH)],
        ),
    ],
    ids=["a half before its squeeze", "a weight before its transpose"],
)
def test_what_an_earlier_kernel_reads_is_not_fused_away(rng, fn, shapes):
    assert_right(nv.accelerate(fn), fn, *draw(rng, shapes))


def test_unaligned_halves_stay_one_product(rng):
    args, layer = draw(rng, [(WIDTH, 2 * 9)]), LAYERS["split"][0]
    (record,) = nv.explain(nv.accelerate(layer))(*args)
    assert (record.n, record.epilogue) == (18, ())
    assert_right(nv.accelerate(layer), layer, *args)


POLICIES = {
    "none": lambda layer: layer,
    "dots": functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable),
    "names": functools.partial(
        jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names("g", "u")
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "policy"),
    [
        *((name, "none") for name in ("SwiGLU", "split", "an axis of two")),
        *(("split", "dots"), ("named", "names")),
    ],
)
def test_a_scan_stacks_the_preactivations_and_recomputes_the_activation(rng, name, policy):
    layer, shapes = LAYERS[name]

    def step(x, *stacks):
        block = POLICIES[policy](lambda x, w: (x + layer(x, *w[1:]) @ w[0], None))
        return jax.grad(lambda w: lax.scan(block, x, w)[0].astype(f32).var())(stacks)

    args = draw(rng, [(2, *shape) for shape in [(HIDDEN, WIDTH), *shapes]])
    forward = next(
        x for x in jax.make_jaxpr(nv.accelerate(step))(*args).eqns if "length" in x.params
    )
    widths = [x.aval.shape[-1] for x in forward.outvars[1:]]
    assert sum(widths) == 2 * HIDDEN + WIDTH
    assert {"with its gate", "saves its sums", "writes 3 results"} <= {
        *notes_of(nv.accelerate(step), *args)
    }
    assert_right(nv.accelerate(step), step, *args)


def test_a_policy_outside_still_sees_the_names_in_an_epilogue(rng):
    layer, shapes = LAYERS["named"]
    args = draw(rng, shapes)

    def count(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        fn = jax.checkpoint(nv.accelerate(layer), policy=policy)
        return len(
            nv.explain(lambda *xs: jax.value_and_grad(lambda *xs: fn(*xs).sum())(*xs))(*args)
        )

    assert [count("g", "u"), count("g"), count()] == [4, 5, 6]


@pytest.mark.parametrize("specs", [("x", "x", "x"), ("x", "x", None)], ids=["alike", "unlike"])
def test_a_sharding_constraint_holds_across_an_epilogue(rng, specs):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    first, second, third = (
        functools.partial(lax.with_sharding_constraint, shardings=NamedSharding(mesh, P(None, x)))
        for x in specs
    )

    def fn(x, w, bias):
        return third(gelu(second(first(x @ w) + bias)))

    args = draw(rng, [(WIDTH, HIDDEN), (HIDDEN,)])
    (record,) = nv.explain(nv.accelerate(fn))(*args)
    assert ("tanh" in record.epilogue) == (specs[0] == specs[2])
    ours, plain = jax.jit(nv.accelerate(fn))(*args), jax.jit(fn)(*args)
    assert ours.sharding.is_equivalent_to(plain.sharding, 2)
    assert_like_float64(np.asarray(ours), lambda x, w, b: gelu(x @ w + b), *args, roundings=3)


def test_a_gated_layer_is_found_in_training_where_types_name_a_mesh(rng):
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    held = functools.partial(lax.with_sharding_constraint, shardings=NamedSharding(mesh, P("x")))
    step = training(lambda x, g, u: held(silu(held(x @ g)) * held(x @ u)))
    args = jax.device_put(for_training(rng, TWO), NamedSharding(mesh, P()))
    assert {"with its gate", "writes 2 results"} <= {*notes_of(nv.accelerate(step), *args)}
    assert_right(nv.accelerate(step), training(LAYERS["SwiGLU"][0]), *args)


DIRECT = {
    "gated_linear": (nv.gated_linear, *LAYERS["SwiGLU"]),
    "linear": (
        functools.partial(nv.linear, activation=gelu),
        lambda x, w, bias: gelu(x @ w + bias),
        [(WIDTH, HIDDEN), (HIDDEN,)],
    ),
}


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("name", DIRECT)
def test_a_direct_calls_derivative_joins_the_product_before_it(rng, name, is_shared):
    """Unless something else reads that product too, which would then run twice."""
    ours, plain, shapes = DIRECT[name]

    def step(layer, matmul, g, down, skip, *args):
        def block(skip, *args):
            return matmul(layer(*args) + skip if is_shared else layer(*args), down)

        return pull_back(block, g, skip, *args)

    g, down, *args = for_training(rng, shapes)
    args = g, down, normal(rng, (TOKENS, HIDDEN), bf16), *args
    direct = functools.partial(step, ours, nv.matmul)
    backward = [x for x in nv.explain(direct)(*args) if x.phase == "backward"]
    assert len(backward) == 1 + 2 * (1 + (name == "gated_linear"))
    assert bool(backward[0].epilogue) != is_shared
    assert_right(direct, functools.partial(step, plain, jnp.matmul), *args)


def plain_linear(x, w, activation):
    return activation(x @ w)


def after_an_effect(g, _):
    jax.debug.callback(lambda _: None, g.sum(), ordered=True)
    return g


RULES = {
    "a collective": lambda g, _: lax.pmean(g, "batch"),
    "a tracer": lambda g, scale: g * scale,
    "an effect": after_an_effect,
}


@pytest.mark.parametrize("name", RULES)
def test_an_activations_own_rule_may_reach_outside_it(rng, true_f32, name):
    def gradient(linear, x, w, scale):
        activation = jax.custom_vjp(jnp.tanh)
        activation.defvjp(lambda y: (jnp.tanh(y), y), lambda y, g: (RULES[name](g * y, scale),))
        of_rows = jax.grad(lambda x: (linear(x, w, activation=activation) @ w.T).var())
        return jax.vmap(of_rows, axis_name="batch")(x) if name == "a collective" else of_rows(x)

    args = draw(rng, [(WIDTH, HIDDEN), (HIDDEN,)], f32)
    ours, plain = (
        jax.jit(functools.partial(gradient, x))(*args) for x in (nv.linear, plain_linear)
    )
    np.testing.assert_allclose(ours, plain, rtol=1e-3, atol=1e-6)


def test_a_tangent_can_be_transposed_by_the_point_at_which_it_is_taken(rng, true_f32):
    def transposed(linear, x, w):
        layer = functools.partial(linear, w=w, activation=lambda y: y * y)
        return jax.linear_transpose(lambda at: jax.jvp(layer, [at], [x])[1], x)(x @ w)

    ours, plain = (functools.partial(transposed, x) for x in (nv.linear, plain_linear))
    args = draw(rng, [(WIDTH, HIDDEN)], f32)
    assert_like_float64(jax.jit(ours)(*args), plain, *args, terms=WIDTH)


@pytest.mark.usefixtures("emulated")
def test_the_kernels_read_and_write_halves_in_place(rng):
    layer, shapes = LAYERS["split, with a bias"]
    assert_right(nv.accelerate(training(layer)), training(layer), *for_training(rng, shapes))


def test_at_a_models_size_the_planner_takes_both_kernels(allow_fall_back, monkeypatch):
    monkeypatch.undo()
    shapes = (8192, 2048), (8192, 2048), (8192, 2048), (2048, 2 * 8192)
    notes = notes_of(
        nv.accelerate(training(LAYERS["split"][0])), *(like(*x, dtype=bf16) for x in shapes)
    )
    assert {"with its gate", "writes 2 results"} <= set(notes)
