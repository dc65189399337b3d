"""`explain`'s records and table."""

import jax
import numpy as np
import pytest
from checks import bf16, f32, like, normals
from jax import lax

import jax_nuvec as nv

LARGE = like(4096, 4096, dtype=bf16)

pytestmark = pytest.mark.usefixtures("hopper")


def depths(fn, *args, **kwargs):
    return [record.k for record in nv.explain(fn)(*args, **kwargs)]


def test_a_record_of_our_kernel():
    def product(a, b):
        return nv.matmul(a, b.mT, preferred_element_type=f32)

    a, b = like(3, 4096, 1024, dtype=bf16), like(3, 2048, 1024, dtype=bf16)
    (record,) = nv.explain(product)(a, b)
    assert (record.batch, record.m, record.n, record.k) == (3, 4096, 2048, 1024)
    assert (record.dtype, record.result_dtype, record.layout) == ("bfloat16", "float32", "nt")
    assert (record.kernel, record.method, record.reason) == ("wgmma", "native", None)
    assert len(record.tile) == 3


def test_a_record_of_true_f32():
    (record,) = nv.explain(nv.matmul)(like(4096, 4096), like(4096, 4096))
    assert record.method == "3xf16"
    assert record.workspace_bytes > 0


@pytest.mark.parametrize(
    ("a", "b", "reason"),
    [
        (like(5, 7, dtype=np.int32), like(7, 4, dtype=np.int32), "int32"),
        (like(5, 0), like(0, 4), "nothing to multiply"),
    ],
)
def test_a_fall_back_has_a_reason_even_under_strict(a, b, reason):
    (record,) = nv.explain(nv.matmul)(a, b)
    assert (record.m, record.n, record.k) == (5, 4, a.shape[1])
    assert (record.kernel, record.tile) == ("xla", None)
    assert reason in record.reason


def test_the_table():
    def products(a, counts):
        return nv.matmul(a, a), nv.matmul(counts, counts)

    with nv.options(tile=(128, 256, 64)):
        report = nv.explain(products)(LARGE, like(8, 8, dtype=np.int32))
    headings, _, ours, _, theirs, reason, summary = str(report).splitlines()
    assert {"kernel", "tile"} <= set(headings.split())
    assert {"4096×4096×4096", "bfloat16", "wgmma", "128×256×64"} <= set(ours.split())
    assert "xla" in theirs.split()
    assert report[1].reason in reason
    assert summary == "jax_nuvec takes >99.9% of 1.37e+11 FLOPs."


def test_the_table_gives_workspace_in_plain_digits():
    report = nv.explain(nv.matmul)(like(4096, 4096), like(4096, 4096))
    assert f"{report[0].workspace_bytes / 1e6:,.0f} MB of workspace" in str(report)


def test_a_function_without_products():
    report = nv.explain(lambda x: x + 1)(LARGE)
    assert len(report) == 0
    assert "kernel" in str(report)


def test_an_inner_jit_is_reported_for_each_call_in_order():
    inner = jax.jit(nv.matmul)

    def outer(x, w, v):
        return inner(nv.matmul(nv.matmul(inner(x, w), v), v.T), w)

    assert depths(outer, like(4, 8), like(8, 8), like(8, 16)) == [8, 8, 16, 8]


def test_products_inside_control_flow_are_reported_once():
    def looped(x, w, v):
        x = lax.fori_loop(0, 5, lambda _, x: nv.matmul(x, w), x)
        return lax.cond(x[0, 0] > 0, lambda: nv.matmul(v.T, v), lambda: w)

    assert depths(looped, like(4, 8), like(8, 8), like(16, 8)) == [8, 16]


def test_arguments_that_are_no_arrays_are_passed_as_they_are():
    def model(weights, x, *, layers, name):
        for _ in range(layers):
            x = nv.matmul(x, weights[name])
        return {"output": x, "name": name}

    assert depths(model, {"w": np.ones((8, 8))}, like(4, 8), layers=2, name="w") == [8, 8]


def test_a_product_of_closed_over_arrays_is_reported(rng):
    a, b = normals(rng, (5, 7), (7, 4))
    assert depths(lambda: nv.matmul(a, b)) == [7]


def test_explaining_does_not_disturb_later_calls():
    jitted, a = jax.jit(nv.matmul), np.ones((4, 4), f32)
    assert depths(jitted, a, a) == [4]
    np.testing.assert_array_equal(jitted(a, a), 4 * a)
    assert depths(jitted, a, a) == [4]


def test_explain_works_with_jit_disabled():
    with jax.disable_jit():
        assert depths(nv.matmul, like(5, 7), like(7, 4)) == [7]


def test_explain_needs_a_function():
    with pytest.raises(TypeError, match=r"explain\(fn\)\(\*args\); got ndarray"):
        nv.explain(np.ones(2))


def test_what_a_function_leaves_in_its_arguments_counts():
    def step(state):
        state["w"] = nv.matmul(state["w"], state["w"])

    assert len(nv.explain(step)({"w": like(8, 8)})) == 1
