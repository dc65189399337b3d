"""`accelerate` keeps the fewest residuals between a forward and a backward scan or jit."""

import contextlib
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import like
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import check_jaxpr
from meshes import cpu_mesh, place

import jax_nuvec as nv
from jax_nuvec.jaxprs.minimum_cut import minimum_cut
from jax_nuvec.jaxprs.rewriting import Rewriter, jaxprs_in
from jax_nuvec.transforms.accelerate.residuals import with_fewer_residuals
from jax_nuvec.transforms.accelerate.residuals.choice import size_of

LAYERS, ROWS, WIDTH, HIDDEN = 3, 32, 8, 24
bf16, f32 = jnp.bfloat16, jnp.float32


class FewerResiduals(Rewriter):
    def equations(self, jaxpr):
        return ((eqn, self) for eqn in with_fewer_residuals(jaxpr).eqns)


def inputs(dtype=f32):
    rng = np.random.default_rng(0)
    shapes = {
        **dict.fromkeys(("gate", "up"), (WIDTH, HIDDEN)),
        **{"packed": (WIDTH, 2 * HIDDEN), "bias": (HIDDEN,), "down": (HIDDEN, WIDTH)},
    }
    w = {name: (rng.normal(size=(LAYERS, *x)) / 4).astype(dtype) for name, x in shapes.items()}
    return w, rng.normal(size=(ROWS, WIDTH)).astype(dtype)


def gated(activation):
    return lambda x, w: x + (activation(x @ w["gate"]) * (x @ w["up"])) @ w["down"]


def biased(activation):
    return lambda x, w: x + activation(x @ w["up"] + w["bias"]) @ w["down"]


swiglu, gelu = gated(jax.nn.silu), biased(jax.nn.gelu)


def packed(x, w):
    gate, up = jnp.split(x @ w["packed"], 2, -1)
    return x + (jax.nn.silu(gate) * up) @ w["down"]


def sliced(x, w):
    both = x @ w["packed"]
    return x + (jax.nn.silu(both[:, :HIDDEN]) * both[:, HIDDEN:]) @ w["down"]


def scanned(layer, **options):
    def loss(w, x):
        return jnp.square(lax.scan(lambda x, w: (layer(x, w), None), x, w, **options)[0]).mean()

    return loss


def unrolled(layer):
    def loss(w, x):
        for i in range(LAYERS):
            x = layer(x, {name: value[i] for name, value in w.items()})
        return jnp.square(x).mean()

    return loss


def rewritten(fn, *args):
    before = jax.make_jaxpr(fn)(*args)
    after = FewerResiduals().rewrite(before)
    check_jaxpr(after.jaxpr)
    return before, after


def calls(jaxpr, name):
    """Outermost and earliest first."""
    for eqn in jaxpr.eqns:
        if name in (eqn.primitive.name, eqn.params.get("name")) and eqn.invars:
            yield eqn
        for body in jaxprs_in(eqn.params):
            yield from calls(body, name)


def residuals(jaxpr, name="scan"):
    """The forward call's results after its first, each with the primitive that makes it."""
    body = next(x for x in calls(jaxpr, name) if len(x.outvars) > 1).params["jaxpr"].jaxpr
    writers = {x: eqn.primitive.name for eqn in body.eqns for x in eqn.outvars}
    return sorted(
        f"{writers.get(x, 'argument')} {x.aval.str_short(True)}" for x in body.outvars[1:]
    )


def assert_same_results(before, after, *args, tolerance=1e-5):
    leaves = jax.tree.leaves(args)

    @jax.jit
    def both(*leaves):
        return [jax.core.eval_jaxpr(x.jaxpr, x.consts, *leaves) for x in (before, after)]

    for expected, actual in zip(*both(*leaves), strict=True):
        expected, actual = np.asarray(expected, f32), np.asarray(actual, f32)
        np.testing.assert_allclose(actual, expected, atol=tolerance * abs(expected).max())


def checked(fn, *args, **options):
    before, after = rewritten(fn, *args)
    assert_same_results(before, after, *args, **options)
    return after


CARRY, PRODUCT = "argument f32[32,8]", "dot_general f32[32,24]"


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (swiglu, [PRODUCT] * 2),
        (gated(jax.nn.gelu), [PRODUCT] * 2),
        (gelu, [PRODUCT]),
        (biased(functools.partial(jax.nn.gelu, approximate=False)), [PRODUCT]),
        (biased(jax.nn.relu), [PRODUCT]),
        (biased(jnp.tanh), [PRODUCT]),
        (packed, ["split f32[32,24]"] * 2),
        (sliced, ["slice f32[32,24]"] * 2),
    ],
)
def test_a_scan_stacks_the_pre_activations(layer, expected):
    assert residuals(rewritten(jax.grad(scanned(layer)), *inputs())[1]) == [CARRY, *expected]


