"""`explain` lists every product of the lowered program, its place, and what was not honoured."""

import copy
import functools
import inspect
import pickle
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import bf16, f32, like
from jax import lax
from jax.experimental import checkify, io_callback

import jax_nuvec as nv
from jax_nuvec.runtime import device as devices

pytestmark = pytest.mark.usefixtures("hopper", "allow_fall_back")

SQUARE, LARGE = like(64, 64), like(4096, 4096, dtype=bf16)
TRUE_F32 = functools.partial(nv.matmul, precision="highest")
SIZES = np.array([24, 40], np.int32)


def here(offset=0):
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + offset}"


def count_dots(fn, *args):
    text = jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    return text.count("stablehlo.dot_general") + text.count("chlo.ragged_dot ")


def test_products_outside_accelerate_are_listed():
    def fn(x, w):
        return nv.matmul(x, w) @ w[:, :8], lax.ragged_dot(x[:, :4], w.reshape(2, 4, -1), SIZES)

    ours, dense, ragged = nv.explain(fn)(SQUARE, SQUARE)
    assert ours.reason is None
    assert [(x.m, x.n, x.k, x.kernel) for x in (dense, ragged)] == [
        (64, 8, 64, "xla"),
        (64, 512, 4, "xla"),
    ]
    assert "accelerate has not seen" in dense.reason == ragged.reason


@pytest.mark.parametrize("outer", [jax.grad, jax.hessian, lambda f: jax.vmap(jax.grad(f))])
def test_each_product_left_by_accelerate_is_listed_once_with_its_real_shape(outer):
    def fn(x):
        return jnp.abs(x @ x.mT).sum()

    x = like(3, 4, 5, dtype=np.float64)
    with jax.enable_x64(True):
        records = nv.explain(outer(nv.accelerate(fn)))(x)
        assert len(records) == count_dots(outer(fn), x)
    assert {x.reason for x in records} == {"no kernel takes float64"}
    assert all(x.batch * x.m * x.n * x.k % 240 == 0 for x in records)


def test_what_a_library_traces_as_it_lowers_is_out_of_reach():
    lineax = pytest.importorskip("lineax", exc_type=ImportError)
    tags, solver = lineax.positive_semidefinite_tag, lineax.CG(rtol=1e-3, atol=1e-3)

    def by_matrix(a, b):
        return lineax.linear_solve(lineax.MatrixLinearOperator(a, tags), b, solver).value

    def by_function(a, b):
        operator = lineax.FunctionLinearOperator(nv.accelerate(lambda x: a @ x), like(64, 8), tags)
        return lineax.linear_solve(operator, b, solver).value

    records = nv.explain(nv.accelerate(by_matrix))(SQUARE, like(64))
    assert len(records) >= 6
    assert all("out of reach: linear_solve" in x.reason for x in records)
    assert {x.source for x in records} == {here(-9)}
    assert (1, 64, 1, 64, "float32") in {(x.batch, x.m, x.n, x.k, x.dtype) for x in records}
    with nv.options(strict=True):
        records = nv.explain(by_function)(SQUARE, like(64, 8))
    products = [x for x in records if (x.m, x.n, x.k) == (64, 8, 64)]
    assert products
    assert all(x.reason is None for x in products)


def test_the_products_of_an_exported_program_are_out_of_reach():
    exported = jax.export.export(jax.jit(jnp.matmul), platforms=["cuda"])(SQUARE, SQUARE)
    (record,) = nv.explain(nv.accelerate(exported.call))(SQUARE, SQUARE)
    assert (record.k, "out of reach: call_exported" in record.reason) == (64, True)


CALLBACKS = {
    "print": lambda x: jax.debug.print("{}", x),
    "ordered": lambda x: jax.debug.callback(print, x, ordered=True),
    "pure": lambda x: jax.pure_callback(np.sin, SQUARE, x),
    "io": lambda x: io_callback(np.sin, SQUARE, x),
    "in a loop": lambda x: lax.map(lambda row: jax.debug.print("{}", row), x),
    "checkify": lambda x: checkify.debug_check(x[0, 0] > 0, "negative"),
}


