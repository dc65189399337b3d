"""The public functions reach the real kernels through the `emulated` fixture."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_agrees, assert_like_float64, assert_product, bf16, normals, pull_back

import jax_nuvec as nv
from emulation import plugin

pytestmark = [plugin.needs_emulator, pytest.mark.usefixtures("emulated")]


@pytest.fixture(autouse=True)
def _every_test_reaches_the_emulator():
    with (
        mock.patch.object(plugin, "run_program", wraps=plugin.run_program) as spy,
        jax.default_device(jax.devices("cpu")[0]),
    ):
        yield
    assert spy.called


def test_a_product_and_its_gradients(rng):
    def gradients(lib, a, b, cotangent):
        return lib.matmul(a, b), pull_back(lib.matmul, cotangent, a, b)

    assert_agrees(gradients, *normals(rng, (72, 40), (40, 136), (72, 136), dtype=bf16))


def test_an_epilogue(rng):
    def epilogue(total, bias):
        return jax.nn.gelu(total + bias)

    a, b, bias = normals(rng, (72, 40), (40, 136), (136,))
    actual = nv.fused_matmul(a, b, epilogue, bias)
    assert_like_float64(actual, lambda a, b, bias: epilogue(a @ b, bias), a, b, bias, terms=40)


def test_an_element_wise_kernel(rng):
    x, y = normals(rng, (37, 40), (40,))
    np.testing.assert_array_equal(nv.add(x, y), x + y)


def test_subnormal_numbers_survive_although_xla_flushes_them():
    a, b = np.full((4, 4), 2.0**-140, np.float32), np.full((4, 4), 2.0**100, np.float32)
    assert_product(nv.matmul(jnp.asarray(a), b), a, b)
