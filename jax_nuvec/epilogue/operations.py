"""The CUDA text of each element-wise JAX primitive.

Values are `f32`, `c64`, `int` or `bool`; narrower floats are held as `f32`. A template's `{0}`,
`{1}` and so on are names, so it may repeat them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

Template = str | Callable[[Sequence[str], Mapping[str, Any]], str]
"""Text, or a function of the operands' names and the primitive's parameters."""


def _ptx(instruction: str, *operands: str) -> str:
    """One f32 instruction that has no intrinsic, as a template."""
    slots = range(len(operands))
    parameters = ", ".join(f"f32 a{i}" for i in slots)
    text = f"{instruction}.f32 %0, {', '.join(f'%{i + 1}' for i in slots)};"
    inputs = ", ".join(f'"f"(a{i})' for i in slots)
    body = f'f32 r; asm("{text}" : "=f"(r) : {inputs}); return r;'
    return f"[]({parameters}) {{{{ {body} }}}}({', '.join(operands)})"


def _divide(x: str, y: str) -> str:
    """Within two ulps. The exact quotient calls a subroutine, which would serialise wgmma."""
    return _ptx("div.full", x, y)


def _integer_power(operands: Sequence[str], params: Mapping[str, Any]) -> str:
    def power(exponent: int) -> str:
        if exponent < 2:
            return operands[0] if exponent else "1.f"
        squared = f"[](f32 x) {{ return x * x; }}({power(exponent // 2)})"
        return f"({operands[0]} * {squared})" if exponent % 2 else squared

    exponent = params["y"]
    return power(exponent) if exponent >= 0 else _divide("1.f", "{0}").format(power(-exponent))


def _polynomial(operands: Sequence[str], params: Mapping[str, Any]) -> str:
    x, *coefficients, text = operands
    for coefficient in reversed(coefficients):
        text = f"fmaf({text}, {x}, {coefficient})"
    return text


def _select(operands: Sequence[str], params: Mapping[str, Any]) -> str:
    which, text, *cases = operands
    for index, case in enumerate(cases, 1):
        text = f"({which} >= {index} ? {case} : {text})"
    return text


def _round(operands: Sequence[str], params: Mapping[str, Any]) -> str:
    to_even = params["rounding_method"].name == "TO_NEAREST_EVEN"
    return f"{'rintf' if to_even else 'roundf'}({operands[0]})"


def _convert(operands: Sequence[str], params: Mapping[str, Any]) -> str:
    return {
        "float32": "f32({0})",
        "float16": "widen(narrow<f16>({0}))",
        "bfloat16": "widen(narrow<bf16>({0}))",
        # Unlike a cast, this saturates, and makes 0 of NaN.
        "int32": "__float2int_rz({0})",
        "bool": "{0} != 0",
    }[params["new_dtype"].name].format(*operands)


_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ARITHMETIC = {"add": "+", "add_any": "+", "sub": "-", "mul": "*"}
_LIBRARY = (
    "exp exp2 expm1 log log2 log1p rsqrt cbrt erf erfc"
    " sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
)

_FOR_ALL: dict[str, Template] = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _COMPARISONS.items()},
    "convert_element_type": _convert,
}
_FOR_WHOLE_NUMBERS: dict[str, Template] = {
    **_FOR_ALL,
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "select_n": _select,
}

OPERATIONS: dict[str, dict[str, Template]] = {
    "f32": {
        **_FOR_ALL,
        **{name: f"{{0}} {sign} {{1}}" for name, sign in _ARITHMETIC.items()},
        **{name: f"{name}f({{0}})" for name in _LIBRARY.split()},
        "abs": "fabsf({0})",
        "atan2": "atan2f({0}, {1})",
        "bitcast_convert_type": "__float_as_int({0})",
        "ceil": "ceilf({0})",
        "clamp": _ptx("min.NaN", _ptx("max.NaN", "{0}", "{1}"), "{2}"),
        "div": _divide("{0}", "{1}"),
        "erf_inv": "erfinvf({0})",
        "floor": "floorf({0})",
        "fma": "fmaf({0}, {1}, {2})",
        "fmuladd": "fmaf({0}, {1}, {2})",
        "integer_pow": _integer_power,
        "is_finite": "is_finite({0})",
        "logistic": _divide("1.f", "1 + expf(-{0})"),
        "max": _ptx("max.NaN", "{0}", "{1}"),
        "min": _ptx("min.NaN", "{0}", "{1}"),
        "neg": "-{0}",
        "one_minus_square": "fmaf(-{0}, {0}, 1.f)",
        "polynomial": _polynomial,
        "pow": "powf({0}, f32({1}))",
        "rem": "fmodf({0}, {1})",
        "round": _round,
        "sign": "{0} > 0 ? 1.f : {0} < 0 ? -1.f : {0}",
        "sqrt": _ptx("sqrt.approx", "{0}"),
        "square": "{0} * {0}",
    },
    "int": {
        **_FOR_WHOLE_NUMBERS,
        # Unsigned arithmetic wraps, as XLA's signed arithmetic does.
        **{name: f"int(u32({{0}}) {sign} u32({{1}}))" for name, sign in _ARITHMETIC.items()},
        "abs": "int({0} < 0 ? -u32({0}) : u32({0}))",
        "bitcast_convert_type": "__int_as_float({0})",
        "max": "{0} > {1} ? {0} : {1}",
        "min": "{0} < {1} ? {0} : {1}",
        "neg": "int(-u32({0}))",
        "not": "~{0}",
        "shift_left": "u32({1}) < 32 ? int(u32({0}) << {1}) : 0",
        "shift_right_arithmetic": "{0} >> (u32({1}) < 32 ? {1} : 31)",
        "shift_right_logical": "u32({1}) < 32 ? int(u32({0}) >> {1}) : 0",
        "sign": "({0} > 0) - ({0} < 0)",
    },
    # What `gemm` and its derivatives need.
    "c64": {name: f"{{0}} {sign} {{1}}" for name, sign in {**_ARITHMETIC, "eq": "=="}.items()},
    "bool": {**_FOR_WHOLE_NUMBERS, "not": "!{0}"},
}
"""By the type of the first operand, then by the primitive's name."""

TRANSCENDENTALS = frozenset([*_LIBRARY.split(), "atan2", "erf_inv", "logistic", "pow", "rem"])
"""Those that take many instructions."""

EXACT = frozenset(["abs", "ceil", "clamp", "floor", "max", "min", "neg", "rem", "round", "sign"])
"""Those whose result fits the dtype of their operands."""

_LOG2_E = 1.4426950408889634


def _falling_logistic(exponent: str) -> str:
    return _ptx("rcp.approx.ftz", f"1 + {_ptx('ex2.approx.ftz', exponent)}")


_LOGISTIC_OF_TWICE = _falling_logistic(f"{-2 * _LOG2_E}f * {{0}}")

APPROXIMATIONS: dict[str, Template] = {
    "exp": _ptx("ex2.approx", f"{_LOG2_E}f * {{0}}"),
    "falling_logistic": _falling_logistic("{0}"),
    # tanh.approx keeps 11 bits, which f16 would show.
    "tanh": f"fabsf({{0}}) < 0x1p-7f ? {{0}} : fmaf(2.f, {_LOGISTIC_OF_TWICE}, -1.f)",
}
"""Good to 14 bits, for formulas whose result is rounded to f16 or bf16."""