def test_norms_keep_their_narrow_inputs_and_row_statistics():
    def norm(x):
        return (x * lax.rsqrt(jnp.square(x.astype(f32)).mean(-1, keepdims=True) + 1)).astype(bf16)

    def layer(x, w):
        for _ in range(2):
            x += jax.nn.gelu(norm(x) @ w["up"]) @ w["down"]
        return x

    after = checked(jax.grad(scanned(layer)), *inputs(bf16), tolerance=0.03)
    assert residuals(after) == [
        *("add bf16[32,8]", "add f32[32,1]", "add f32[32,1]", "argument bf16[32,8]"),
        *["dot_general bf16[32,24]"] * 2,
    ]


def test_a_weight_is_cast_again_only_if_it_stays_in_memory():
    def layer(x, w):
        return gelu(x, jax.tree.map(lambda w: w.astype(bf16), w))

    def temporary(w, x):
        return scanned(layer)(jax.tree.map(lambda w: w + 1, w), x)

    w, x = inputs()[0], inputs(bf16)[1]
    kept = ["argument bf16[32,8]", "dot_general bf16[32,24]"]
    assert residuals(checked(jax.grad(scanned(layer)), w, x, tolerance=0.03)) == kept
    casts = {"convert_element_type bf16[8,24]", "convert_element_type bf16[24,8]"}
    assert {*residuals(rewritten(jax.grad(temporary), w, x)[1])} == {*kept, *casts}


def test_constants_are_passed_on_and_other_outputs_are_reused():
    def loss(w, x, bias):
        def layer(x, w):
            h = x @ w["up"]
            return jax.nn.gelu(h + bias) @ w["down"], h

        x, hs = lax.scan(layer, x, w)
        return x.sum() + hs.sum()

    w, x = inputs()
    assert residuals(checked(jax.grad(loss, (0, 2)), w, x, w["bias"][0])) == [CARRY, PRODUCT]


def test_an_unrolled_and_reversed_scan():
    after = checked(jax.grad(scanned(packed, unroll=2, reverse=True)), *inputs())
    assert len(residuals(after)) == 3


@pytest.mark.parametrize("reverse", [False, True])
def test_any_two_scans(reverse):
    def fn(xs):
        def first(c, x):
            return c + x, (jnp.sin(c), c * x, 2.0, jnp.cos(c), x)

        _, (*ys, shared, _) = lax.scan(first, xs[0], xs)
        second = lax.scan(lambda c, y: (c / 2 + sum(y), y[0]), xs[1], [*ys, ys[0]], reverse=reverse)
        return second, shared

    assert len(residuals(checked(fn, inputs()[1]))) == 3


@pytest.mark.parametrize(
    "loss",
    [
        jax.jit(scanned(jax.jit(swiglu))),
        scanned(lambda x, w: lax.scan(lambda x, _: (swiglu(x, w), None), x, length=2)[0]),
    ],
)
def test_nested_calls(loss):
    stacked = residuals(checked(jax.grad(loss), *inputs()))
    assert [x.endswith("32,24]") for x in stacked].count(True) == 2
    assert len(stacked) == 3


def test_a_jit_returns_the_pre_activations_and_layers_still_share_it():
    @jax.jit
    def block(x, w):
        return swiglu(x, w) * np.arange(WIDTH, dtype=f32) / WIDTH

    after = checked(jax.grad(unrolled(block), (0, 1)), *inputs())
    assert [x for x in residuals(after, "block") if "24" in x] == [PRODUCT] * 2
    bodies = [eqn.params["jaxpr"] for eqn in calls(after, "block")]
    assert (len(bodies), len(set(bodies))) == (2 * LAYERS, 2)
    assert "logistic" in [eqn.primitive.name for eqn in bodies[-1].eqns]


def test_the_result_can_be_differentiated_and_mapped():
    w, x = inputs()
    gradient = jax.grad(scanned(gelu), 1)

    def transformed(fn):
        outer = jax.grad(lambda x: jnp.square(fn(w, x)).sum())
        return jax.jit(jax.vmap(outer))(np.stack([x, -x]))

    actual = transformed(lambda *args: FewerResiduals().call(lambda a: gradient(*a), args))
    np.testing.assert_allclose(actual, transformed(gradient), rtol=1e-3, atol=1e-7)


