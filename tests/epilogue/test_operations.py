"""The CUDA text of every translated primitive agrees with JAX, on the CPU and in a kernel."""

import functools
import inspect
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import bf16, f16, f32, like
from host_cuda import compile_expressions
from jax import lax
from problems import make_problem, plan_for, with_outputs

import jax_nuvec as nv
from jax_nuvec.epilogue.expression import cuda_expression
from jax_nuvec.epilogue.formula import CUDA_TYPES, Argument, Operation
from jax_nuvec.epilogue.operations import OPERATIONS
from jax_nuvec.epilogue.translation import Translation
from jax_nuvec.gemm.program import gemm_program
from jax_nuvec.runtime.device import TARGETS
from jax_nuvec.runtime.nvrtc import compile_kernel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="kernels are built only on Linux")


def bits(x):
    return lax.bitcast_convert_type(x.astype(f32), jnp.int32)


def on_integers(function, arity):
    """Folds the result into the 24 bits that f32 can show."""

    def show(n):
        return ((n ^ n >> 8) & 0xFFFFFF).astype(f32)

    if arity == 1:
        return lambda x: show(function(bits(x)))
    return lambda x, y: show(function(bits(x), bits(y)))


def unary(function):
    return lambda x: function(x)


def binary(function):
    return lambda x, y: function(x, y)


def from_lax(names, wrap):
    return {name: wrap(getattr(lax, name)) for name in names.split() if hasattr(lax, name)}


COMPARISONS = "eq ne lt le gt ge"
BITWISE = "bitwise_and bitwise_or bitwise_xor"
EXACT = {
    **from_lax("abs neg sign floor ceil round is_finite stop_gradient", unary),
    **from_lax(f"max min rem {COMPARISONS}", binary),
    "round to even": lambda x: jnp.round(x),
    "clamp": lambda x, y, z: lax.clamp(x, y, z),
    "where": lambda x, y, z: jnp.where(x > 0, y, z),
    "select of three": lambda x, y, z: lax.select_n((x > 0) + (x > 1).astype(jnp.int32), x, y, z),
    "copysign": lambda x, y: jnp.copysign(x, jnp.nan_to_num(y)),
    "constants": lambda x: jnp.where(x > 1, np.inf, jnp.where(x > 0, -0.0, np.nan)),
    "to f16": lambda x: x.astype(f16),
    "to bf16": lambda x: x.astype(bf16),
    "to int32": lambda x: x.astype(jnp.int32),
    "to bool": lambda x: x.astype(bool),
    "from bits": lambda x: lax.bitcast_convert_type(bits(x) & -4096, f32),
    "bool not": lambda x: ~(x > 0),
    "int to bool": lambda x: bits(x).astype(bool),
    "int select": lambda x, y: lax.select_n((x > 0).astype(jnp.int32), x, y),
    **{
        f"bool {name}": lambda x, y, f=f: f(x > 0, y > 0)
        for name, f in from_lax(f"{BITWISE} {COMPARISONS}", binary).items()
    },
    **{
        f"int {name}": on_integers(f, 1)
        for name, f in from_lax("abs neg sign bitwise_not", unary).items()
    },
    **{
        f"int {name}": on_integers(lambda x, y, f=f: f(x, y).astype(jnp.int32), 2)
        for name, f in from_lax(f"add sub mul max min {BITWISE} {COMPARISONS}", binary).items()
    },
    **{
        name: on_integers(lambda x, y, f=f: f(x, (y & 63) - 8), 2)
        for name, f in from_lax(
            "shift_left shift_right_arithmetic shift_right_logical", binary
        ).items()
    },
}
ROUNDED = {
    **from_lax("exp exp2 expm1 log log2 log1p sqrt rsqrt cbrt square logistic erf erfc", unary),
    **from_lax("erf_inv sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", unary),
    **from_lax("one_minus_square", unary),
    **from_lax("add sub mul div pow atan2", binary),
    **from_lax("fma fmuladd", lambda f: lambda x, y, z: f(x, y, z)),
    **from_lax("polynomial", lambda f: lambda x: f(abs(x), [0.5, 1.5, 2.0])),
    **{f"power {y}": unary(functools.partial(lax.integer_pow, y=y)) for y in (-3, -1, 2, 3, 6)},
    "add_any": lambda x, y: jax.jvp(lambda z: z * z, [x], [y])[1],
}
NAMES = (
    "relu relu6 sigmoid softplus sparse_plus sparse_sigmoid soft_sign silu mish log_sigmoid"
    " leaky_relu hard_sigmoid hard_silu hard_tanh elu celu selu gelu squareplus tanh"
)
ACTIVATIONS = {
    **{f"nn.{name}": unary(getattr(jax.nn, name)) for name in NAMES.split()},
    "nn.gelu, exact": lambda x: jax.nn.gelu(x, approximate=False),
    "slope of tanh": lambda x: jax.jvp(jnp.tanh, [x], [jnp.ones_like(x)])[1],
}
CASES = EXACT | ROUNDED | ACTIVATIONS
APPROXIMATED = "exp", "logistic", "tanh", "slope of tanh", "nn.gelu", "nn.silu"
SPECIAL = 0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 0.5, -1.5, 2.5, 2.0, 1e10, -1e10, 1e-10


