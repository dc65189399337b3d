"""`ragged_dot` under every transformation, against float64 and lax."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import (
    DTYPES,
    F32_SUM,
    ON_GPU,
    TF32_SUM,
    assert_close,
    bf16,
    f32,
    like,
    normals,
    widened,
)
from emulation.plugin import needs_emulator
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from meshes import compile_and_watch, cpu_mesh, place, traffic

import jax_nuvec as nv
from jax_nuvec.ops.ragged import reference as ragged_reference

SIZES = np.array([5, 0, 17, 1], np.int32)
SHAPES = (28, 16), (4, 16, 24)


def by_masks(x, w, sizes):
    """The definition, in operations that take every transformation."""
    ends, rows = jnp.cumsum(sizes), jnp.arange(len(x))[:, None]
    return jnp.einsum("mg,mk,gkn->mn", (rows >= ends - sizes) & (rows < ends), x, w)


def assert_agrees(fn, *args, reference=by_masks, tolerance=F32_SUM):
    """`fn` takes the product first, and is a polynomial with positive coefficients."""
    actual = jax.jit(functools.partial(fn, nv.ragged_dot))(*args)
    wide = [x if np.issubdtype(x.dtype, np.integer) else widened(x) for x in args]
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        exact = jax.jit(functools.partial(fn, reference))
        expected, magnitude = jax.device_get((exact(*wide), exact(*map(abs, wide))))
    jax.tree.map(functools.partial(assert_close, tolerance=tolerance), actual, expected, magnitude)
    return actual


def step(product, x, w, sizes, cotangent):
    y, pull_back = jax.vjp(lambda x, w: product(x, w, sizes), x, w)
    return y, *pull_back(cotangent)


@functools.cache
def compiled_step(product):
    return jax.jit(functools.partial(step, product))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=40 if ON_GPU else 15)
@given(sizes=st.lists(st.just(0) | st.integers(0, 9) | st.integers(0, 200), min_size=9, max_size=9))
def test_values_and_gradients_agree_with_lax_for_any_sizes(dtype, sizes):
    x, w, cotangent = normals(
        np.random.default_rng(0), (400, 40), (9, 40, 72), (400, 72), dtype=dtype
    )
    sizes = np.array(sizes, np.int32)
    actual = compiled_step(nv.ragged_dot)(x, w, sizes, cotangent)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        expected, magnitude = (
            jax.device_get(compiled_step(lax.ragged_dot)(f(x), f(w), sizes, f(cotangent)))
            for f in (widened, lambda y: abs(widened(y)))
        )
    jax.tree.map(assert_close, actual, expected, magnitude)
    assert [y.dtype for y in actual] == [dtype] * 3


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (7, 1, 5, 3), (7, 5, 1, 3), (45, 19, 33, 6)])
@pytest.mark.parametrize("dtype", [bf16, f32], ids=str)
def test_odd_shapes(shape, dtype, rng):
    m, n, k, groups = shape
    sizes = rng.multinomial(m, [1 / groups] * groups).astype(np.int32)
    x, w, cotangent = normals(rng, (m, k), (groups, k, n), (m, n), dtype=dtype)
    assert_agrees(step, x, w, sizes, cotangent)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [bf16, f32], ids=str)
@pytest.mark.parametrize(
    "sizes",
    [[3000, 0, 1, 500], [3, 0, 11, 7] * 100, [0] * 200 + [2500] + [1] * 99],
    ids=["large", "hundreds", "one has nearly all"],
)
def test_large_groups_and_many(sizes, dtype, rng):
    sizes = np.array(sizes, np.int32)
    m, n, k = sizes.sum() + 150, 264, 136
    x, w, cotangent = normals(rng, (m, k), (len(sizes), k, n), (m, n), dtype=dtype)
    y, x_gradient, w_gradient = jax.device_get(compiled_step(nv.ragged_dot)(x, w, sizes, cotangent))
    for group, end in enumerate(np.cumsum(sizes)):
        rows = slice(end - sizes[group], end)
        for actual, a, b in (
            (y[rows], x[rows], w[group]),
            (x_gradient[rows], cotangent[rows], w[group].T),
            (w_gradient[group], x[rows].T, cotangent[rows]),
        ):
            assert_close(actual, widened(a) @ widened(b), abs(widened(a)) @ abs(widened(b)))
    assert not y[-150:].any()
    assert not x_gradient[-150:].any()


@pytest.mark.sweep
@pytest.mark.parametrize("where", ["kernel", "lax"])
@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (np.array([5, -3, 17, 1], np.int32), [5, 0, 17, 1]),
        (np.array([20, 20, 20, 20], np.int32), [20, 8, 0, 0]),
        (np.array([-(2**31), 3, 2**31 - 1, 2**31 - 1], np.int32), [0, 3, 25, 0]),
        (np.array([1, 2**32 - 1, 0, 1], np.uint32), [1, 27, 0, 0]),
        (np.array([-1, 127, 127, 127], np.int8), [0, 28, 0, 0]),
    ],
)
def test_negative_sizes_are_zero_and_groups_end_with_the_rows(given, meant, where, rng, request):
    if where == "lax":
        request.getfixturevalue("real_cpu")
    x, w, cotangent = normals(rng, *SHAPES, (28, 24))
    run = compiled_step(nv.ragged_dot)
    expected = assert_agrees(step, x, w, np.array(meant, np.int32), cotangent)
    jax.tree.map(np.testing.assert_array_equal, run(x, w, given, cotangent), expected)


@needs_emulator
@pytest.mark.parametrize("dtype", [bf16, f32], ids=str)
def test_a_nan_stays_in_its_group(dtype, rng, request):
    if not ON_GPU:
        request.getfixturevalue("emulated")
    x, w, cotangent = normals(rng, (200, 64), (3, 64, 64), (200, 64), dtype=dtype)
    x[70:75] = x[190:] = cotangent[70:75] = cotangent[190:] = w[1] = np.nan
    y, x_gradient, w_gradient = compiled_step(nv.ragged_dot)(
        x, w, np.array([70, 5, 115]), cotangent
    )
    for rows in y, x_gradient:
        assert np.flatnonzero(np.isnan(rows).any(1)).tolist() == list(range(70, 75))
    assert np.isnan(w_gradient).any((1, 2)).tolist() == [False, True, False]


def test_forward_mode_and_second_derivatives(rng):
    def derivatives(product, x, w, dx, dw):
        def loss(x, w):
            return (product(x, w, SIZES) ** 2).sum()

        gradient = jax.grad(loss, (0, 1))
        along = jax.grad(
            lambda x, w: (gradient(x, w)[1] * dw).sum() + (gradient(x, w)[0] * dx).sum(), (0, 1)
        )
        return jax.jvp(gradient, (x, w), (dx, dw)), along(x, w)

    assert_agrees(derivatives, *normals(rng, *SHAPES, *SHAPES))


@pytest.mark.parametrize(
    "axes", [(0, None, None), (1, None, 0), (None, 2, None), (None, None, 0), (0, 0, 0)]
)
def test_vmap_and_its_gradient(axes, rng):
    shapes = [
        shape if axis is None else (*shape[:axis], 3, *shape[axis:])
        for shape, axis in zip(SHAPES, axes, strict=False)
    ]
    sizes = SIZES if axes[2] is None else np.stack([SIZES, SIZES[::-1], 0 * SIZES])
    x, w, cotangent = normals(rng, *shapes, (3, 28, 24))
    assert_agrees(lambda product, *xs: step(jax.vmap(product, axes), *xs), x, w, sizes, cotangent)
    assert len(nv.explain(jax.vmap(nv.ragged_dot, axes))(x, w, sizes)) == 1


def test_shared_weights_get_one_gradient_for_all_repeats():
    layer = functools.partial(step, jax.vmap(nv.ragged_dot, (0, None, 0)))
    records = nv.explain(layer)(
        like(3, 28, 16), like(4, 16, 24), like(3, 4, dtype=np.int32), like(3, 28, 24)
    )
    assert [(x.batch, x.k) for x in records if x.layout == "tn"] == [(1, 3 * 28)]


def test_a_checkpoint_policy_sees_lax_ragged_dot():
    def count(saved):
        policy = nv.checkpoint_policy(lambda primitive, *_, **__: primitive.name == saved)
        loss = jax.checkpoint(lambda x, w: jnp.sin(nv.ragged_dot(x, w, SIZES)).sum(), policy=policy)
        return len(nv.explain(jax.value_and_grad(loss, (0, 1)))(*(like(*x) for x in SHAPES)))

    assert (count("ragged_dot_general"), count("dot_general")) == (3, 4)


@pytest.mark.usefixtures("hopper")
def test_a_tile_binds_no_weight_gradient():
    with nv.options(tile=(128, 128, 32)):
        records = nv.explain(nv.accelerate(step))(
            lax.ragged_dot, *(like(*x) for x in SHAPES), SIZES, like(28, 24)
        )
    assert [x.tile == (128, 128, 32) for x in records] == [x.layout != "tn" for x in records]


@pytest.mark.usefixtures("allow_fall_back", "real_cpu")
def test_export_with_any_number_of_rows(rng):
    x, w = normals(rng, *SHAPES)
    exported = jax.export.export(jax.jit(nv.ragged_dot), platforms=["cpu"])(
        like(*jax.export.symbolic_shape("m"), 16), w, SIZES
    )
    np.testing.assert_array_equal(exported.call(x, w, SIZES), nv.ragged_dot(x, w, SIZES))


def test_nested_vmap(rng):
    def nested(product, *operands):
        return step(jax.vmap(jax.vmap(product, (0, None, None)), (None, 0, None)), *operands)

    x, w, cotangent = normals(rng, (3, 28, 16), (2, 4, 16, 24), (2, 3, 28, 24))
    assert_agrees(nested, x, w, SIZES, cotangent)


def test_scan_remat_and_eager_calls(rng):
    def layers(product, x, ws):
        def body(x, w):
            return jax.checkpoint(product)(x, w, SIZES), None

        return jax.grad(lambda ws: lax.scan(body, x, ws)[0].sum())(ws)

    assert_agrees(layers, *normals(rng, (28, 16), (2, 4, 16, 16)))
    x, w = normals(rng, *SHAPES)
    np.testing.assert_array_equal(nv.ragged_dot(x, w, SIZES), jax.jit(nv.ragged_dot)(x, w, SIZES))


def test_precision_and_result_types(rng):
    def in_tf32(product, *operands):
        with jax.default_matmul_precision("tensorfloat32"):
            return step(product, *operands)

    x, w, cotangent = normals(rng, *SHAPES, (28, 24))
    assert_agrees(in_tf32, x, w, SIZES, cotangent, tolerance=TF32_SUM)

    def widening(product, *operands):
        wide = functools.partial(product, precision="highest", preferred_element_type=f32)
        return step(wide if product is nv.ragged_dot else product, *operands)

    results = assert_agrees(widening, x.astype(bf16), w.astype(bf16), SIZES, cotangent)
    assert [y.dtype for y in results] == [f32, bf16, bf16]


def test_transposed_weights_are_read_in_place(rng):
    def layer(product, x, w):
        return product(x, w.swapaxes(1, 2), SIZES)

    x, w = normals(rng, (28, 16), (4, 24, 16), dtype=bf16)
    assert_agrees(layer, x, w)
    (record,) = nv.explain(functools.partial(layer, nv.ragged_dot))(x, w)
    assert record.layout == "nt"


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    "shape", [(8, 8192, 4096, 4096), (64, 512, 1024, 2048), (8, 9001, 4097, 4099)]
)
def test_a_step_in_16_bits_needs_three_calls_and_little_workspace(shape):
    groups, m, n, k = shape
    x, w, cotangent = (like(*x, dtype=bf16) for x in ((m, k), (groups, k, n), (m, n)))
    operands = x, w, like(groups, dtype=np.int32), cotangent
    records = nv.explain(functools.partial(step, nv.ragged_dot))(*operands)
    assert sorted(record.layout for record in records) == ["nn", "nt", "tn"]
    assert max(record.workspace_bytes for record in records) < 64e6
    if n % 8 == 0:
        text = (
            compiled_step(nv.ragged_dot)
            .trace(*operands)
            .lower(lowering_platforms=("cuda",))
            .as_text()
        )
        assert text.count("stablehlo.") == text.count("stablehlo.custom_call") == 3
        assert not any(record.workspace_bytes for record in records)


def test_experts_sharded_by_shard_map(rng):
    mesh = jax.make_mesh((2,), ("experts",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])

    def sharded(product, x, w, sizes, cotangent):
        specs = {"in_specs": (P(), P("experts"), P("experts")), "out_specs": P("experts")}
        return step(jax.shard_map(product, mesh=mesh, **specs), x, w, sizes, cotangent)

    x, w, cotangent = normals(rng, *SHAPES, (56, 24))
    with jax.default_device(jax.devices("cpu")[0]):
        assert_agrees(sharded, x, w, SIZES, cotangent)


# The specs of the rows, the weights and the result.
LAYOUTS = {
    "data and tensor": (("x",), (None, None, "y"), ("x", "y")),
    "row-parallel": (("x", "y"), (None, "y"), ("x",)),
    "fsdp": ((("x", "y"),), (None, ("x", "y")), (("x", "y"),)),
    "experts": (("x",), ("y",), ("x",)),
}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "layout"),
    [*((AxisType.Auto, name) for name in LAYOUTS), (AxisType.Explicit, "experts")],
    ids=str,
)
def test_a_mesh_moves_no_more_than_with_lax(kind, layout, rng):
    mesh, specs = cpu_mesh(kind), LAYOUTS[layout]
    arrays = x, w, cotangent = normals(rng, *SHAPES, (28, 24))
    operands = [place(mesh, array, *spec) for array, spec in zip(arrays, specs, strict=True)]
    results = tuple(operands[i].sharding for i in (2, 0, 1))
    operands.insert(2, place(mesh, SIZES))

    def compiled(product):
        run = jax.jit(functools.partial(step, product), out_shardings=results)
        return compile_and_watch(run.lower(*operands))

    wanted = P(*specs[2]) if kind is AxisType.Explicit else None
    with jax.set_mesh(mesh):
        ours, hlo = compiled(functools.partial(nv.ragged_dot, out_sharding=wanted))
        actual = jax.device_get(ours(*operands))
        if kind is AxisType.Auto:
            plain = traffic(compiled(lax.ragged_dot)[1])
            assert sum(traffic(hlo).values()) <= sum(plain.values())
    expected = assert_agrees(step, x, w, SIZES, cotangent)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), actual, expected)


@pytest.mark.usefixtures("allow_fall_back")
def test_xla_gets_no_complex_ragged_dot(rng):
    """Its GPU compiler crashes on one."""
    x, w = (np.complex64(rng.integers(-9, 9, (*shape, 2)) @ [1, 1j]) for shape in SHAPES)
    np.testing.assert_array_equal(nv.ragged_dot(x, w, SIZES), by_masks(x, w, SIZES))
    text = jax.jit(nv.ragged_dot).trace(x, w, SIZES).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if re.search(r"hlo\.(ragged_dot|dot_gen)", line)]
    assert products
    assert not any("complex" in line for line in products)


@pytest.mark.usefixtures("allow_fall_back")
def test_integers_and_empty_arrays(rng):
    x, w = (rng.integers(-9, 9, shape, np.int32) for shape in SHAPES)
    np.testing.assert_array_equal(nv.ragged_dot(x, w, SIZES), by_masks(x, w, SIZES))
    for m, n, k, groups in (0, 3, 4, 4), (5, 0, 4, 4), (5, 3, 0, 4), (5, 3, 4, 0):
        result = nv.ragged_dot(np.ones((m, k), f32), np.ones((groups, k, n), f32), SIZES[:groups])
        np.testing.assert_array_equal(result, np.zeros((m, n)))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"group_offset": np.array([1])}, NotImplementedError, "group_offset must be None"),
        ({"group_sizes": SIZES.astype(f32)}, TypeError, "integers; got float32"),
        ({"group_sizes": SIZES[:3]}, TypeError, r"got \(28, 16\), \(4, 16, 24\) and \(3,\)"),
        ({"group_sizes": [1, 2, 3, 4]}, TypeError, "group_sizes must be an array"),
        ({"lhs": np.ones((28, 15), f32)}, TypeError, r"got \(28, 15\)"),
        ({"rhs": np.ones((16, 24), f32)}, TypeError, r"\(g, k, n\)"),
    ],
)
def test_bad_arguments(changes, error, words):
    good = {"lhs": np.ones(SHAPES[0], f32), "rhs": np.ones(SHAPES[1], f32), "group_sizes": SIZES}
    with pytest.raises(error, match=words):
        nv.ragged_dot(**good | changes)


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_sizes(rng):
    x, w = normals(rng, (300, 64), (4, 64, 64), dtype=bf16)
    graphed = jax.jit(nv.ragged_dot, compiler_options={"xla_gpu_graph_min_graph_size": 1})
    for _ in range(6):
        sizes = rng.multinomial(290, rng.dirichlet([1] * 4)).astype(np.int32)
        np.testing.assert_array_equal(graphed(x, w, sizes), nv.ragged_dot(x, w, sizes))
    assert graphed._cache_size() == 1


def test_accelerate_takes_lax_ragged_dot_and_its_gradients(rng):
    def accelerated(is_inside, product, *operands):
        if product is not nv.ragged_dot:
            return step(product, *operands)
        if is_inside:
            return nv.accelerate(step)(lax.ragged_dot, *operands)
        return step(nv.accelerate(lax.ragged_dot), *operands)

    x, w, cotangent = normals(rng, *SHAPES, (28, 24), dtype=bf16)
    for is_inside in False, True:
        function = functools.partial(accelerated, is_inside)
        assert_agrees(function, x, w, SIZES, cotangent)
        records = nv.explain(function)(nv.ragged_dot, x, w, SIZES, cotangent)
        assert [record.reason for record in records] == [None] * 3


def _gradients(product):
    return jax.grad(lambda *xs: product(*xs).sum(), (0, 1))


def _gradients_of_shared_weights(product):
    def gradients(x, w, sizes):
        mapped = jax.vmap(product, (0, None, 0))
        return _gradients(mapped)(jnp.stack([x, x]), w, jnp.stack([sizes, sizes]))

    return gradients


@pytest.mark.usefixtures("allow_fall_back")
@pytest.mark.parametrize(
    "transform",
    [lambda f: f, _gradients, _gradients_of_shared_weights],
    ids=["plain", "grad", "vmap"],
)
@pytest.mark.parametrize(
    ("m", "k", "n"), [(2**31, 1, 1), (2**33, 1, 1), (1, 2**31, 1), (1, 1, 2**31), (2**30, 1, 1)]
)
@pytest.mark.filterwarnings("error:Explicitly requested dtype")
def test_huge_axes_lower(transform, m, k, n):
    args = like(m, k), like(1, k, n), like(1, dtype=np.int32)
    with nv.options(target="sm_90"):
        traced = jax.jit(transform(nv.ragged_dot)).trace(*args)
        lowered = traced.lower(lowering_platforms=("cuda",))
    expected = jax.eval_shape(transform(lambda x, w, _: x @ w[0]), *args)
    assert jax.tree.map(np.shape, lowered.out_info) == jax.tree.map(np.shape, expected)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        (np.int32([2**31 - 1, -4, 3, 9]), [2**31 - 1, 2**31 - 1, 2**31 + 2, 2**31 + 5]),
        (np.uint32([2**31 + 1, 2**32 - 1]), [2**31 + 1, 2**31 + 5]),
    ],
)
def test_groups_may_end_past_row_2_to_the_31(x64, sizes, expected):
    with jax.enable_x64(x64):
        counts = ragged_reference.as_row_counts(jnp.asarray(sizes), 2**31 + 5)
        assert ragged_reference.group_ends(counts, 2**31 + 5).tolist() == expected