def test_a_second_derivative_inside():
    gradient = jax.grad(scanned(biased(jnp.tanh)), 1)
    checked(jax.grad(lambda w, x: jnp.square(gradient(w, x)).sum()), *inputs())


def test_inside_a_checkpoint():
    assert residuals(rewritten(jax.grad(jax.checkpoint(scanned(gelu))), *inputs())[1]) == [
        CARRY,
        PRODUCT,
    ]


@pytest.mark.parametrize(
    "policy",
    [
        None,
        jax.checkpoint_policies.dots_saveable,
        jax.checkpoint_policies.everything_saveable,
        jax.checkpoint_policies.save_only_these_names("hidden", "mask"),
        jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host"),
    ],
)
def test_what_a_policy_saves_stays(policy):
    def activation(h):
        hidden = checkpoint_name(jax.nn.gelu(h), "hidden")
        return jnp.where(checkpoint_name(hidden > 0, "mask"), hidden, 0)

    layer = jax.checkpoint(biased(activation), policy=policy)
    before, after = rewritten(jax.grad(scanned(layer)), *inputs())
    assert after is before


def test_a_name_is_not_repeated():
    layer = biased(lambda h: jax.nn.gelu(checkpoint_name(h, "h")))
    _, after = rewritten(jax.grad(scanned(layer)), *inputs())
    assert (residuals(after), len(list(calls(after, "name")))) == ([CARRY, PRODUCT], 1)


def test_random_bits_and_rounding_are_not_recomputed():
    def layer(x, w):
        h = jax.nn.gelu(x @ w["up"])
        return (jax.random.bernoulli(w["key"], 0.5, h.shape) * h * jnp.round(h)) @ w["down"]

    w, x = inputs()
    w["key"] = jax.random.split(jax.random.key(0), LAYERS)
    _, after = rewritten(jax.grad(scanned(layer), allow_int=True), w, x)
    assert residuals(after) == [CARRY, PRODUCT, "lt bool[32,24]", "round f32[32,24]"]


def test_keys_and_float0_stay_stacked():
    def fn(key, xs):
        def first(key, x):
            nothing = jnp.broadcast_to(np.zeros((), jax.dtypes.float0), (2,))
            return jax.random.fold_in(key, 1), (key.reshape(1), nothing, jnp.sin(x))

        def second(total, y):
            return total + jax.random.uniform(y[0][0]) * y[2], y[1]

        return lax.scan(second, xs[0], lax.scan(first, key, xs)[1])

    _, after = rewritten(fn, jax.random.key(0), inputs()[1])
    assert "reshape key<fry>[1]" in residuals(after)
    assert not any(x.startswith("sin") for x in residuals(after))


def test_what_is_compared_with_its_maximum_is_not_recomputed():
    @jax.custom_vjp
    def largest(h):
        return h.max(-1, keepdims=True)

    largest.defvjp(lambda h: (largest(h), (h, largest(h))), lambda hs, g: (g * (hs[0] == hs[1]),))

    def stacked(maximum):
        layer = biased(lambda h: jax.nn.gelu(h) * maximum(jnp.sin(h)))
        return residuals(rewritten(jax.grad(scanned(layer)), *inputs())[1])

    assert "sin f32[32,24]" in stacked(largest)
    assert "eq bool[32,24]" in stacked(lambda h: h.max(-1, keepdims=True))


def test_effects_happen_once():
    seen = []

    def layer(x, w):
        jax.debug.callback(seen.append, x)
        return gelu(x, w)

    _, after = rewritten(jax.grad(scanned(layer)), *inputs())
    assert residuals(after) == [CARRY, PRODUCT]
    jax.block_until_ready(
        jax.core.eval_jaxpr(after.jaxpr, after.consts, *jax.tree.leaves(inputs()))
    )
    jax.effects_barrier()
    assert len(seen) == LAYERS


def test_a_scan_over_a_ref_is_left():
    def fn(xs):
        total = jax.new_ref(xs[0])

        def first(_, x):
            total[...] += x
            return None, (jnp.sin(total[...]), jnp.sin(x))

        return lax.scan(lambda c, y: (c + sum(y), None), xs[0], lax.scan(first, None, xs)[1])

    before, after = rewritten(fn, inputs()[1])
    assert after is before


def test_a_layer_may_make_a_ref_of_its_own():
    def layer(x, w):
        ref = jax.new_ref(x)
        ref[...] = gelu(x, w)
        return ref[...]

    assert residuals(checked(jax.grad(scanned(layer)), *inputs())) == [CARRY, PRODUCT]


