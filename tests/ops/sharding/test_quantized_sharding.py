"""Quantised weights on several devices: each decodes its own shard of the codes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import simulation
from checks import assert_close, bf16, f32, normal, widened
from jax.sharding import AxisType
from meshes import compile_and_watch, cpu_mesh, place
from packings import draw_weight

import jax_nuvec as nv
from jax_nuvec.api.quantized.weight import Format, QuantizedWeight
from jax_nuvec.gemm.packing import Packing
from jax_nuvec.ops.dot import decoding

pytestmark = pytest.mark.usefixtures("hopper")

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
INT4, INT8 = Packing("int4", 32, "bf16", True), Packing("int8", 128, "f32", False)
BOTH = "x", "y"
# The weight and the partial sums are each rounded to bf16.
ROUNDINGS = 2.0**-7
GATHERED = re.compile(r"= \(?(\w+)\[([\d,]*)\]\S* (?:all-gather|all-to-all|collective-permute)")


@pytest.fixture(autouse=True)
def _decoding_wins(monkeypatch):
    """As it does for a model's weights, and not for ones as small as these."""
    estimate = decoding.estimate

    def biased(plan, device):
        return estimate(plan, device) + 100 * (not (plan.problem.a.packed or plan.problem.b.packed))

    monkeypatch.setattr(decoding, "estimate", biased)


@pytest.fixture(autouse=True)
def _dequantizing_shows(monkeypatch):
    """By an instruction that nothing else has."""
    dequantized = simulation.run_dequantize

    def run(how, device, stored, like):
        def showing(*stored):
            values = dequantized(how, device, stored, like)
            return values + 0 * jax.lax.population_count(stored[0]).max().astype(values.dtype)

        return jax.jit(showing)(*stored)

    monkeypatch.setattr(simulation, "run_dequantize", run)


def weight(rng, mesh, shape, spec, packing=INT4):
    """Placed by one spec, and its values in float64."""
    stored, values = draw_weight(rng, packing, shape)
    padding = -shape[-2] % 128, -shape[-1] % 16
    w = QuantizedWeight(Format(packing, padding, bf16), tuple(stored))
    return place(mesh, w, *spec), values


def run(mesh, function, *operands):
    """The result, and the partitioned HLO."""
    with jax.set_mesh(mesh):
        compiled, hlo = compile_and_watch(jax.jit(function).lower(*operands))
        return compiled(*operands), hlo, compiled.as_text()


def moves_codes(hlo):
    return any(dtype == "u8" for dtype, _ in GATHERED.findall(hlo))


def largest_move(hlo):
    """In elements."""
    return max((np.prod(eval(f"[{x}]")) for _, x in GATHERED.findall(hlo)), default=0)


def writes_weight_out(optimised):
    return "popcnt" in optimised


def decoded(kernel_calls):
    """N and K of each product's weight. All must be packed."""
    weights = [problem.b for problem in kernel_calls]
    assert all(x.packed for x in weights)
    return {(x.rows, x.columns) for x in weights}


def assert_near(actual, x, w):
    x = widened(x)
    assert_close(actual, x @ w, abs(x) @ abs(w), ROUNDINGS)


def wanted(mesh, *spec):
    return {"out_sharding": jax.P(*spec)} if mesh.explicit_axes else {}


