"""`accelerate(fn, fp8=...)` quantises an array once, and saves the copy for the backward pass."""

import collections
import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import bf16, f32, like
from fp8_checks import (
    assert_same_bits,
    e4m3,
    e5m2,
    fp8_hardware,  # noqa: F401
    uneven,
)
from jax import lax
from jax.experimental import checkify
from jax.extend.core import Literal, check_jaxpr
from meshes import cpu_mesh, place

import jax_nuvec as nv
from jax_nuvec.jaxprs.calls import Call
from jax_nuvec.jaxprs.rewriting import as_call, jaxprs_in
from jax_nuvec.ops.fp8.scales import fitted_scale
from jax_nuvec.transforms.accelerate.flat import flattened, without_marks
from jax_nuvec.transforms.accelerate.flat.saving import largest_bits_for

pytestmark = pytest.mark.usefixtures("fp8_hardware")

LAYERS, ROWS, WIDTH = 2, 64, 16
LIKES = like(LAYERS, WIDTH, WIDTH), like(ROWS, WIDTH)


def operands(rng, rows=ROWS, width=WIDTH):
    return uneven(rng, (LAYERS, width, width)) / width, uneven(rng, (rows, width)) / 8


def in_fp8(fn, recipe="tensor"):
    return nv.accelerate(fn, fp8=lambda _: recipe)


def layer(x, w, matmul=jnp.matmul):
    return matmul(jnp.square(x), w)


def unfused(x, w, matmul=jnp.matmul):
    """No epilogue takes its derivative, so it rounds as a direct call does."""
    return matmul(jnp.square(x)[::-1], w)


def scanned(layer):
    return lambda w, x: lax.scan(lambda x, w: (layer(x, w), None), x, w)[0]


def unrolled(layer):
    return lambda w, x: functools.reduce(layer, w, x)


def tied(layer):
    return lambda w, x: lax.scan(lambda x, _, w=w[0]: (layer(x, w), None), x, length=LAYERS)[0]


def step_of(model):
    def step(w, x):
        y, pull_back = jax.vjp(model, w, x)
        return y, *pull_back(y)

    return step


def direct(recipe):
    return functools.partial(unfused, matmul=functools.partial(nv.fp8.matmul, recipe=recipe))


def passes(fn, *args):
    """How many run in each phase."""
    found = collections.Counter()
    for record in nv.explain(fn)(*args):
        if record.kernel == "quantize":
            found[record.phase] += record.repeats
    return dict(found)


def flat(fn, *args):
    return flat_body(*jax.make_jaxpr(fn)(*args).eqns)


def flat_body(call):
    jaxpr = without_marks(flattened(call.params["jaxpr"], passes_maxima=True))
    check_jaxpr(jaxpr)
    return jaxpr


def equations(jaxpr, name):
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == name:
            yield eqn
        for body in jaxprs_in(eqn.params):
            yield from equations(body, name)


def stacked(jaxpr):
    """The forward scan's matrices."""
    avals = (x.aval for x in next(equations(jaxpr, "scan")).outvars[1:])
    return sorted(x.str_short(True) for x in avals if min(x.shape[1:], default=0) > 1)


@contextlib.contextmanager
def unflattened():
    with (
        mock.patch("jax_nuvec.transforms.accelerate.may_flatten", return_value=False),
        mock.patch("jax_nuvec.transforms.accelerate.flat.call.may_flatten", return_value=False),
    ):
        yield


def stepwise(jaxpr, *args):
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], args, strict=True))

    def read(atoms):
        return [x.val if isinstance(x, Literal) else values[x] for x in atoms]

    for eqn in jaxpr.eqns:
        given, call = read(eqn.invars), Call.of(eqn)
        if call and call.is_scan:
            consts, (carry, xs) = given[: call.consts], split(given[call.consts :], call.carries)
            trips, order = [], slice(None, None, -1 if eqn.params["reverse"] else 1)
            for i in range(eqn.params["length"])[order]:
                results = stepwise(call.body, *consts, *carry, *(x[i] for x in xs))
                carry, ys = split(results, call.carries)
                trips.append(ys)
            results = [*carry, *map(np.stack, zip(*trips[order], strict=True))]
        elif body := as_call(eqn)[1]:
            results = stepwise(getattr(body, "jaxpr", body), *given)
        elif eqn.primitive.name == "nuvec_flat":
            results = stepwise(flat_body(eqn), *given)
        else:
            results = eqn.primitive.bind(*given, **eqn.params)
            results = results if eqn.primitive.multiple_results else [results]
        values.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def split(items, count):
    return items[:count], items[count:]


