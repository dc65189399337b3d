"""The sizes that cuBLASLt may refuse never reach it."""

import jax
import numpy as np
import pytest
from checks import f32, like
from fp8_checks import e4m3, fp8_hardware  # noqa: F401

import jax_nuvec as nv
from jax_nuvec.gemm.backends import cublaslt as fp8
from jax_nuvec.runtime import custom_call
from jax_nuvec.runtime.device import TARGETS

SMALLEST = pytest.mark.parametrize(
    ("a_shape", "b_shape", "a_scale", "b_scale"),
    [
        ((1, 64), (32, 64), (), ()),
        ((1, 64), (32, 64), (1, 1), (32, 1)),
        ((32, 64), (1, 64), (), ()),
        ((1, 64), (1, 64), (), ()),
        ((3, 1, 64), (3, 32, 64), (), ()),
        ((3, 1, 64), (3, 32, 64), (3, 1, 1), (3, 32, 1)),
    ],
)


@SMALLEST
def test_no_size_is_1(monkeypatch, a_shape, b_shape, a_scale, b_scale):
    problems, run_program = [], custom_call.run_program

    def watch(target, program, *rest):
        problems.extend(step.problem for step in program.steps)
        return run_program(target, program, *rest)

    monkeypatch.setattr(custom_call, "run_program", watch)
    operands = (
        like(*a_shape, dtype=e4m3),
        like(*b_shape, dtype=e4m3),
        like(*a_scale),
        like(*b_scale),
    )
    # On Hopper our own kernel takes these sizes.
    with nv.options(target="sm_89"):
        jax.jit(nv.fp8.scaled_matmul).trace(*operands).lower(lowering_platforms=("cuda",))
    (problem,) = problems
    assert min(problem.m, problem.n, problem.k) > 1


@SMALLEST
@pytest.mark.usefixtures("fp8_hardware")
def test_a_padded_vector_is_right(rng, a_shape, b_shape, a_scale, b_scale):
    """Small integers and powers of two keep every step exact."""
    a, b = (rng.integers(-2, 3, shape) for shape in (a_shape, b_shape))
    scales = [np.asarray(2.0 ** rng.integers(0, 3, shape), f32) for shape in (a_scale, b_scale)]
    product = (a * scales[0]) @ (b * scales[1]).swapaxes(-1, -2)
    c = rng.integers(-9, 9, product.shape).astype(f32)
    operands = a.astype(e4m3), b.astype(e4m3), *scales, c
    result = nv.fp8.scaled_matmul(*operands, preferred_element_type=f32)
    np.testing.assert_array_equal(result, product + c)


@pytest.mark.usefixtures("hopper")
def test_a_size_past_cublaslts_is_left_to_xla_with_the_reason():
    operands = like(2**31, 16, dtype=e4m3), like(16, 16, dtype=e4m3)
    (record,) = nv.explain(nv.fp8.scaled_matmul)(*operands, 1.0, 1.0)
    assert (record.kernel, "M is 2,147,483,648" in record.reason) == ("xla", True)


@pytest.mark.parametrize("axis", "MNK")
def test_a_size_that_is_padded_to_2_to_the_31_is_refused(axis):
    def plan(size):
        sizes = 1, *(size if name == axis else 16 for name in "MNK")
        scale = 1, 1, 1
        return fp8.plan_scaled_product(sizes, scale, scale, TARGETS["sm_90"], batch_invariant=False)

    assert getattr(plan(2**31 - 16), axis.lower()) == 2**31 - 16
    with pytest.raises(ValueError, match=f"cuBLASLt takes sizes up to .* {axis} is 2,147,483,633"):
        plan(2**31 - 15)