# The specs of x, w and the result, and a device's N and K of a weight that has 64 and 512.
LAYOUTS = {
    "columns": ((), (None, BOTH), (None, BOTH), (16, 512)),
    "rows": ((None, BOTH), (BOTH,), (), (64, 128)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_device_decodes_its_shard(rng, mesh, kernel_calls, layout):
    of_x, of_w, of_result, shard = LAYOUTS[layout]
    x, (w, values) = normal(rng, (4, 512), bf16), weight(rng, mesh, (512, 64), of_w)
    product = functools.partial(nv.matmul, **wanted(mesh, *of_result))
    y, hlo, optimised = run(mesh, product, place(mesh, x, *of_x), w)
    assert_near(y, x, values)
    assert decoded(kernel_calls) - {(64, 512)} == {shard}
    assert not largest_move(hlo)
    assert not writes_weight_out(optimised)


def test_a_tensor_parallel_mlp_under_scan(rng, mesh, kernel_calls):
    x = normal(rng, (4, 128), bf16) / 8
    (gate, g), (up, u) = (weight(rng, mesh, (2, 128, 256), (None, None, "y"), INT8) for _ in "gu")
    down, d = weight(rng, mesh, (2, 256, 128), (None, "y"), INT8)
    bias = normal(rng, (128,), bf16)

    def layer(_, w):
        hidden = nv.gated_linear(x, w[0], w[1], activation=jnp.tanh)
        return None, (hidden, nv.linear(hidden, w[2], bias, **wanted(mesh)))

    (hidden, y), hlo, optimised = run(
        mesh, lambda *w: jax.lax.scan(layer, None, w)[1], gate, up, down
    )
    wide = widened(x)
    assert_close(hidden, np.tanh(wide @ g) * (wide @ u), abs(wide) @ abs(u), 2 * ROUNDINGS)
    hidden = widened(hidden)
    assert_close(y, hidden @ d + widened(bias), abs(hidden) @ abs(d), ROUNDINGS)
    assert (128, 128) in decoded(kernel_calls)
    assert not moves_codes(hlo)
    assert not writes_weight_out(optimised)


def test_the_gradient_of_x_moves_no_weight(rng, mesh):
    x, cotangent = normal(rng, (4, 256), bf16), normal(rng, (4, 64), bf16)
    w, values = weight(rng, mesh, (256, 64), BOTH)

    def gradient(x, w, cotangent):
        return jax.vjp(lambda x: nv.matmul(x, w, **wanted(mesh, None, "y")), x)[1](cotangent)[0]

    operands = place(mesh, x, None, "x"), w, place(mesh, cotangent, None, "y")
    dx, hlo, optimised = run(mesh, gradient, *operands)
    assert_near(dx, cotangent, values.T)
    assert not largest_move(hlo)
    assert writes_weight_out(optimised)


def test_fsdp_gathers_codes_and_not_floats(rng, mesh):
    x, (w, values) = normal(rng, (8, 256), bf16), weight(rng, mesh, (256, 64), ("x",))
    product = functools.partial(nv.matmul, **wanted(mesh, "x"))

    def rows_stay(x, w):
        return jax.lax.with_sharding_constraint(product(x, w), jax.P("x"))

    y, hlo, optimised = run(mesh, rows_stay, place(mesh, x, "x"), w)
    assert_near(y, x, values)
    assert {dtype for dtype, _ in GATHERED.findall(hlo)} == {"u8", "u16"}
    assert not writes_weight_out(optimised)


# The weight's shape, the specs of x and w, whether codes move, and what explain says.
AWKWARD = {
    "cut columns": ((128, 32), (), (None, BOTH), False, "pads the shard's codes"),
    "cut block": ((256, 32), (None, BOTH), ("x",), False, "only into whole blocks"),
    "padded K": ((200, 32), (None, "x"), BOTH, True, "K is padded"),
    "padded N": ((256, 23), (None, "x"), BOTH, True, "N is padded"),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_shards_that_do_not_fit_the_layout(rng, mesh, case):
    shape, of_x, of_w, moves, note = AWKWARD[case]
    x, (w, values) = normal(rng, (4, shape[0]), bf16), weight(rng, mesh, shape, of_w)
    product, operands = functools.partial(nv.matmul, **wanted(mesh)), (place(mesh, x, *of_x), w)
    if case == "cut block" and mesh.explicit_axes:
        operands = operands[0], place(mesh, w)  # JAX refuses a K that is sharded in two ways.
    y, hlo, optimised = run(mesh, product, *operands)
    assert_near(y, x, values)
    assert moves_codes(hlo) == moves
    assert not writes_weight_out(optimised)
    with jax.set_mesh(mesh):
        (record,) = nv.explain(product)(*operands)
    assert "int4" in record.method
    assert note in " ".join(record.notes) or (case == "cut columns" and mesh.auto_axes)


def test_explain_gives_a_devices_decoding_product(rng, explicit_mesh):
    x, (w, _) = normal(rng, (4, 256), bf16), weight(rng, explicit_mesh, (256, 64), BOTH)
    product = functools.partial(nv.matmul, out_sharding=jax.P(None, "y"))
    (record,) = nv.explain(product)(place(explicit_mesh, x, None, "x"), w)
    assert (record.m, record.n, record.k, record._shards) == (4, 32, 128, 4)
    assert record.notes[-2:] == ("one device's shard", "XLA sums over x")


@pytest.mark.parametrize("shape", [(2, 256, 32), (2, 200, 23)])
def test_dequantize_keeps_the_sharding(rng, mesh, shape):
    w, values = weight(rng, mesh, shape, ("x", "y"))
    actual, hlo, _ = run(mesh, lambda w: w.dequantize(f32), w)
    assert_close(actual, values, 0)
    assert moves_codes(hlo) == (shape[1] == 200)
    assert actual.sharding.shard_shape(shape)[0] == 1


@pytest.mark.usefixtures("real_cpu", "allow_fall_back")
def test_lax_takes_a_sharded_weight_too(rng, mesh):
    x, (w, values) = normal(rng, (4, 256), bf16), weight(rng, mesh, (256, 64), BOTH)
    product = functools.partial(nv.matmul, **wanted(mesh, None, "y"))
    y, hlo, _ = run(mesh, product, place(mesh, x, None, "x"), w)
    assert_near(y, x, values)
    assert not largest_move(hlo)


@pytest.mark.parametrize(("manual", "n"), [(BOTH, 64), (BOTH, 16), (("x",), 64)], ids=str)
def test_in_shard_map(rng, explicit_mesh, kernel_calls, manual, n):
    mesh, columns = explicit_mesh, "y" if "y" in manual else None
    x, (w, values) = normal(rng, (4, 256), bf16), weight(rng, mesh, (256, n), BOTH)
    specs = {"in_specs": (jax.P(None, "x"), jax.P("x", columns)), "out_specs": jax.P(None, columns)}

    # XLA's CPU compiler aborts on a bf16 psum over only some axes.
    @jax.shard_map(**specs, axis_names=set(manual))
    def layer(x, w):
        return jax.lax.psum(nv.matmul(x, w, preferred_element_type=f32), "x")

    y, hlo, optimised = run(mesh, layer, place(mesh, x, None, "x"), w)
    assert_near(y, x, values)
    assert decoded(kernel_calls) == {(n // 2, 128)}
    # The oldest JAX gathers any array over the axes that a shard_map leaves explicit.
    assert not largest_move(hlo) or (manual != BOTH and jax.__version_info__ < (0, 11))
    assert not writes_weight_out(optimised)


@pytest.mark.parametrize(("shape", "spec"), [((200, 32), ("x",)), ((128, 24), (None, "x"))])
def test_shard_map_refuses_to_cut_a_padded_axis(explicit_mesh, shape, spec):
    w = place(explicit_mesh, nv.QuantizedWeight.quantize(np.ones(shape, f32), "int4"), *spec)
    spec = jax.P(*spec)
    with pytest.raises(ValueError, match="padded"):
        jax.shard_map(lambda w: w.dequantize(), in_specs=spec, out_specs=spec)(w)


def test_a_mesh_of_one_device_decodes(rng, kernel_calls):
    mesh = jax.make_mesh((1,), ("x",), (EXPLICIT,), devices=jax.devices("cpu")[:1])
    x, (w, values) = normal(rng, (4, 128), bf16), weight(rng, mesh, (128, 32), (None, "x"))
    with jax.set_mesh(mesh):
        assert_near(jax.jit(nv.matmul)(x, w), x, values)
    assert decoded(kernel_calls) == {(32, 128)}


@pytest.mark.parametrize(
    ("kind", "spec", "shard"),
    [
        (AUTO, ("x", None, "y"), (32, 256)),
        (EXPLICIT, ("x", "y"), (64, 128)),
    ],
    ids=str,
)
def test_ragged_dot_and_its_gradient(rng, kernel_calls, kind, spec, shard):
    mesh, sizes = cpu_mesh(kind), np.array([1, 4, 0, 3], np.int32)
    x, cotangent = normal(rng, (8, 256), bf16), normal(rng, (8, 64), bf16)
    w, values = weight(rng, mesh, (4, 256, 64), spec)
    product = functools.partial(nv.ragged_dot, group_sizes=sizes, **wanted(mesh))
    y, hlo, optimised = run(mesh, product, x, w)
    of_rows = values[np.repeat(np.arange(4), sizes)]
    assert_near(y[:, None], x[:, None], of_rows)
    assert decoded(kernel_calls) - {(64, 256)} == {shard}
    assert not moves_codes(hlo)
    assert not writes_weight_out(optimised)
    with jax.set_mesh(mesh):
        (record,) = nv.explain(product)(x, w)
    assert "int4" in record.method
    dx, hlo, _ = run(mesh, lambda x, w: jax.vjp(lambda x: product(x, w), x)[1](cotangent)[0], x, w)
    assert_near(dx[:, None], cotangent[:, None], of_rows.swapaxes(1, 2))
    assert largest_move(hlo) <= x.size


@pytest.mark.parametrize(
    ("kind", "tokens", "of_up", "of_down", "codes_move"),
    [
        (EXPLICIT, 4, ("x", None, "y"), ("x", "y"), False),
        (AUTO, 4, (BOTH,), (BOTH,), False),
        (AUTO, 512, (BOTH,), (BOTH,), True),
    ],
    ids=["experts and hidden", "experts", "more rows than weights"],
)
def test_experts_and_their_gradient(rng, kernel_calls, kind, tokens, of_up, of_down, codes_move):
    mesh, (x, cotangent) = cpu_mesh(kind), (normal(rng, (tokens, 128), bf16) for _ in "xc")
    indices, shares = rng.integers(0, 4, (tokens, 2)), abs(normal(rng, (tokens, 2)))
    up, u = weight(rng, mesh, (4, 128, 256), of_up)
    down, d = weight(rng, mesh, (4, 256, 128), of_down)

    def step(x, up, down, cotangent):
        def layer(x):
            return nv.experts(x, None, up, down, indices, shares, activation=jnp.negative)

        y, pull_back = jax.vjp(layer, x)
        return y, pull_back(cotangent)[0]

    (y, dx), hlo, _ = run(mesh, step, place(mesh, x, "x"), up, down, place(mesh, cotangent, "x"))
    chosen = np.einsum("tj,tje->te", shares, np.eye(4)[indices])
    for actual, rows, order in (y, x, "kn"), (dx, cotangent, "nk"):
        layer = functools.partial(np.einsum, f"te,tk,e{order}->tn", chosen, optimize=True)
        magnitude = layer(abs(widened(rows)), abs(u) @ abs(d))
        assert_close(actual, layer(widened(rows), -u @ d), magnitude, ROUNDINGS / 8)
    assert {x.k for x in kernel_calls if x.b.packed} >= {128, 256 // len(of_down)}
    assert moves_codes(hlo) == codes_move
    assert codes_move or largest_move(hlo) <= 2 * tokens * 256


def test_whole_experts_leave_tokens_divided(rng, explicit_mesh):
    x, (w, _) = normal(rng, (4, 128), bf16), weight(rng, explicit_mesh, (4, 128, 128), ())
    routing = np.zeros((4, 2), np.int32), np.ones((4, 2), f32)
    layer = nv.explain(lambda x, w: nv.experts(x, w, w, w, *routing))
    products = [y for y in layer(place(explicit_mesh, x, "x"), w) if y.k]
    assert {(y.m, y.method) for y in products} == {(4, "int4/32")}
