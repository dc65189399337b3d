"""Random shapes that between them reach every term of the cost model."""

import itertools
import math
import random
from collections.abc import Iterator

from benchmarks.case import LAYOUTS, Case
from jax_nuvec.gemm.matrix import round_up

_DTYPES = "bf16", "bf16", "bf16", "f16", "f32", "f32", "f32", "tf32"
_BATCHED_SHARE, _BIASED_SHARE = 0.25, 0.15
# What sizes are multiples of. Each alignment of rows has its own cost.
_GRANULES = 1, 1, 8, 16, 32, 64, 128, 128
# Below this a time is mostly the launch. Above the others, timing takes long and teaches little.
_FEWEST_BYTES, _MOST_BYTES, _MOST_FLOPS = 1e5, 4e8, 3e11


def _size(generator: random.Random, largest: int) -> int:
    """Its logarithm leans to the large end, where more plans compete."""
    size = round(largest ** math.sqrt(generator.random()))
    granule = generator.choice(_GRANULES)
    return round_up(size, granule) if size > granule else size


def _any_case(generator: random.Random) -> Case:
    is_batched = generator.random() < _BATCHED_SHARE
    largest = (512, 512, 512) if is_batched else (16384, 16384, 65536)
    m, n, k = (_size(generator, size) for size in largest)
    return Case(
        *(generator.choice(_DTYPES), m, n, k, generator.choice(LAYOUTS)),
        batch=_size(generator, 65536) if is_batched else 1,
        has_bias=generator.random() < _BIASED_SHARE,
    )


def random_cases(seed: int) -> Iterator[Case]:
    """Endless."""
    for case in map(_any_case, itertools.repeat(random.Random(seed))):
        if _FEWEST_BYTES <= case.bytes_moved <= _MOST_BYTES and case.flops <= _MOST_FLOPS:
            yield case
