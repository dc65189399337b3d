"""Making a `QuantizedWeight`: from floats, from values, and from checkpoints."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import weights
from checks import bf16, f16, f32, like, normal, widened
from numpy.testing import assert_array_equal
from packings import E2M1, pack
from weights import E8M0, KINDS, Kind, draw_gptq, draw_values, exact, for_each_value, in_words

from jax_nuvec import QuantizedWeight


def assert_decodes_to(w, expected):
    assert w.shape == expected.shape
    assert_array_equal(jax.jit(lambda w: w.dequantize(f32))(w), np.float32(expected), strict=True)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_value_decodes_exactly_and_comes_back(rng, kind):
    _, scales, zeros = draw_values(rng, kind, (261, 131))
    values = np.resize(weights.every_value(kind.values), (261, 131))
    w = weights.from_values(values, scales, zeros, group_size=kind.rows)
    assert_decodes_to(w, exact(kind, values, scales, zeros))
    assert (w.format.spans_k, w.format.columns_per_scale) == (kind.rows is None, kind.columns)
    assert w.dtype == (bf16 if kind.scales == E8M0 else kind.scales)
    assert all(x.ndim == 2 and x.dtype.kind == "u" for x in jax.tree.leaves(w))
    back = jax.device_get(w.to_values())
    assert (back[0].dtype, back[0].tobytes()) == (values.dtype, values.tobytes())
    again = kind._replace(rows=w.group_size)
    assert_array_equal(exact(again, *back), exact(kind, values, scales, zeros))
    assert back[1].shape[-1] == scales.shape[-1]


def test_the_stored_arrays_are_the_manuals(rng):
    values, scales, zeros = draw_values(rng, Kind("int4", f16, 64, 1, True), (70, 3))
    zeros[1, 0] = 8
    w = QuantizedWeight.from_values(values, scales, zeros, group_size=64)
    stored_zeros = np.pad(zeros + 8, ((0, 0), (0, 13))).astype(np.uint8)
    codes = np.minimum(stored_zeros, 15).repeat(64, 0)
    codes[:70, :3] = values.astype(int) + 8
    expected = pack(codes, "int4"), np.pad(scales.view(np.uint16), ((0, 0), (0, 13))), stored_zeros
    jax.tree.map(functools.partial(assert_array_equal, strict=True), w.stored, expected)
    assert (w.nbytes, w.ndim) == (16 * (64 + 4 + 2), 2)
    assert repr(w) == "QuantizedWeight(float16[70, 3], int4, 64×1, zero points)"


def from_shapes(values, scales, zeros=None, dtypes=("int8", f32), **keywords):
    arrays = like(*values, dtype=dtypes[0]), like(*scales, dtype=dtypes[1]), zeros
    return jax.eval_shape(functools.partial(QuantizedWeight.from_values, **keywords), *arrays)


@pytest.mark.parametrize(
    ("values", "scales", "tile"),
    [
        ((256, 8), (4, 8), (64, 1)),
        ((300, 8), (1, 8), (None, 1)),
        ((576, 8), (5, 8), (128, 1)),
        ((192, 8), (2, 8), (128, 1)),
        ((200, 8), (4, 8), (64, 1)),
        ((256, 192), (2, 2), (128, 128)),
        ((3, 300, 8), (), (None, None)),
        ((3, 256, 8), (1, 2, 8), (128, 1)),
        ((256, 100), (2, 1), (128, 128)),
        ((100, 256), (1, 2), (128, 128)),
        ((7168, 576), (56, 5), (128, 128)),
        ((301, 301), (3, 3), (128, 128)),
    ],
)
def test_what_shares_a_scale_follows_from_the_shapes(values, scales, tile):
    w = from_shapes(values, scales)
    assert (w.shape, w.group_size, w.format.columns_per_scale) == (values, *tile)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (((300, 8), (2, 8)), {}, "needs equal groups, or group_size"),
        (((256, 8), (256, 8)), {}, "scale for each row.*from_gptq"),
        (((256, 8), (256, 8)), {"group_size": 32}, "scale for each row.*from_gptq"),
        (((256, 8), (16, 8)), {}, "Accepted are one group"),
        (((256, 8), (2, 8)), {"group_size": 64}, "makes 4 groups of 64"),
        (((256, 8), (16, 8)), {"group_size": 16}, "32, 64, 128"),
        (((256, 8), (2, 4)), {}, r"Accepted are N, ceil\(N / 128\)"),
        (((256, 8), (8,)), {}, "groups along K"),
        (((3, 256, 8), (2, 2, 8)), {}, "leading axes"),
        (((256,), ()), {}, r"\[..., K, N\]"),
        (((32, 8), ()), {"dtypes": ("uint8", f32)}, "int4.*float4_e2m1fn.*got uint8"),
        (((32, 8), ()), {"dtypes": ("int8", "int32")}, "bfloat16.*got int32"),
        (((32, 8), (), like()), {}, "must be integers"),
        (((32, 8), (), like(1, 8, dtype="int8")), {}, "must broadcast"),
        (((32, 8), (), 0), {"dtypes": ("float8_e4m3fn", f32)}, "only integers"),
    ],
)
def test_values_that_fit_no_format_are_refused(arguments, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_shapes(*arguments, **keywords)


def test_a_zero_point_out_of_range_raises_or_if_traced_gives_nan():
    given = np.ones((4, 2), "int4"), np.ones((1, 2), f16), np.int32([[8, 264]])
    with pytest.raises(ValueError, match=r"must be in -8\.\.8; got 8\.\.264"):
        QuantizedWeight.from_values(*given)
    assert_decodes_to(jax.jit(QuantizedWeight.from_values)(*given), np.tile([-7, np.nan], (4, 1)))


def test_a_shard_that_starts_inside_a_block_gives_its_own_scales(rng):
    kind, mesh = (
        Kind("float8_e4m3fn", f32, 128, 128),
        jax.sharding.Mesh(jax.devices("cpu")[:2], "n"),
    )
    given, spec = draw_values(rng, kind, (128, 384)), jax.P(None, "n")
    split = jax.shard_map(lambda w: w.to_values()[1], mesh=mesh, in_specs=spec, out_specs=spec)
    w = jax.device_put(QuantizedWeight.from_values(*given), jax.NamedSharding(mesh, spec))
    assert_array_equal(jax.jit(split)(w), given[1].repeat(128, 1))


@pytest.mark.parametrize(
    ("bits", "size", "act_order", "checkpoint_format"),
    [
        (4, 64, True, "gptq"),
        (4, 999, False, "gptq_v2"),
        (8, 32, False, "gptq"),
    ],
)
def test_gptq(rng, bits, size, act_order, checkpoint_format):
    offset = int(checkpoint_format == "gptq")
    arrays, values = draw_gptq(rng, (2, 168, 24), bits, size, act_order=act_order, offset=offset)
    keywords = {} if offset else {"checkpoint_format": checkpoint_format}
    w = weights.from_gptq(*arrays, **keywords)
    assert (w.order is not None) == act_order
    assert_decodes_to(w, values)
    back = jax.device_get(jax.jit(QuantizedWeight.to_values)(w))
    assert_array_equal(exact(Kind("", f16, 1 if act_order else w.group_size), *back), values)


def test_gptq_words_as_autogptq_lays_them_out():
    """A symmetric checkpoint's zero points are 0x77777777, for 8."""
    qweight, scales = np.full((4, 8), 0xFEDC3210, np.uint32).view(np.int32), np.ones((1, 8), f16)
    w = QuantizedWeight.from_gptq(qweight, scales, np.int32([[0x77777777]]))
    assert_decodes_to(w, np.tile([-8, -7, -6, -5, 4, 5, 6, 7], (8, 4)).T)