def arity(function):
    return sum(x.default is x.empty for x in inspect.signature(function).parameters.values())


def epilogue_for(name):
    """Under jit, even its work on integers goes into the kernel."""
    return jax.jit(lambda total, *operands: CASES[name](*operands).astype(f32))


@functools.cache
def translation_of(name):
    types = [like(1, 4)] * (1 + arity(CASES[name]))
    return Translation(jax.make_jaxpr(epilogue_for(name))(*types))


def samples(name):
    """Every combination of special values, then random ones of many sizes."""
    rng, count = np.random.default_rng(0), arity(CASES[name])
    special = np.transpose(list(itertools.product(SPECIAL, repeat=count)))
    random = rng.standard_normal((count, 4000)) * 2.0 ** rng.integers(-12, 5, (count, 4000))
    return list(np.hstack([special, random]).astype(f32))


@pytest.fixture(scope="module")
def on_host():
    keys = [*((name, False) for name in CASES), *((name, True) for name in APPROXIMATED)]
    texts = [cuda_expression(translation_of(name).formulas[0], approximate=x) for name, x in keys]
    functions = dict(zip(keys, compile_expressions(texts), strict=True))

    def run(name, operands, dtype):
        # The formula numbers its inputs in the order in which it meets them.
        order = translation_of(name).inputs(
            *(np.full((1, 4), i, f32) for i in range(len(operands)))
        )
        with np.errstate(over="ignore"):
            inputs = (operands[int(x[0, 0])] for x in order)
            return functions[name, dtype != f32](*inputs).astype(dtype)

    return run


def in_kernel(name, operands, dtype):
    a, b = np.zeros((1, 8), dtype), np.zeros((8, operands[0].size), dtype)
    rows = (x[None] for x in operands)
    result = nv.fused_matmul(a, b, epilogue_for(name), *rows, preferred_element_type=dtype)
    return np.asarray(result)[0]


@pytest.fixture(params=["host", pytest.param("kernel", marks=pytest.mark.gpu)])
def run(request):
    return request.getfixturevalue("on_host") if request.param == "host" else in_kernel


def in_jax(name, operands, dtype):
    with jax.enable_x64(dtype == np.float64), jax.default_device(jax.devices("cpu")[0]):
        return np.asarray(jax.jit(CASES[name])(*(x.astype(dtype) for x in operands))).astype(dtype)


def assert_same_zeros(actual, expected):
    zeros = (actual == 0) & (expected == 0)
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