def test_symbolic_shapes_are_left():
    rows, layers = jax.export.symbolic_shape("rows, layers")
    w, x = inputs()
    before, after = rewritten(jax.grad(scanned(gelu)), w, like(rows, WIDTH))
    assert after is before
    w = jax.tree.map(lambda w: like(layers, *w.shape[1:]), w)
    assert residuals(rewritten(jax.grad(scanned(gelu)), w, x)[1]) == [CARRY, PRODUCT]


@pytest.mark.parametrize("is_manual", [False, True])
def test_on_a_mesh(is_manual):
    mesh, (w, x) = cpu_mesh(jax.sharding.AxisType.Explicit), inputs()

    def layer(x, w):
        return lax.pmean(x, "x") + gelu(x, w) if is_manual else gelu(x, w)

    step = jax.grad(scanned(layer), 1)
    if is_manual:
        step = jax.shard_map(step, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P("x"))
    with jax.set_mesh(mesh):
        after = checked(step, w, place(mesh, x, "x"))
    assert [x.split()[0] for x in residuals(after)] == ["dot_general"]


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_custom_jvp3", "jax_use_direct_linearize"])
def test_under_other_modes(flag):
    if not hasattr(jax.config, flag):
        pytest.skip(f"this JAX has no {flag}")
    with contextlib.ExitStack() as stack:
        stack.callback(jax.config.update, flag, getattr(jax.config, flag))
        jax.config.update(flag, not getattr(jax.config, flag))
        _, after = rewritten(jax.grad(scanned(gated(jax.nn.relu))), *inputs())
        layer = jax.checkpoint(gelu, policy=jax.checkpoint_policies.dots_saveable)
        saved, still_saved = map(residuals, rewritten(jax.grad(scanned(layer)), *inputs()))
    assert residuals(after) == [CARRY, PRODUCT, PRODUCT]
    assert still_saved == saved


def test_nothing_changes_without_a_saving():
    for fn in scanned(gelu), jax.grad(scanned(biased(lambda h: h))), jax.grad(unrolled(gelu)):
        jaxpr = jax.make_jaxpr(fn)(*inputs()).jaxpr
        assert with_fewer_residuals(jaxpr) is jaxpr


STEPS = [
    *(lambda a, b, f=f: f(a) for f in (jnp.tanh, jnp.sin, jax.nn.silu, jax.nn.relu, jnp.abs)),
    *(jnp.add, jnp.multiply, jnp.maximum),
    lambda a, b: a / (1 + b * b),
    lambda a, b: jnp.where(a > 0.1, a, b),
    lambda a, b: a - b.mean(-1, keepdims=True),
    lambda a, b: jnp.cos(a.reshape(-1)).reshape(a.shape) * lax.stop_gradient(b),
]


@pytest.mark.parametrize("seed", range(4))
def test_random_layers(seed):
    def layer(x, w):
        draw = random.Random(seed)
        values = [x @ w["gate"], x @ w["up"], jnp.broadcast_to(w["bias"], (ROWS, HIDDEN))]
        for _ in range(8):
            values.append(draw.choice(STEPS)(draw.choice(values[-3:]), draw.choice(values)))
        return x + jnp.tanh(sum(values[-3:])) @ w["down"]

    loss = scanned(jax.jit(layer) if seed % 2 else layer)
    before, after = rewritten(jax.value_and_grad(loss, (0, 1)), *inputs())
    assert_same_results(before, after, *inputs(), tolerance=1e-4)
    sizes = [sum(map(size_of, next(calls(x, "scan")).outvars)) for x in (before, after)]
    assert sizes[1] < sizes[0]


def test_a_cut_beyond_int32_and_its_ties():
    costs, operands = {"a": 2**40, "b": 2**40, "c": 2**40, "d": 3}, {"b": "a", "c": "b", "d": "b"}
    assert minimum_cut(costs, operands, "cd", preferred="") == {"c", "d"}
    assert minimum_cut(costs, operands, "cd", preferred="a") == {"b", "c", "d"}


@pytest.mark.usefixtures("true_f32")
def test_through_accelerate():
    step = jax.grad(scanned(jax.named_scope("mlp")(swiglu)))
    w, x = jax.tree.map(jnp.asarray, inputs())
    fast = nv.accelerate(step)
    assert len(residuals(jax.make_jaxpr(fast)(w, x))) == 3
    for actual, expected in zip(*(jax.jit(f)(w, x).values() for f in (fast, step)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    records = list(nv.explain(fast)(w, x))
    assert [x.phase for x in records] == ["forward"] * 3 + ["backward"] * 6
    assert all("mlp" in x.scope and x.repeats == LAYERS for x in records)