@pytest.mark.parametrize("callback", CALLBACKS.values(), ids=CALLBACKS)
def test_host_callbacks_are_no_obstacle(callback, capsys):
    (record,) = nv.explain(lambda x: (callback(x), nv.matmul(x, x)))(SQUARE)
    assert record.reason is None
    assert capsys.readouterr().out == ""


def test_a_default_diffrax_solve():
    diffrax = pytest.importorskip("diffrax", exc_type=ImportError)

    def solve(w, y):
        term = diffrax.ODETerm(lambda t, y, _: jnp.tanh(y @ w))
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.1, y).ys

    with nv.options(strict=True):
        records = nv.explain(nv.accelerate(solve))(SQUARE, like(8, 64))
    assert {x.reason for x in records if (x.m, x.n, x.k) == (8, 64, 64)} == {None}


def model(product, ws, x):
    def layer(x, w):
        with jax.named_scope("mlp"):
            return jnp.tanh(product(x, w)), None

    with jax.named_scope("body"):
        x = lax.fori_loop(0, 2, lambda _, x: lax.scan(layer, x, ws, unroll=2)[0], x)
    return jax.jit(lambda x: product(x, ws[0, :, :32]))(x).sum()


LAYER_LINE, HEAD_LINE = here(-7), here(-3)


def step(product, ws, x):
    gradients = jax.grad(functools.partial(model, product), (0, 1))(ws, x)
    return gradients, product(x[:16], x)


STEPS = {
    "direct": functools.partial(step, nv.matmul),
    "fp8": functools.partial(step, nv.fp8.matmul),
    "plain": functools.partial(step, jnp.matmul),
    "accelerated": nv.accelerate(functools.partial(step, jnp.matmul)),
    "accelerated fp8": nv.accelerate(functools.partial(step, jnp.matmul), fp8=lambda _: "row"),
}


def places(records):
    return [(x.phase, x.repeats, "mlp" in x.scope, x.source) for x in records if x.k]


@pytest.mark.parametrize("fn", STEPS.values(), ids=STEPS)
def test_a_record_has_its_scope_source_phase_and_repeats(fn):
    records = nv.explain(fn)(like(5, 64, 64), SQUARE)
    *found, last = places(records)
    assert found == [
        ("forward", 10, True, LAYER_LINE),
        *[("backward", 1, False, HEAD_LINE)] * 2,
        *[("backward", 10, True, LAYER_LINE)] * 2,
    ]
    assert last[:3] == (None, 1, False)
    assert all("body" in x.scope and "nuvec" not in x.scope for x in records if x.repeats == 10)


def test_a_rule_sees_the_places_that_explain_gives():
    seen = []
    fn = nv.accelerate(functools.partial(step, jnp.matmul), fp8=seen.append)
    records = nv.explain(fn)(like(5, 64, 64), SQUARE)
    assert set(places(records)) <= set(places(seen))
    assert {x.scope for x in records} <= {x.scope for x in seen}


def test_one_jitted_function_has_a_place_for_each_call():
    inner = jax.jit(nv.matmul)

    def fn(x):
        first = jax.named_scope("jvp")(inner)(x, x)
        return lax.map(lambda _: inner(first, x), jnp.arange(3))

    assert [(x.scope, x.phase, x.repeats, x.source) for x in nv.explain(fn)(SQUARE)] == [
        ("jvp", None, 1, here(-4)),
        ("", None, 3, here(-4)),
    ]


def test_a_recomputed_product_is_a_forward_one():
    layer = jax.checkpoint(lambda x: jnp.sin(nv.matmul(x, x)).sum())
    phases = [x.phase for x in nv.explain(jax.value_and_grad(layer))(SQUARE)]
    assert phases == ["forward", "forward", "backward", "backward"]


def test_the_source_is_the_users_line_and_not_the_librarys():
    from flax import linen

    dense = linen.Dense(8, use_bias=False)
    fn = nv.accelerate(lambda w, x: dense.apply({"params": {"kernel": w}}, x))
    (record,) = nv.explain(fn)(like(64, 8), SQUARE)
    assert (record.source, "Dense" in record.scope) == (here(-2), True)


