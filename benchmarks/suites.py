"""The table of cases."""

import itertools
import math
import random
from dataclasses import replace
from typing import Any

from benchmarks.case import LAYOUTS, OURS, Case, Variant
from benchmarks.operands import DISTRIBUTIONS
from benchmarks.wide_range import WIDE_RANGE

DEFAULT_SUITES = (
    *("f32", "square", "tf32", "layers", "decode", "split-k", "odd", "batched"),
    *("fused", "fp8", "fp8-step", "ragged", "streaming"),
)

_RANDOM_SHAPES, _LARGEST_RANDOM_SIZE = 60, 16384
# The widths and hidden sizes of published transformers.
_LAYERS = (
    *((768, 3072), (896, 4864), (1024, 4096), (1152, 4304), (1536, 8960), (2048, 8192)),
    *((2560, 9728), (2880, 2880), (3584, 18944), (4096, 11008), (4096, 14336), (5120, 13824)),
)
_CUBLAS = ("cublas",)
_RECIPES = OURS, Variant("ours-row", recipe="row"), Variant("ours-block", recipe="block")


def _cube(dtype: str, size: int, layout: str = "nn", **rest: Any) -> Case:
    return Case(dtype, size, size, size, layout, **rest)


def _streaming() -> list[Case]:
    element_wise = itertools.product(("add", "exp"), ("f32", "f16", "bf16"))
    sums = ("f32", 8192, 8192), ("bf16", 8192, 8192), ("bf16", 8, 2**23), ("bf16", 2**21, 33)
    return [
        *(Case(dtype, 2**26, 1, 1, stream=name) for name, dtype in element_wise),
        *(Case(dtype, rows, 1, length, stream="row_sum") for dtype, rows, length in sums),
    ]


def _ragged() -> list[Case]:
    rows = (8, 8192, 4096, 4096), (64, 16384, 1024, 2048), (64, 512, 1024, 2048)
    return [Case("bf16", m, n, k, groups=groups) for groups, m, n, k in rows]


def _f32_data() -> list[Case]:
    main = "normal", "badly-scaled", "decaying", "gaussian-kernel", "slowly-decaying", "cholesky"
    kinds = {4096: (*DISTRIBUTIONS, *WIDE_RANGE), 2048: main}
    return [_cube("f32", size, data=data, peers=_CUBLAS) for size in kinds for data in kinds[size]]


def _accuracy() -> list[Case]:
    variants = OURS, Variant("ours-3xtf32", dtype="3xtf32")
    depths = 64, 256, 1024, 4096, 16384
    # Only a large result pays for the pass that splits the operands into f16 parts.
    results = (256, ("xla", "cublas"), (*depths, 2**17, 2**20)), (2048, _CUBLAS, depths)
    return [
        Case("f32", size, size, k, data=data, is_timed=False, variants=variants, peers=peers)
        for size, peers, own_depths in results
        for data, k in itertools.product(("normal", "positive"), own_depths)
    ]


def _invariant() -> list[Case]:
    variants = OURS, Variant("ours-invariant", {"batch_invariant": True})
    cases = [
        Case("bf16", 1, 4096, 4096),
        Case("bf16", 16, 14336, 4096),
        Case("bf16", 64, 4096, 14336),
        Case("bf16", 256, 256, 32768),
        _cube("bf16", 1024),
        _cube("bf16", 4096),
        Case("f32", 16, 4096, 4096),
        _cube("f32", 4096),
    ]
    return [replace(case, variants=variants, peers=()) for case in cases]


def _ampere() -> list[Case]:
    targets = (Variant(f"ours-{target}", {"target": target}) for target in ("sm_80", "sm_86"))
    variants = OURS, *targets
    return [_cube(dtype, 4096, variants=variants, peers=()) for dtype in ("bf16", "tf32", "f32")]


def _tiny() -> list[Case]:
    batches = {3: 2**20, 4: 2**20, 16: 2**16, 32: 2**14}
    return [
        *(_cube(dtype, size, batch=batches[size]) for dtype in ("f32", "bf16") for size in batches),
        Case("bf16", 8192, 1, 8192, "nn"),
        Case("bf16", 8192, 1, 8192, "tn"),
        Case("f32", 1, 1, 2**24),
        Case("f32", 4095, 4097, 4099),
    ]


def _any_shape(generator: random.Random) -> tuple[int, int, int, str]:
    m, n, k = (round(_LARGEST_RANDOM_SIZE ** generator.random()) for _ in range(3))
    return m, n, k, generator.choice(LAYOUTS)


