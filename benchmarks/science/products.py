"""The jobs that are one product: large, complex, symmetric, or of decaying matrices."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_nuvec as nv
from benchmarks.case import DTYPES, Case
from benchmarks.jobs.job import Job
from benchmarks.operands import Operands, drawer

_COMPLEX = jnp.complex64


def _job(
    name: str,
    case: Case,
    draw: Callable[[int], Operands],
    factors: Callable[..., tuple[Any, Any]] = lambda a, b: (a, b),
) -> Job:
    sizes = f"{case.batch} × " * (case.batch > 1) + f"{case.m}x{case.n}x{case.k}"
    return Job(
        f"{name} {sizes}",
        draw,
        plain=lambda *operands: jnp.matmul(*factors(*operands)),
        ours=lambda *operands: nv.matmul(*factors(*operands)),
        precision="highest" if case.dtype == "f32" else "default",
        case=case,
        factors=factors,
    )


def _normal(case: Case, *dtypes: Any) -> Callable[[int], Operands]:
    """Draws a, and b if it has a dtype."""
    batch = (case.batch,) * (case.batch > 1)
    shapes = (*batch, case.m, case.k), (*batch, case.k, case.n)

    def draw(seed: int) -> Operands:
        keys = jax.random.split(jax.random.key(seed, impl="rbg"))
        # JAX's own bf16 values are drawn from too few bits to have a mean of zero.
        wide = (jnp.promote_types(dtype, jnp.float32) for dtype in dtypes)
        return tuple(map(jnp.astype, map(jax.random.normal, keys, shapes, wide), dtypes))

    return jax.jit(draw)


def _complex(case: Case) -> Job:
    return _job("c64", case, _normal(case, _COMPLEX, _COMPLEX))


def _gram(case: Case) -> Job:
    draw = _normal(case, DTYPES[case.dtype])
    return _job(f"{case.dtype} x @ x.T", case, draw, lambda x: (x, x.T))


def _decaying(case: Case) -> Job:
    return _job(f"f32 {case.data}", case, drawer(case))


def jobs(shrink: int) -> list[Job]:
    def sized(dtype: str, m: int, n: int, k: int, **rest: Any) -> Case:
        return Case(dtype, m, n, k, **rest).shrunk(shrink)

    def cube(size: int, dtype: str = "f32", **rest: Any) -> Case:
        return sized(dtype, size, size, size, **rest)

    large = cube(4096)
    both_complex = _normal(large, _COMPLEX, _COMPLEX)
    return [
        *(_job("f32", x, _normal(x, jnp.float32, jnp.float32)) for x in (large, cube(8192))),
        _complex(cube(1024)),
        _job("c64", large, both_complex),
        _job("c64 in tf32", cube(4096, "tf32"), both_complex),
        _job("c64 a.conj().T @ b", large, both_complex, lambda a, b: (a.conj().T, b)),
        _job("f32 @ c64", large, _normal(large, jnp.float32, _COMPLEX)),
        _job("c64 @ f32", large, _normal(large, _COMPLEX, jnp.float32)),
        _job("c64 x @ x.conj().T", large, _normal(large, _COMPLEX), lambda x: (x, x.conj().T)),
        _complex(cube(16, batch=4096)),
        _complex(cube(128, batch=256)),
        _complex(sized("f32", 8192, 1, 8192)),
        _gram(sized("f32", 4096, 4096, 16384)),
        _gram(sized("bf16", 4096, 4096, 14336)),
        _gram(sized("f32", 512, 512, 2**20)),
        _decaying(cube(4096, data="decaying")),
        _decaying(cube(4096, data="gaussian-kernel")),
    ]