@pytest.mark.parametrize(
    ("fn", "operands", "note"),
    [
        (
            nv.ragged_dot,
            [like(128, 2880, dtype=bf16), like(32, 2880, 5760, dtype="i1"), like(32, dtype="i4")],
            "XLA widens b from int8 to bfloat16 (1,062 MB)",
        ),
        (
            lambda x, w: jax.jit(nv.matmul)(x, w.astype(bf16)[0] * x[0, 0]),
            [LARGE, like(2, 4096, 8, dtype="i1")],
            "b from int8",
        ),
        (
            lambda x, w: lax.map(lambda w: nv.matmul(x, w), w.astype(bf16)),
            [LARGE, like(2, 4096, 8, dtype="i1")],
            "b from int8",
        ),
        (
            lambda x, w: jax.vjp(lambda x: lax.map(lambda x: TRUE_F32(x, w), x), x)[0],
            [like(2, 8, 4096), LARGE],
            "b from bfloat16",
        ),
        (TRUE_F32, [LARGE, like(4096, 8)], "XLA widens a from bfloat16 to float32 (67 MB)"),
        (lambda x, w: nv.linear(x, w.T), [LARGE, like(8, 4096, dtype="i1")], "widens b from int8"),
        (
            nv.accelerate(lambda x: x.astype(f32) @ x.astype(f32), precision="highest"),
            [LARGE],
            "widens b from bfloat16",
        ),
        (
            lambda x: nv.gated_linear(
                x, *[x.astype(jnp.float8_e5m2)] * 2, preferred_element_type=bf16
            ),
            [LARGE],
            "from float8_e5m2",
        ),
        (
            lambda x, m: nv.fused_matmul(x, x, jnp.multiply, m),
            [SQUARE, like(64, 64, dtype="i1")],
            "widens an input from int8",
        ),
        (
            nv.options(target="sm_89")(lambda x: nv.fp8.scaled_matmul(x, x, 1.0, 1.0)),
            [like(64, 64, dtype=jnp.float8_e5m2)],
            "widens the FP8 operands",
        ),
    ],
)
def test_a_widening_copy_has_a_note(fn, operands, note):
    with nv.options(strict=True):
        (record,) = nv.explain(fn)(*operands)
    assert any(note in x for x in record.notes)


def test_a_widened_scale_or_a_narrowing_has_none():
    def norm(x, scale):
        return (x.astype(f32) * 2).astype(bf16) * scale.astype(bf16)

    (record,) = nv.explain(lambda x, s: nv.matmul(norm(x, s), x))(LARGE, like(4096, dtype="i1"))
    assert record.notes == ()
    (record,) = nv.explain(lambda x: nv.matmul(x.astype(bf16), x.astype(bf16)))(like(4096, 4096))
    assert record.notes == ()


FP8 = like(256, 256, dtype=jnp.float8_e4m3fn)


def ragged(x):
    return nv.ragged_dot(x, jnp.stack([x, x]), SIZES)


def scaled(x, scale=1.0, **more):
    return nv.fp8.scaled_matmul(x, x, scale, scale, **more)


@pytest.mark.parametrize(
    ("options", "fn", "operand"),
    [
        ({"batch_invariant": True}, lambda x: nv.matmul(x, x), FP8),
        ({"batch_invariant": True}, nv.accelerate(lambda x: x @ x), FP8),
        ({"batch_invariant": True}, lambda x: x @ x, SQUARE),
        ({"batch_invariant": True}, nv.row_sum, FP8),
        ({"tile": (64, 64, 32)}, lambda x: nv.matmul(x, x), FP8),
        ({"tile": (64, 64, 32)}, scaled, FP8),
        ({"split_k": 4}, ragged, SQUARE),
        ({"split_k": 4}, lambda x: nv.matmul(x, x), SQUARE),
        ({"sms": 100}, scaled, FP8),
    ],
)
def test_an_option_that_is_not_honoured_has_a_note(options, fn, operand):
    (name,) = options
    assert "honoured" not in str(nv.explain(fn)(operand))
    with nv.options(**options):
        (record,) = nv.explain(fn)(operand)
        assert "honoured" not in str(nv.explain(nv.matmul)(LARGE, LARGE))
    assert f"{name} is not honoured" in record.notes


