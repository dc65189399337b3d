"""For each operation, a function that draws a problem, runs it and compares it with float64."""

import functools
import random
from unittest import mock

import expert_layers
import fp8_checks
import jax
import jax.numpy as jnp
import losses
import numpy as np
import triangles
import weights
from checks import (
    DTYPES,
    F32_SUM,
    TF32_SUM,
    assert_close,
    assert_product,
    bf16,
    c64,
    f16,
    f32,
    normal,
    widened,
)
from fp8_checks import GRANULARITIES, RECIPES, e4m3, e5m2, quantized, real, uneven

import jax_nuvec as nv
from jax_nuvec.ops.base.settings import current_options
from jax_nuvec.ops.cross_entropy import lowering as loss_lowering
from jax_nuvec.ops.fp8.quantize.absorption import Absorption
from jax_nuvec.ops.linalg import gain, panels
from jax_nuvec.ops.linalg.primitive import by_triangle
from jax_nuvec.ops.linalg.reference import Multiply

# Approximations of 14 bits stand in for exp and tanh where the result has 16.
_SHORTCUT = 2.0**-13


class Dice(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.rng = np.random.default_rng(seed)
        self.dtype, self.multiple = self.choice(DTYPES), self.choice([1, 1, 2, 8, 8])

    def sizes(self, *largest):
        """Log-uniform, and aligned alike."""
        return [self.multiple * -(-round(x ** self.random()) // self.multiple) for x in largest]

    def normal(self, *shape, scale=1.0):
        return (scale * normal(self.rng, shape)).astype(self.dtype)

    def run(self, fn, *arrays):
        """Stores some matrices transposed, and lets `fn` see them as they were."""
        turned = [x.ndim > 1 and self.random() < 0.4 for x in arrays]

        def turn(*arrays):
            return [x.swapaxes(-1, -2) if y else x for x, y in zip(arrays, turned, strict=True)]

        print([(x.dtype.name, x.shape) for x in arrays], turned)
        return self.call(lambda *stored: fn(*turn(*stored)), *turn(*arrays))

    def call(self, fn, *arrays):
        return jax.device_get(jax.jit(fn)(*arrays))


def _sum_and_size(a, b):
    return widened(a) @ widened(b), abs(widened(a)) @ abs(widened(b))


def _function_tolerance(dtype):
    return 2 * F32_SUM + _SHORTCUT * (dtype != f32)


def matmul(dice):
    m, n, k = dice.sizes(700, 700, 3000)
    batches = dice.choice([((), ())] * 3 + [((3,), (3,)), ((), (3,)), ((2, 1), (3,))])
    a, b = dice.normal(*batches[0], m, k), dice.normal(*batches[1], k, n)
    is_tf32 = dice.dtype == f32 and dice.random() < 0.3
    product = functools.partial(
        nv.matmul,
        precision="tensorfloat32" if is_tf32 else None,
        preferred_element_type=dice.choice([None, None, f32]),
    )
    assert_product(dice.run(product, a, b), a, b, TF32_SUM if is_tf32 else F32_SUM)


def thin_matrices(dice):
    batch, n, k = dice.sizes(300, 300, 300)
    w, x = dice.normal(n, k), dice.normal(batch, k, dice.choice([2, 3, 5, 8, 12, 16, 25, 32]))
    assert_product(dice.call(functools.partial(nv.einsum, "dc,eci->edi"), w, x), w, x)


def attention_scores(dice):
    tokens, width = dice.randint(33, 600), dice.choice([22, 64, 128])
    queries, keys = dice.normal(3, tokens, width), dice.normal(3, width, tokens)
    assert_product(dice.run(nv.matmul, queries, keys), queries, keys)


def gemm(dice, sizes=None, tolerance=F32_SUM):
    m, n, k = sizes or dice.sizes(700, 700, 3000)
    a, b = dice.normal(m, k), dice.normal(k, n)
    c = dice.normal(*dice.choice([(), (n,), (m, 1), (m, n)]))
    actual = dice.run(lambda a, b, c, x: nv.gemm(a, b, c, alpha=x, beta=2), a, b, c, f32.type(0.5))
    total, size = _sum_and_size(a, b)
    assert_close(actual, total / 2 + 2 * widened(c), size / 2 + 2 * abs(widened(c)), tolerance)


def _gemm_in_one_product(dice, sizes):
    if dice.dtype != f32:
        return gemm(dice, sizes)
    with jax.default_matmul_precision("tensorfloat32"):
        return gemm(dice, sizes, TF32_SUM)


def deep_gemm(dice):
    """Large enough for stream-K on a few SMs."""
    m, n, k = dice.sizes(500, 500, 2000)
    _gemm_in_one_product(dice, (m + 128, n + 128, k + 1024))


def tall_gemm(dice):
    """With enough rows for the tiles' width to be fitted to them."""
    n, k = dice.sizes(60, 700)
    _gemm_in_one_product(dice, (dice.randint(257, 1000), 8 * n, k))


def linear(dice):
    m, n, k = dice.sizes(700, 700, 1500)
    x, w, bias = dice.normal(m, k), dice.normal(k, n, scale=k**-0.5), dice.normal(n)
    actual = dice.run(functools.partial(nv.linear, activation=jax.nn.tanh), x, w, bias)
    total, size = _sum_and_size(x, w)
    size = size + abs(widened(bias))
    assert_close(actual, np.tanh(total + widened(bias)), size, _function_tolerance(dice.dtype))


def gated_linear(dice):
    m, n, k = dice.sizes(700, 700, 1500)
    x, *weights = dice.normal(m, k), *(dice.normal(k, n, scale=k**-0.5) for _ in range(2))
    (gate, gate_size), (up, up_size) = (_sum_and_size(x, w) for w in weights)
    expected, size = gate / (1 + np.exp(-gate)) * up, gate_size * abs(up) + abs(gate) * up_size
    actual = dice.run(nv.gated_linear, x, *weights)
    assert_close(actual, expected, size, _function_tolerance(dice.dtype))


def ragged_step(dice):
    (m, n, k), groups = dice.sizes(900, 400, 400), dice.choice([1, 3, 8, 40])
    # The last share is of the rows that no group has.
    sizes = dice.rng.multinomial(m, dice.rng.dirichlet([0.5] * (groups + 1)))[:-1].astype(np.int32)
    x, w, cotangent = dice.normal(m, k), dice.normal(groups, k, n), dice.normal(m, n)

    def step(x, w, cotangent, sizes):
        return fp8_checks.step(lambda x, w: nv.ragged_dot(x, w, sizes), x, w, cotangent)

    y, x_gradient, w_gradient = dice.run(step, x, w, cotangent, sizes)
    for group, end in enumerate(np.cumsum(sizes)):
        rows = slice(end - sizes[group], end)
        assert_product(y[rows], x[rows], w[group])
        assert_product(x_gradient[rows], cotangent[rows], w[group].T)
        assert_product(w_gradient[group], x[rows].T, cotangent[rows])
    assert not y[sizes.sum() :].any()
    assert not x_gradient[sizes.sum() :].any()


def elementwise(dice):
    m, n = dice.sizes(1500, 1500)
    a, b = dice.normal(m, n), dice.normal(*dice.choice([(), (n,), (m, 1), (m, n)]))
    total, product = dice.run(nv.elementwise(lambda a, b: (a + b, a * b)), a, b)
    a, b = widened(a), widened(b)
    assert_close(total, a + b, abs(a) + abs(b))
    assert_close(product, a * b, a * b)


def row_sum(dice):
    (length,) = dice.sizes(2**19)
    x = dice.normal(*dice.sizes(2**20 // length), length)
    assert_close(dice.run(nv.row_sum, x), widened(x).sum(-1), abs(widened(x)).sum(-1))


def quantize(dice):
    x = uneven(dice.rng, (*dice.choice([(), (3,)]), *dice.sizes(700, 700)), dice.dtype)
    granularity, dtype = dice.choice(GRANULARITIES), dice.choice([e4m3, e5m2])
    actual = dice.run(lambda x: nv.fp8.quantize(x, granularity, dtype=dtype), x)
    fp8_checks.assert_same_bits(actual, quantized(x, granularity, dtype))


def scaled_matmul(dice):
    m, n, k = dice.sizes(500, 500, 1500)
    a, b = (
        quantized(uneven(dice.rng, x) / 16, dice.choice(GRANULARITIES), dice.choice([e4m3, e5m2]))
        for x in ((m, k), (n, k))
    )
    product = functools.partial(nv.fp8.scaled_matmul, preferred_element_type=dice.dtype)
    actual = dice.run(product, a[0], b[0], np.asarray(a[1]), np.asarray(b[1]))
    fp8_checks.assert_scaled_product(actual, real(*a), real(*b))


def fp8_step(dice):
    (m, n, k), recipe = dice.sizes(400, 400, 400), dice.choice(RECIPES)
    arrays = dice.normal(m, k), dice.normal(k, n), dice.normal(m, n)
    step = functools.partial(fp8_checks.step, functools.partial(nv.fp8.matmul, recipe=recipe))
    fp8_checks.assert_step(dice.run(step, *arrays), recipe, *arrays)


def _ill_scaled(dice, a, b, spreads=(0, 30, 30)):
    """Sometimes, so that the guard has work."""
    spread = dice.choice(spreads) if a.dtype in (f32, c64) else 0
    scales = np.exp2(dice.rng.integers(-spread, spread + 1, a.shape[-1])).astype(f32)
    return (a * scales).astype(a.dtype), (b / scales[:, None]).astype(b.dtype)


def ill_scaled_matmul(dice):
    m, n, k = dice.sizes(700, 700, 3000)
    a, b = _ill_scaled(dice, normal(dice.rng, (m, k)), normal(dice.rng, (k, n)))
    assert_product(dice.run(nv.matmul, a, b), a, b)


def ill_scaled_on_ampere(dice):
    """Only Ampere's plans have 3xf16 on mma, and its fallback in the fix-up kernel."""
    m, n, k = (x + 32 for x in dice.sizes(700, 700, 3000))  # so that whole tiles fall back
    a, b = _ill_scaled(dice, normal(dice.rng, (m, k)), normal(dice.rng, (k, n)), spreads=[30])
    with nv.options(target="sm_80"):
        assert_product(dice.run(nv.matmul, a, b), a, b)


def complex_gemm(dice):
    (m, n, k), dtypes = (
        dice.sizes(400, 400, 1500),
        dice.choice([(c64, c64), (f32, c64), (c64, f32)]),
    )
    a, b = _ill_scaled(dice, *map(normal, [dice.rng] * 2, [(m, k), (k, n)], dtypes))
    c, is_tf32 = normal(dice.rng, dice.choice([(), (n,), (m, 1), (m, n)]), c64), dice.random() < 0.2
    gemm = functools.partial(nv.gemm, alpha=1j, precision="tensorfloat32" if is_tf32 else None)
    actual = dice.run(lambda a, b, c: gemm(a.conj(), b, c), a, b, c)
    total, size = _sum_and_size(a.conj(), b)
    assert_close(actual, 1j * total + c, size + abs(c), TF32_SUM if is_tf32 else F32_SUM)


def gram(dice):
    (n, k), dtype = dice.sizes(700, 1500), dice.choice([dice.dtype, c64])
    x, bias = normal(dice.rng, (*dice.choice([(), (3,)]), n, k), dtype), normal(dice.rng, n, dtype)
    if dtype in (f32, c64) and dice.random() < 0.5:
        x = (x * np.exp2(-60 * abs(np.linspace(0, 1, n)[:, None] - np.linspace(0, 1, k)))).astype(
            dtype
        )
        bias *= f32.type(2.0**-70)
    total, size = _sum_and_size(x, x.conj().mT)
    actual = dice.run(lambda x, bias: nv.gemm(x, x.conj().mT, bias), x, bias)
    bias = widened(bias)
    assert_close(actual, total + bias, size + abs(bias))


def two_dtypes(dice):
    m, n, k = dice.sizes(700, 700, 3000)
    dtypes = dice.sample([f32, dice.choice([bf16, bf16, f16])], 2)
    a, b = map(normal, [dice.rng] * 2, [(m, k), (k, n)], dtypes)
    assert_product(dice.run(nv.matmul, a, b), a, b, TF32_SUM)


def gated_backward(dice):
    """Two inputs and three results, of which two may be the halves of one array."""
    (m, n, k), is_packed = dice.sizes(1500, 700, 700), dice.random() < 0.5
    m, n = m + 256, n + 128  # so that a block has tiles to take in turn
    a, b, gate, up = dice.normal(m, k), dice.normal(k, n), dice.normal(m, n), dice.normal(m, n)

    def backward(a, b, gate, up):
        total = a @ b
        halves = [total * up, total * gate]
        return *([jnp.concatenate(halves, 1)] if is_packed else halves), gate * up

    *halves, product = dice.run(nv.accelerate(backward, precision="highest"), a, b, gate, up)
    (total, size), gate, up = _sum_and_size(a, b), widened(gate), widened(up)
    # Where XLA applies the epilogue, it rounds the product first.
    tolerance = F32_SUM + float(jnp.finfo(dice.dtype).eps) / 2
    for actual, factor in zip(np.split(np.concatenate(halves, 1), 2, 1), (up, gate), strict=True):
        assert_close(actual, total * factor, size * factor, tolerance)
    assert_close(product, gate * up, gate * up)


def cross_entropy(dice):
    (tokens, features, classes), is_tied = dice.sizes(700, 300, 5000), dice.random() < 0.5
    x, w, labels = losses.draw_head(dice.rng, tokens, features, classes, dice.dtype)
    keywords = dice.choice([{}, {}, {"softcap": 3.0, "z_loss": 0.01}, {"reduction": "none"}])
    chunk = dice.choice([tokens, -(-tokens // 3)])
    step = functools.partial(losses.step, is_tied=is_tied, **keywords)
    with mock.patch.object(loss_lowering, "tokens_per_chunk", return_value=chunk):
        loss, of_x, of_w, _ = dice.call(step, x, w.T.copy() if is_tied else w, labels)
    expected = losses.in_float64(x, w, labels, **keywords)
    for actual, wanted in zip((loss, of_x, of_w.T if is_tied else of_w), expected, strict=False):
        losses.assert_within(actual, wanted)


def expert_layer(dice, **keywords):
    sizes, choices = dice.sizes(600, 300, 300), dice.choice([(1, 1), (4, 2), (8, 3), (40, 4)])
    forms = {"gate": dice.random() < 0.8, "biases": dice.choice(["", "", "ud"])}
    learned, indices = expert_layers.draw_layer(dice.rng, *sizes, *choices, dice.dtype, **forms)
    indices -= dice.choice([0, 1])
    expert_layers.assert_step_is_right(
        dice.rng, learned, indices, run=lambda step: functools.partial(dice.call, step), **keywords
    )


def fp8_expert_layer(dice):
    """Its epilogues quantise wherever they can, or nowhere."""
    saved = dice.choice([np.inf, np.inf, -np.inf])
    dice.multiple = dice.choice([80, 128]) if saved > 0 else dice.multiple
    with mock.patch.object(Absorption, "saved_microseconds", return_value=saved):
        expert_layer(dice, fp8=dice.choice(RECIPES))


def fp8_fused_step(dice):
    (m, n, k), recipe = dice.sizes(700, 700, 1500), dice.choice(RECIPES)
    x, w, addend, cotangent = (dice.normal(*y) for y in ((m, k), (k, n), (m, n), (m, n)))

    def step(x, w, addend, cotangent):
        def layer(x, w):
            return nv.fused_matmul(x, w, lambda s, y: 2 * s + y, addend, fp8=recipe)

        return fp8_checks.step(layer, x, w, cotangent)

    y, *gradients = dice.run(step, x, w, addend, cotangent)
    forward, *backward = fp8_checks.step_factors(recipe, x, w, 2 * cotangent)
    fp8_checks.assert_scaled_product(y, *forward, widened(addend), 2)
    for gradient, factors in zip(gradients, backward, strict=True):
        fp8_checks.assert_scaled_product(gradient, *factors)


def quantized_layer(dice):
    """Dense or in groups, and with or without a gate."""
    dice.multiple = dice.choice([1, 8, 8, 32])
    (m, n, k), kind = dice.sizes(600, 700, 1500), dice.choice(weights.KINDS)
    n, k = (x + dice.choice([0, 128, 128, 128]) for x in (n, k))  # Tiny weights are not decoded.
    groups, dtype = dice.choice([(), (), (1,), (5,)]), dice.choice([bf16, f16])
    x = (normal(dice.rng, (m, k)) / k**0.5).astype(dtype)
    drawn = [weights.draw(dice.rng, kind, (*groups, k, n)) for _ in range(dice.choice([1, 1, 2]))]
    owners = np.sort(dice.rng.integers(0, *groups, m)) if groups else None
    sizes = np.bincount(owners, minlength=groups[0]).astype(np.int32) if groups else None
    layer = nv.linear if len(drawn) == 1 else functools.partial(nv.gated_linear, activation=abs)
    print(kind, dtype, (m, n, k), groups, len(drawn))
    actual = dice.call(functools.partial(layer, group_sizes=sizes), x, *(w for w, _ in drawn))

    def product(x, w):
        return (x @ w)[owners, np.arange(m)] if groups else x @ w

    *gate, up = (product(widened(x), w) for _, w in drawn)
    size = np.prod([product(abs(widened(x)), abs(w)) for _, w in drawn], 0)
    tolerance = len(drawn) * (F32_SUM + float(jnp.finfo(dtype).eps) / 2)
    assert_close(actual, abs(gate[0]) * up if gate else up, size, tolerance)


def _system(dice):
    """A dtype, and the shape of a batch of diagonals. Half have several blocks."""
    (order,), dtype = dice.sizes(dice.choice([200, 1500])), dice.choice([f32, f32, c64])
    order += dice.choice([0, 128, 512]) if order < 128 else 0
    return dtype, (*dice.choice([(), (), (3,)] if order < 700 else [()]), order)


def _computed(x):
    """A copy that a kernel may overwrite."""
    return jax.lax.optimization_barrier(x)


def cholesky(dice):
    (dtype, shape), given = _system(dice), dice.choice([_computed, lambda x: x])
    a = triangles.positive_definite(dice.rng, *shape, dtype=dtype)
    a = triangles.badly_scaled(dice.rng, a, dice.choice([0, 20]))
    factor = functools.partial(nv.linalg.cholesky, symmetrize_input=False)
    triangles.assert_factors(dice.run(lambda a: factor(given(a)), triangles.only(a)), a)


def triangular_solve(dice):
    (dtype, shape), given = _system(dice), dice.choice([_computed, lambda x: x])
    kept = {x: dice.random() < 0.5 for x in ("lower", "unit_diagonal")}
    how = kept | {x: dice.random() < 0.5 for x in ("left_side", "transpose_a", "conjugate_a")}
    a = triangles.triangle(dice.rng, *shape, dtype=dtype)
    b = normal(dice.rng, (*shape, *dice.sizes(700)), dtype)
    b = b if how["left_side"] else b.mT
    solve = nv.accelerate(lambda a, b: jax.lax.linalg.triangular_solve(a, given(b), **how))
    triangles.assert_solves(dice.run(solve, triangles.only(a, **kept), b), a, b, **how)


def product_by_factor(dice):
    """As in the derivative of a large factorisation, with narrower panels."""
    (order, sides), dtype = dice.sizes(700, 700), dice.choice([f32, f32, c64])
    shape, given = (
        (*dice.choice([(), (), (3,)]), order + 128),
        dice.choice([_computed, lambda x: x]),
    )
    how = Multiply(
        current_options(), **{x: dice.random() < 0.5 for x in ("left_side", "transpose_a")}
    )
    a = np.tril(triangles.triangle(dice.rng, *shape, dtype=dtype))
    b, applied = normal(dice.rng, (*shape, sides), dtype), a.mT if how.transpose_a else a
    b = b if how.left_side else b.mT
    with (
        mock.patch.object(panels, "_LEAST_WIDTH", 16),
        mock.patch.object(gain, "why_too_small", return_value=None),
    ):
        actual = dice.run(lambda a, b: by_triangle(how, a, given(b)), a, b)
    assert_product(actual, *((applied, b) if how.left_side else (b, applied)))


FP8_OPERATIONS = quantize, scaled_matmul, fp8_step
OPERATIONS = (
    *(matmul, matmul, gemm, linear, gated_linear, ragged_step, elementwise, row_sum),
    *FP8_OPERATIONS,
)


# They take the seeds from here on, so that the sanitizers' earlier seeds keep their problems.
FIRST_SCIENCE_SEED, SCIENCE_OPERATIONS = 2000, (ill_scaled_matmul, complex_gemm, gram)
FIRST_TRAINING_SEED, TRAINING_OPERATIONS = 2500, (two_dtypes, gated_backward)
FIRST_LOSS_SEED, FIRST_EXPERTS_SEED = 2800, 2950
FIRST_LINALG_SEED, LINALG_OPERATIONS = 3050, (cholesky, triangular_solve)
FIRST_NARROW_SEED, FIRST_AWKWARD_SEED, FIRST_RARE_SEED = 3250, 3650, 3850
FIRST_TALL_SEED, SEED_COUNT = 4000, 4060
NARROW_OPERATIONS = quantized_layer, fp8_fused_step, quantized_layer, fp8_expert_layer
AWKWARD_OPERATIONS = thin_matrices, attention_scores
RARE_OPERATIONS = deep_gemm, ill_scaled_on_ampere, product_by_factor


def operation_of(seed):
    if seed >= FIRST_TALL_SEED:
        return tall_gemm
    if seed >= FIRST_RARE_SEED:
        return RARE_OPERATIONS[seed % len(RARE_OPERATIONS)]
    if seed >= FIRST_AWKWARD_SEED:
        return AWKWARD_OPERATIONS[seed % len(AWKWARD_OPERATIONS)]
    if seed >= FIRST_NARROW_SEED:
        return NARROW_OPERATIONS[seed % len(NARROW_OPERATIONS)]
    if seed >= FIRST_LINALG_SEED:
        return LINALG_OPERATIONS[seed % len(LINALG_OPERATIONS)]
    if seed >= FIRST_EXPERTS_SEED:
        return expert_layer
    if seed >= FIRST_LOSS_SEED:
        return cross_entropy
    if seed >= FIRST_TRAINING_SEED:
        return TRAINING_OPERATIONS[seed % len(TRAINING_OPERATIONS)]
    if seed >= FIRST_SCIENCE_SEED:
        return SCIENCE_OPERATIONS[seed % len(SCIENCE_OPERATIONS)]
    return OPERATIONS[seed % len(OPERATIONS)]