def run(fn, *args):
    """One equation at a time: XLA would round a simulated kernel by what it can fuse with it."""
    closed = jax.make_jaxpr(fn)(*args)
    return stepwise(closed.jaxpr, *closed.consts, *args)


def compiled(fn, *args):
    return jax.jit(fn)(*args)


def assert_as_unflattened(make, *args, run=run):
    """`make` gives the function, which JAX must trace anew."""
    with unflattened():
        expected = run(make(), *args)
    assert_same_bits(run(make(), *args), expected)


MODELS = {
    "scan": scanned,
    "jit": lambda layer: unrolled(jax.jit(layer)),
    "jit in scan": lambda layer: scanned(jax.jit(layer)),
    "scan in jit": lambda layer: jax.jit(scanned(layer)),
    "scan in scan": lambda layer: (
        lambda w, x: scanned(lambda x, w: scanned(layer)(w, x))(w[None], x)
    ),
}


@pytest.mark.parametrize("recipe", ["tensor", "row", "block"])
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_the_backward_pass_quantises_only_cotangents(model, recipe):
    step = in_fp8(step_of(model(layer)), recipe)
    assert passes(step, *LIKES) == {"forward": 2 * LAYERS, "backward": LAYERS}


@pytest.mark.parametrize(
    ("model", "recipe"), [("scan", "block"), ("scan in scan", "row"), ("jit in scan", "tensor")]
)
def test_the_step_is_that_of_the_direct_call(rng, model, recipe):
    args = operands(rng)
    ours = in_fp8(step_of(MODELS[model](unfused)), recipe)
    assert_same_bits(run(ours, *args), run(step_of(scanned(direct(recipe))), *args))


@pytest.mark.parametrize("recipe", ["tensor", "block"])
def test_a_jit_without_residuals(recipe):
    step = in_fp8(step_of(jax.jit(lambda w, x: x @ w)), recipe)
    assert passes(step, like(WIDTH, WIDTH), LIKES[1]) == {"forward": 2, "backward": 1}


def test_a_copy_replaces_the_residual():
    def mlp(x, w):
        return (jax.nn.silu(x @ w[0]) * (x @ w[1])) @ w[2].T

    step = in_fp8(step_of(scanned(mlp)))
    jaxpr = flat(step, like(LAYERS, 3, 16, 32, dtype=bf16), like(ROWS, 16, dtype=bf16))
    weights = ["f8_e4m3fn[2,16,32]"] * 2 + ["f8_e4m3fn[2,32,16]"]
    activations = ["f8_e4m3fn[2,16,64]", "f8_e4m3fn[2,32,64]", *["bf16[2,64,32]"] * 2]
    assert stacked(jaxpr) == sorted(weights + activations)


@pytest.mark.parametrize("of_layer", [layer, direct("tensor")], ids=["lax", "direct"])
def test_the_layers_equations_stand_in_the_jaxpr(of_layer):
    jaxpr = flat(in_fp8(unrolled(lambda x, w: of_layer(x, w) @ w)), *LIKES)
    made = [x.params["how"].copies for x in jaxpr.eqns if x.primitive.name == "nuvec_quantize"]
    assert sorted(made) == [(False,)] * 2 * LAYERS + [(True,)] * LAYERS
    writers = {x: eqn for eqn in jaxpr.eqns for x in eqn.outvars}
    last = [x for x in jaxpr.eqns if x.primitive.name == "nuvec_quantize"][-1]
    while (last := writers[last.invars[0]]).primitive is lax.reshape_p:
        pass
    assert last.primitive.name == "nuvec_scaled_product"