def test_arguments_of_fp8_that_have_no_effect_have_notes():
    blocks = functools.partial(scaled, scale=np.ones((2, 2), f32), fast_accumulate=True)
    assert "fast_accumulate is not honoured" in nv.explain(blocks)(FP8)[0].notes
    assert "honoured" not in str(nv.explain(scaled)(FP8, fast_accumulate=True))
    precise = nv.explain(nv.fp8.matmul)(SQUARE, SQUARE, precision="highest")
    assert "precision is not honoured" in precise[-1].notes


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: nv.matmul(x, x),
        lambda x: nv.gated_linear(x, x, x),
        nv.accelerate(lambda x: x @ x),
        lambda x: nv.fp8.matmul(x, x, recipe="row"),
        ragged,
        nv.row_sum,
    ],
)
def test_batch_invariance_on_a_gpu_without_kernels_warns(monkeypatch, fn):
    blackwell = replace(devices.TARGETS["sm_90"], name="NVIDIA B200", architecture=100)
    monkeypatch.setattr(devices, "attached_device", lambda: blackwell)
    with nv.options(batch_invariant=True):
        assert "batch_invariant is not honoured" in nv.explain(fn)(SQUARE)[-1].notes
        with pytest.warns(UserWarning, match="batch_invariant=True is not honoured.*sm_100"):
            jax.jit(lambda x: fn(x)).trace(SQUARE).lower(lowering_platforms=("cuda",))


def deep_model(x, small, large):
    for _ in range(100):
        x = nv.linear(x, small, activation=jax.nn.gelu) @ small
    return nv.fp8.matmul(x, large), nv.matmul(x.astype(np.int32), large.astype(np.int32))


@pytest.fixture
def deep_report():
    return nv.explain(deep_model)(like(8192, 256), like(256, 256), like(256, 128256))


def test_the_table_of_a_deep_model_is_short_narrow_and_in_order_of_cost(deep_report):
    lines = str(deep_report).splitlines()
    assert len(deep_report) == 204
    assert len(lines) < 20
    assert max(map(len, lines)) <= 100
    rows = [line.split() for line in lines if line[0].isdigit()]
    assert [(row[0], row[2]) for row in rows[:4]] == [
        *[("1", "8192×128256×256")] * 2,
        *[("100", "8192×256×256")] * 2,
    ]
    assert lines[-1] == f"jax_nuvec takes 50.0% of {4 * 8192 * 256 * (25600 + 128256):.3g} FLOPs."


def test_the_share_counts_the_trips_of_a_scan():
    def fn(x):
        return lax.fori_loop(0, 3, lambda _, y: nv.matmul(y, x), x) @ x

    assert "takes 75.0% of" in str(nv.explain(fn)(SQUARE))


def test_the_share_counts_every_shard(explicit_mesh):
    def fn(x, w):
        local = jax.shard_map(nv.matmul, out_specs=jax.P("x"))
        return nv.matmul(x, w), local(x, w), jnp.tanh(x) @ w

    x = jax.ShapeDtypeStruct((64, 64), f32, sharding=jax.P("x"))
    records = nv.explain(fn)(x, SQUARE)
    assert records[0].m < records[2].m
    # shard_map repeats its product along the mesh's other axis.
    assert "takes 75.0% of" in str(records)


def test_symbolic_sizes_print():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b,64"), f32)
    text = str(nv.explain(lambda x, w: (nv.matmul(x, w), nv.matmul(w, w)))(x, SQUARE))
    assert "b×64×64" in text
    assert "the shape is symbolic" in text


def test_a_notebook_gets_a_table_in_which_text_stays_text(deep_report):
    marked = type(deep_report)([replace(deep_report[0], source="<b>&.py:1"), *deep_report[1:]])
    page = marked._repr_html_()
    assert page.count("<tr>") == 7
    assert "&lt;b&gt;&amp;.py:1" in page
    assert "takes 50.0%" in page


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_report_pickles(deep_report, clone):
    assert "tanh" in deep_report[0].epilogue
    cloned = clone(deep_report)
    assert (cloned, str(cloned), places(cloned)) == (
        deep_report,
        str(deep_report),
        places(deep_report),
    )