def _layer_shape(generator: random.Random) -> tuple[int, int, int, str]:
    """A layer's forward product or one of its gradients, on any number of tokens."""
    tokens = round(_LARGEST_RANDOM_SIZE ** math.sqrt(generator.random()))
    width, hidden = generator.choice(_LAYERS)
    inputs, outputs = generator.choice([(width, hidden), (hidden, width), (width, width)])
    forward = tokens, outputs, inputs, "nn"
    gradients = (tokens, inputs, outputs, "nt"), (inputs, outputs, tokens, "tn")
    return generator.choice([forward, forward, *gradients])


def _random(seed: int) -> list[Case]:
    generator, dtypes = random.Random(seed), itertools.cycle(("f16", "bf16", "f32", "tf32"))
    return [
        Case(next(dtypes), *draw(generator), peers=("xla-plain",))
        for draw in (_any_shape, _layer_shape)
        for _ in range(_RANDOM_SHAPES // 2)
    ]


def suites(seed: int = 0) -> dict[str, list[Case]]:
    """`seed` picks the shapes of the random suite."""
    powers = 1024, 2048, 4096, 8192
    return {
        "f32": [
            *(_cube("f32", size) for size in powers),
            Case("f32", 8192, 3072, 768),
            Case("f32", 256, 256, 65536, "tn"),
        ],
        "square": [*(_cube("bf16", size) for size in powers), _cube("f16", 4096)],
        "tf32": [_cube("tf32", 4096), _cube("tf32", 4096, "nt")],
        "layers": [
            Case("bf16", 4096, 14336, 4096),
            Case("bf16", 4096, 4096, 14336, "nt"),
            Case("bf16", 4096, 6144, 8192, "tn"),
            Case("bf16", 8192, 2304, 768),
            Case("bf16", 512, 4096, 4096),
        ],
        "decode": [
            Case("bf16", 1, 4096, 4096),
            Case("bf16", 16, 4096, 4096),
            Case("bf16", 16, 14336, 4096),
            Case("bf16", 64, 4096, 14336),
            Case("bf16", 128, 6144, 4096),
        ],
        "split-k": [
            Case("bf16", size, size, k, has_bias=True)
            for size, k in ((128, 65536), (256, 32768), (512, 16384), (1024, 16384))
        ],
        "odd": [
            Case("bf16", 4095, 4097, 4099),
            Case("bf16", 4096, 50257, 768),
            _cube("bf16", 3000),
        ],
        "batched": [
            Case("bf16", 1024, 1024, 128, "nt", batch=64),
            _cube("bf16", 256, batch=512),
            _cube("f32", 64, batch=4096),
            _cube("f32", 8, batch=262144),
        ],
        "awkward": [
            Case("bf16", 777, 8192, 2880),
            Case("bf16", 6000, 5120, 13824),
            Case("bf16", 197, 64, 197, batch=768),
            Case("f16", 577, 577, 64, "nt", batch=256),
            Case("f16", 14395, 13490, 22, "tn"),
        ],
        "fused": [
            Case("bf16", 8192, 3072, 768, has_bias=True, fusion="gelu"),
            Case("bf16", 4096, 14336, 4096, fusion="swiglu"),
            Case("bf16", 8192, 2048, 1024, fusion="swiglu"),
        ],
        "fp8": [
            *(
                Case("fp8", m, 7168, 4096, "nt", scaling=scaling)
                for m, scaling in itertools.product((4096, 64), ("tensor", "row", "block"))
            ),
            _cube("fp8", 8192, "nt", scaling="tensor"),
        ],
        "fp8-step": [
            Case("fp8", *sizes, is_step=True, variants=_RECIPES, peers=("xla",))
            for sizes in ((8192, 14336, 4096), (4096, 4096, 4096))
        ],
        "ragged": _ragged(),
        "streaming": _streaming(),
        "ragged-step": [replace(case, is_step=True, peers=()) for case in _ragged()[:2]],
        "f32-layouts": [
            _cube("f32", size, layout, peers=_CUBLAS)
            for size, layout in itertools.product((4096, 8192), LAYOUTS[1:])
        ],
        "3xtf32": [
            _cube("3xtf32", 4096, data=data, peers=_CUBLAS)
            for data in ("normal", "one-inf", "inf-rows", "nan-rows", "huge")
        ],
        "f32-data": _f32_data(),
        "accuracy": _accuracy(),
        "sizes": [
            _cube(dtype, size)
            for dtype, size in itertools.product(("f16", "bf16", "f32"), range(1024, 8193, 1024))
        ],
        "invariant": _invariant(),
        "ampere": _ampere(),
        "tiny": _tiny(),
        "random": _random(seed),
    }