def test_an_unread_copy_is_not_made():
    step = step_of(lambda w, x: x @ w)
    jaxpr = flat(in_fp8(lambda w, x: step(w, x)[1]), like(WIDTH, WIDTH), LIKES[1])
    made = [x.params["how"].copies for x in equations(jaxpr, "nuvec_quantize")]
    assert made == [(False, True), (True,), (True,)]


@pytest.mark.parametrize("recipe", ["tensor", "block"])
def test_a_constant_is_quantised_before_the_loop(recipe):
    step = in_fp8(step_of(tied(layer)), recipe)
    assert passes(step, *LIKES) == {"forward": LAYERS + 1, "backward": LAYERS}
    assert passes(in_fp8(tied(layer), recipe), *LIKES) == {None: LAYERS + 1}


def test_a_constant_keeps_its_values(rng):
    assert_as_unflattened(lambda: in_fp8(step_of(tied(layer))), *operands(rng))


def test_a_copy_that_would_pass_the_bound_is_made_again_but_not_measured(rng):
    args, step = operands(rng, rows=4, width=48), in_fp8(step_of(scanned(layer)))
    jaxpr = flat(step, *args)
    assert not any("48,48" in x for x in stacked(jaxpr))
    backward = list(equations(jaxpr, "scan"))[1].params["jaxpr"]
    given = [x.invars[0].aval.shape for x in equations(backward, "nuvec_quantize") if x.invars[1:]]
    assert given == [(48, 48)]
    assert_as_unflattened(lambda: in_fp8(step_of(scanned(layer))), *args)


@pytest.mark.parametrize("dtype", [e4m3, e5m2])
def test_a_scale_leads_back_to_a_maximum(rng, dtype):
    edges = np.float32([0, 1e-45, 1e-36, np.finfo(f32).max, np.inf, np.nan]).view(np.uint32)
    bits = np.concatenate([edges, rng.integers(0, 0x7F800000, 100_000, np.uint32)])
    scale = fitted_scale(bits, dtype)
    found = jax.jit(largest_bits_for, static_argnums=1)(scale, dtype)
    assert_same_bits(fitted_scale(found, dtype), scale)


@pytest.mark.parametrize("prevent_cse", [True, False])
def test_a_checkpoint_saves_no_copy(prevent_cse):
    def sines(x, w):
        return jnp.sin(layer(x, w))

    step = in_fp8(step_of(scanned(jax.checkpoint(sines, prevent_cse=prevent_cse))))
    assert stacked(flat(step, *LIKES)) == ["f32[2,64,16]"]
    assert passes(step, *LIKES) == {"forward": 4 * LAYERS, "backward": LAYERS}


def test_a_converted_weight_is_read_as_it_is_across_a_jit():
    model = jax.jit(lambda w, x: jnp.sin(x @ w.astype(bf16)))
    records = nv.explain(in_fp8(step_of(model)))(like(16, 32), like(ROWS, 16, dtype=bf16))
    assert [x.dtype for x in records if (x.m, x.n, x.k) == (16, 32, None)] == ["float32"]


def test_a_ragged_weight_and_its_rows_are_quantised_in_the_forward_pass(rng):
    sizes = np.int32([40, 20])

    def make():
        model = scanned(functools.partial(layer, matmul=lambda x, w: lax.ragged_dot(x, w, sizes)))
        return in_fp8(step_of(model))

    args = uneven(rng, (LAYERS, 2, WIDTH, WIDTH)), uneven(rng, (ROWS, WIDTH))
    # The transposed rows are padded, and so have a pass of their own.
    assert passes(make(), *args) == {"forward": 3 * LAYERS, "backward": 2 * LAYERS}
    assert_as_unflattened(make, *args)


def squared(step):
    return lambda w, x: sum(jnp.square(y).sum() for y in step(w, x))


def with_ref(step):
    def counted(w, x):
        ref = jax.new_ref(x)
        ref[...] *= 2
        return step(w, ref[...])

    return counted