@pytest.mark.parametrize(
    ("bits", "word", "zeros"), [(4, 0x7777776F, [0] + [8] * 7), (8, 0x7F7EFEFF, [0, 0, 128, 128])]
)
def test_a_gptq_zero_point_of_0_has_borrowed_from_the_next(bits, word, zeros):
    """GPTQModel saves 0x88888880 less 0x11111111."""
    qweight, scales = np.zeros((bits, len(zeros)), np.int32), np.ones((1, len(zeros)), f16)
    w = QuantizedWeight.from_gptq(qweight, scales, np.int32([[word]]))
    assert_decodes_to(w, -np.tile(zeros, (32, 1)))


def test_g_idx_with_unequal_groups_raises_or_if_traced_gives_nan(rng):
    (*arrays, g_idx), values = draw_gptq(rng, (2, 64, 8))
    g_idx[1, g_idx[1].argmin()], values[1] = 1, np.nan
    with pytest.raises(ValueError, match="32 rows to each group"):
        QuantizedWeight.from_gptq(*arrays, g_idx)
    assert_decodes_to(jax.jit(jax.vmap(QuantizedWeight.from_gptq))(*arrays, g_idx), values)


def test_awq(rng):
    codes, zeros, scales, values = weights.draw_affine(rng, 4, (2, 192, 24), np.arange(192) // 64)
    qweight, qzeros = (in_words(x, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zeros))
    assert_decodes_to(QuantizedWeight.from_awq(qweight, scales, qzeros), values)


def test_mxfp4(rng):
    codes, scales = rng.integers(0, 16, (2, 5, 3, 32)), rng.integers(2, 250, (2, 5, 3), np.uint8)
    values = np.ldexp(E2M1[codes], scales[..., None].astype(int) - 127)
    scales[0, 0, 0], values[0, 0, 0] = 255, np.nan
    blocks = (codes[..., ::2] + 16 * codes[..., 1::2]).astype(np.uint8)
    assert_decodes_to(QuantizedWeight.from_mxfp4(blocks, scales), values.reshape(2, 5, 96).mT)


def test_arrays_that_fit_no_checkpoint_are_refused(rng):
    (qweight, scales, qzeros, g_idx), _ = draw_gptq(rng, (64, 32))
    gptq, bytes_ = QuantizedWeight.from_gptq, np.zeros((4, 2, 16), np.uint8)
    for message, call in {
        "4 or 8 bits": lambda: gptq(qweight, scales, qzeros[:, :3]),
        "int32 or uint32; got int64": lambda: gptq(np.int64(qweight), scales, qzeros),
        "scales must be one of": lambda: gptq(qweight, qzeros, scales),
        "g_idx must be integers of shape": lambda: gptq(qweight, scales, qzeros, g_idx[1:]),
        "'gptq_v2'; got 'v1'": lambda: gptq(qweight, scales, qzeros, checkpoint_format="v1"),
        "GEMM version": lambda: QuantizedWeight.from_awq(qweight, scales, qzeros),
        "K / 32, 16": lambda: QuantizedWeight.from_mxfp4(bytes_, bytes_[..., 0].T),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


# The format, its keywords, the dtype, and what shares a scale.
ROUNDINGS = [
    ("int8", {}, bf16, (None, 1)),
    ("int8", {"group_size": 64, "zero_points": True}, f16, (64, 1)),
    ("int4", {}, f16, (128, 1)),
    ("int4", {"group_size": 32, "zero_points": True}, f32, (32, 1)),
    ("fp8", {}, bf16, (128, 128)),
    ("fp8", {"group_size": None}, f16, (None, 1)),
    ("fp8", {"per_tensor": True}, f32, (None, None)),
    ("mxfp4", {}, bf16, (32, 1)),
]


@pytest.mark.parametrize(("format", "keywords", "dtype", "tile"), ROUNDINGS)
def test_quantize_rounds_to_the_nearest_value_of_a_tight_grid(rng, format, keywords, dtype, tile):
    (k, n), is_affine = (150, 133), "zero_points" in keywords
    given = np.stack([normal(rng, (k, n), dtype)] * 5)
    given[1], given[2, -1, -1], given[3, 0, 0] = 0, np.nan, -np.inf
    given[4, 0], given[4, 1] = jnp.finfo(dtype).max, jnp.finfo(dtype).min / 3

    def run(w):
        w = jax.vmap(lambda x: QuantizedWeight.quantize(x, format, **keywords))(w)
        return w, w.dequantize(), w.to_values()

    w, floats, (values, scales, zeros) = jax.device_get(jax.jit(run)(given))
    assert (w.shape, w.dtype, floats.dtype) == (given.shape, dtype, dtype)
    assert scales.dtype == {"fp8": f32, "mxfp4": E8M0}.get(format, dtype)
    assert (w.group_size, w.format.columns_per_scale, zeros is not None) == (*tile, is_affine)
    stacked = jax.eval_shape(lambda: QuantizedWeight.quantize(given, format, **keywords))
    assert (stacked.format, stacked.shape) == (w.format, w.shape)

    tiles = np.arange(scales[0].size).reshape(scales.shape[1:])
    tiles, x, floats = (
        for_each_value(tiles, *tile, k, n).astype(int),
        widened(given[0]),
        widened(floats),
    )
    assert not floats[1].any()
    assert_array_equal(np.isnan(floats[2:4]), [tiles == tiles[-1, -1], tiles == 0])
    assert np.isfinite(floats[4]).all()

    above, below = np.zeros((2, scales[0].size))
    np.maximum.at(above, tiles, x), np.maximum.at(below, tiles, -x)
    largest, grid = np.maximum(above, below), widened(weights.every_value(values.dtype.name))
    tight = (above + below) / (len(grid) - 1) if is_affine else largest / np.nanmax(grid)
    tight = 2 ** (np.floor(np.log2(largest)) - 2) if format == "mxfp4" else tight
    steps = widened(scales[0]).ravel()
    np.testing.assert_allclose(steps, tight, 2**-7 if dtype == bf16 else 2**-9)
    wanted = x / steps[tiles] + (zeros[0].ravel()[tiles] if is_affine else 0)
    nearest = np.nanmin(abs(wanted[..., None] - grid), -1)
    assert (abs(widened(values[0]) - wanted) <= nearest + 1e-4).all()


@pytest.mark.parametrize(("format", "spec"), [("int8", ("x", "y")), ("fp8", (None, "x"))])
def test_a_sharded_array_gives_a_weight_that_is_sharded_alike(explicit_mesh, rng, format, spec):
    def run(x):
        w = QuantizedWeight.quantize(x, format)
        return w, w.to_values()

    x, run = normal(rng, (256, 128), bf16), jax.jit(run)
    w, values = run(jax.device_put(x, jax.P(*spec)))
    assert {y.sharding.spec for y in w.stored} == {jax.P(*spec)}
    jax.tree.map(assert_array_equal, (w, values), run(x))


def test_mxfp4_rounds_ties_to_even_and_saturates():
    column = np.float32([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -7.9])[:, None]
    expected = np.array([0, 1, 1, 2, 2, 4, 4, -6])[:, None]
    assert_decodes_to(QuantizedWeight.quantize(column / 64, "mxfp4"), expected / 64)


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (0, 8, 8), (1, 1)])
@pytest.mark.parametrize("format", ["int8", "int4", "fp8", "mxfp4"])
def test_the_smallest_shapes(format, shape):
    def run(x):
        w = QuantizedWeight.quantize(x, format)
        return w, w.dequantize(), w.to_values()[0]

    assert [x.shape for x in jax.eval_shape(run, like(*shape))] == [shape] * 3


@pytest.mark.parametrize(
    ("w", "format", "keywords", "message"),
    [
        (like(8, 8), "nf4", {}, "int8.*mxfp4.*got 'nf4'"),
        (like(8, 8, dtype="int8"), "int8", {}, "use from_values"),
        (like(8), "int8", {}, "K, N"),
        (like(8, 8), "int4", {"group_size": -1}, "or None; got -1"),
        (like(8, 8), "int4", {"group_size": 32, "per_tensor": True}, "cannot go with"),
        (like(8, 8), "int4", {"zero_points": 8}, "True or False"),
        (like(8, 8), "fp8", {"group_size": 64}, "128×128"),
        (like(8, 8), "fp8", {"zero_points": True}, "only int4 and int8"),
        (like(8, 8), "mxfp4", {"group_size": None}, "each group of 32"),
    ],
)
def test_quantize_refuses(w, format, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda w: QuantizedWeight.quantize(w, format, **keywords), w)