def assert_near(actual, name, operands, relative):
    """An activation may also lose f32's bits where it subtracts two numbers of its input's size."""
    exact, tiny = in_jax(name, operands, np.float64), float(jnp.finfo(actual.dtype).tiny)
    with np.errstate(all="ignore"):
        rounded, actual = exact.astype(actual.dtype).astype(np.float64), actual.astype(np.float64)
        cancelled = 2.0**-22 * (1 + np.fmin(abs(operands[0]), 16)) * (name in ACTIVATIONS)
        is_near = abs(actual - exact) <= relative * abs(exact) + cancelled + tiny
    is_right = np.where(np.isfinite(rounded), is_near, actual == rounded)
    wrong = ~(is_right | (np.isnan(actual) & np.isnan(exact)))
    assert not wrong.any(), ([x[wrong][:5] for x in operands], actual[wrong][:5], exact[wrong][:5])
    assert_same_zeros(actual, exact)


@pytest.mark.parametrize("name", EXACT)
def test_exact_operations(run, name):
    operands = samples(name)
    actual, expected = run(name, operands, f32), in_jax(name, operands, f32)
    np.testing.assert_array_equal(actual, expected)
    assert_same_zeros(actual, expected)


@pytest.mark.parametrize("name", ROUNDED | ACTIVATIONS)
def test_rounded_operations(run, name):
    operands = samples(name)
    assert_near(run(name, operands, f32), name, operands, 2.0**-21)


@pytest.mark.parametrize("dtype", [f16, bf16], ids=str)
@pytest.mark.parametrize("name", APPROXIMATED)
def test_approximations_do_not_show_in_16_bits(run, name, dtype):
    operands = samples(name)
    assert_near(run(name, operands, dtype), name, operands, jnp.finfo(dtype).eps / 2 + 2.0**-14)


COMPLEX = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "eq": np.equal}


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_operations(name):
    """Small whole numbers make every result exact, and some operands equal."""
    x0, x1, x2 = np.transpose(list(itertools.product([-3, 0, 2, 5], repeat=3))).astype(f32)
    expected = COMPLEX[name](x0 + 1j * x1, x2 + 1j * x0)
    operation = Operation(getattr(lax, f"{name}_p"), (0, 1), (), expected.dtype)
    text = cuda_expression((Argument(0), Argument(1), operation), wide="c64")
    text = f"c64{{f32({text}), 0}}" if expected.dtype == bool else text
    call = f"[](c64 sum, c64 x0) {{ return {text}; }}(c64{{x0, x1}}, c64{{x2, x0}})"
    real, imaginary = compile_expressions([f"{call}.re", f"{call}.im"])
    np.testing.assert_array_equal(real(x0, x1, x2) + 1j * imaginary(x0, x1, x2), expected)


def test_every_entry_of_the_table_has_a_case():
    covered = {("c64", name) for name in COMPLEX}
    for formula in (translation_of(name).formulas[0] for name in CASES):
        types = [CUDA_TYPES[getattr(step, "dtype", f32).name] for step in formula]
        operations = (step for step in formula if isinstance(step, Operation))
        covered |= {(types[step.operands[0]], step.primitive.name) for step in operations}
    listed = {(kind, name) for kind, table in OPERATIONS.items() for name in table}
    assert {name for kind, name in listed - covered if hasattr(lax, f"{name}_p")} == set()


@pytest.mark.parametrize("approximate", [False, True])
def test_nvrtc_compiles_every_case_without_serialising_wgmma(approximate):
    names = APPROXIMATED if approximate else EXACT | ROUNDED
    texts = (cuda_expression(translation_of(x).formulas[0], approximate=approximate) for x in names)
    epilogue = (
        f"[](f32 x0, f32 x1, f32 x2) {{ return {' + '.join(texts)}; }}(sum, sum * 3, sum - 1)"
    )
    problem, device = with_outputs(make_problem("bf16", 64, 16, 64), epilogue), TARGETS["sm_90"]
    plan = plan_for(problem, device, "wgmma", "native", (64, 16, 64))
    (kernel,) = gemm_program(plan, device).kernels
    assert "C75" not in compile_kernel(kernel).log
