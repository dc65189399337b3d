"""`options` and the environment variables."""

import concurrent.futures

import jax
import numpy as np
import pytest
from checks import assert_product, bf16, like, normals

import jax_nuvec as nv

LARGE = like(4096, 4096, dtype=bf16)
# Legal, and far too small for the planner to choose at this size.
TILE, OTHER_TILE = (64, 32, 64), (64, 64, 32)

pytestmark = pytest.mark.usefixtures("hopper")


def tile_of(fn=nv.matmul):
    (record,) = nv.explain(fn)(LARGE, LARGE)
    return record.tile


def test_options_nest_and_end():
    chosen = tile_of()
    with nv.options(tile=TILE):
        with nv.options(strict=False):
            assert tile_of() == TILE
        with nv.options(tile=np.array(OTHER_TILE)):
            assert tile_of() == OTHER_TILE
        with nv.options(tile=None):
            assert tile_of() == chosen
        assert tile_of() == TILE
    assert tile_of() == chosen != TILE


def test_options_end_with_an_exception():
    with pytest.raises(KeyError), nv.options(tile=TILE):
        raise KeyError
    assert tile_of() != TILE


def test_options_belong_to_a_thread():
    with nv.options(tile=TILE), concurrent.futures.ThreadPoolExecutor() as pool:
        assert pool.submit(tile_of).result() != TILE


def test_options_are_part_of_jits_cache_key():
    traces = []
    jitted = jax.jit(lambda x: traces.append(None))
    changes = [{}, {"tile": TILE}, {"split_k": 2}, {"batch_invariant": True}, {"strict": False}]
    for change in [*changes, {"target": "sm_86"}] * 2:
        with nv.options(**change):
            jitted(1.0)
    assert len(traces) == len(changes) + 1


def test_a_compiled_fall_back_is_not_reused_under_strict():
    jitted, a = jax.jit(nv.matmul), np.ones((2, 2), np.int32)
    with nv.options(strict=False):
        jitted(a, a)
    with pytest.raises(NotImplementedError, match="strict"):
        jitted(a, a)


def test_a_forced_tile_gives_the_same_product(rng):
    a, b = normals(rng, (200, 264), (264, 136), dtype=bf16)
    with nv.options(tile=TILE):
        assert_product(nv.matmul(a, b), a, b)


def test_a_tile_does_not_reach_gradients():
    loss = jax.value_and_grad(lambda a, b: nv.matmul(a, b).sum(), (0, 1))
    with nv.options(tile=TILE):
        tiles = [record.tile for record in nv.explain(loss)(LARGE, LARGE)]
    assert [tile == TILE for tile in tiles] == [True, False, False]


def test_a_tile_survives_vmap():
    with nv.options(tile=TILE):
        assert tile_of(lambda a, b: jax.vmap(nv.matmul, (0, None))(a, b)) == TILE


def test_strict_reaches_gradients_taken_outside_its_block():
    def loss(a):
        with nv.options(strict=True):
            return nv.matmul(a, a).sum()

    refusal = pytest.raises(NotImplementedError, match="strict")
    with jax.enable_x64(True), nv.options(strict=False), refusal:
        jax.jit(jax.grad(loss)).lower(like(4, 4, dtype=np.float64))


@pytest.mark.parametrize("tile", [(100, 100, 100), (1024, 1024, 64)], ids=str)
def test_an_impossible_tile_says_what_to_change(tile):
    with nv.options(tile=tile), pytest.raises(ValueError, match="NUVEC_CUDA_GEMM_TILES") as error:
        jax.jit(nv.matmul).lower(LARGE, LARGE)
    assert str(tile) in str(error.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tile", 128),
        ("tile", (128, 128)),
        ("tile", (128, 128, 0)),
        ("tile", (128.0, 128, 64)),
        ("tile", "128"),
        ("split_k", 0),
        ("split_k", 2.0),
        ("split_k", True),
        ("strict", 1),
        ("batch_invariant", None),
        ("target", "sm_75"),
        ("target", 90),
    ],
    ids=str,
)
def test_bad_values_are_named(name, value):
    with pytest.raises(ValueError, match=f"{name} must be") as error, nv.options(**{name: value}):
        pass
    assert repr(value) in str(error.value)


@pytest.mark.parametrize(
    "product", [nv.matmul, lambda a, b: nv.einsum("ij,jk", a, b)], ids=["matmul", "einsum"]
)
def test_the_environment_sets_the_default_tile(monkeypatch, product):
    chosen = tile_of(product)
    monkeypatch.setenv("NUVEC_CUDA_GEMM_TILES", "64, 32,64")
    assert tile_of(product) == TILE
    with nv.options(tile=OTHER_TILE):
        assert tile_of(product) == OTHER_TILE
    with nv.options(tile=None):
        assert tile_of(product) == chosen
    monkeypatch.setenv("NUVEC_CUDA_GEMM_TILES", "")
    assert tile_of(product) == chosen


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        *[("NUVEC_CUDA_GEMM_TILES", x) for x in ("64,64", "64x64x64", "64,0,64", "64,64,64,")],
        *[("NUVEC_CUDA_TF32", x) for x in ("yes", "2")],
    ],
)
def test_a_malformed_variable_is_an_error_even_when_overridden(monkeypatch, variable, text):
    monkeypatch.setenv(variable, text)
    with nv.options(tile=TILE), pytest.raises(ValueError, match=f"{variable} must be.*'{text}'"):
        nv.matmul(np.ones(2), np.ones(2), precision="highest")