STEP = step_of(scanned(layer))
AROUND = {
    "grad of grad": lambda: jax.grad(squared(in_fp8(step_of(scanned(unfused)))), (0, 1)),
    "grad of checkpoint of jit": lambda: jax.grad(
        squared(jax.checkpoint(jax.jit(in_fp8(lambda w, x: [scanned(layer)(w, x)])))), (0, 1)
    ),
    "vmap": lambda: (
        lambda w, x: jax.vmap(in_fp8(lambda w, x: (STEP(w, x), -w)), (None, 0), (0, None))(
            w, jnp.stack([x, 3 * x[::-1]])
        )
    ),
    "accelerate": lambda: in_fp8(lambda w, x: in_fp8(STEP)(w, x)[2] @ w[0]),
    "linear_transpose": lambda: (
        lambda w, x: jax.linear_transpose(
            lambda t: in_fp8(lambda t, w, x: t * (x @ w[0]).sum())(t, w, x), x
        )(x)
    ),
}


@pytest.mark.parametrize("make", AROUND.values(), ids=AROUND)
def test_transformations_give_what_they_would_without_flattening(rng, make):
    assert_as_unflattened(make, *operands(rng))


def test_a_function_with_a_ref_is_not_flattened(rng):
    w, x = operands(rng)
    assert passes(in_fp8(with_ref(STEP)), w, x) == {"forward": 2 * LAYERS, "backward": 4 * LAYERS}
    assert_same_bits(compiled(in_fp8(with_ref(STEP)), w, x), compiled(in_fp8(STEP), w, 2 * x))


def test_a_mapped_step_is_flat_too():
    step = jax.vmap(in_fp8(STEP), (None, 0))
    assert passes(step, LIKES[0], like(3, ROWS, WIDTH)) == passes(in_fp8(STEP), *LIKES)


def test_effects_stay_in_order(rng, real_cpu):
    seen = []

    @jax.jit
    def noisy(x, w):
        jax.debug.callback(lambda w: seen.append(float(w)), w[0, 0], ordered=True)
        return layer(x, w)

    w, x = operands(rng)
    step = in_fp8(step_of(scanned(noisy)))
    assert len(list(equations(flat(step, w, x), "nuvec_quantize"))) == 3
    jax.jit(lambda w, x: step(w, x)[1].shape)(w, x)
    jax.effects_barrier()
    assert seen == list(w[:, 0, 0])


def test_checkify_looks_inside(rng):
    w, x = operands(rng)
    checked = checkify.checkify(in_fp8(lambda i: x @ jnp.asarray(w)[i]), checkify.index_checks)
    assert "out-of-bounds" in jax.jit(checked)(LAYERS)[0].get()


def test_checkify_warns_where_it_cannot_look_inside():
    traced = jax.jit(in_fp8(STEP))
    traced.trace(*LIKES)
    with pytest.warns(UserWarning, match="checkify cannot look into accelerate"):
        jax.eval_shape(checkify.checkify(traced, checkify.index_checks), *LIKES)


def test_outside_jit(rng):
    args = operands(rng)
    assert_same_bits(in_fp8(STEP)(*args), jax.jit(in_fp8(STEP))(*args))


def test_on_a_mesh(rng, mesh):
    """There is room for the copy of x, and the weight is measured again."""
    w, x = operands(rng, rows=4)
    with jax.set_mesh(mesh):
        assert_as_unflattened(
            lambda: in_fp8(STEP), place(mesh, w), place(mesh, x, "x"), run=compiled
        )


@pytest.mark.parametrize("is_inside", [True, False])
def test_with_shard_map(rng, is_inside):
    mesh, specs = cpu_mesh(jax.sharding.AxisType.Auto), (jax.P(), jax.P("x"))
    sharded = functools.partial(
        jax.shard_map, mesh=mesh, in_specs=specs, out_specs=(specs[1], *specs)
    )

    def make():
        return sharded(in_fp8(STEP)) if is_inside else in_fp8(sharded(STEP))

    assert passes(make(), *LIKES) == {"forward": 2 * LAYERS, "backward": LAYERS}
    assert_as_unflattened(make, *operands(rng), run=compiled)
