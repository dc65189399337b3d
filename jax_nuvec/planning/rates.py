"""The constants of the cost model, in cycles unless named otherwise."""

from types import SimpleNamespace

from jax_nuvec.planning.problem import CACHE_LINE, Matrix

CYCLES_PER_US = 1700
LOAD_LATENCY = 1100

HOPPER = SimpleNamespace(
    start_us=3.2,
    cluster_us=0.5,
    tf32x3_slowdown=1.2,
    fill_bytes_per_cycle=80,
    overlap_loss=0.1,
    step_latency=30,
    register_latency=80,
    split_latency=250,
    store_cycles=1.0,
    lane_store_cycles=6.0,
    transposed_store=0.3,
    input_cycles=2,
    guard_cycles=4,
    store_busy=0.6,
    tile_latency=300,
    multicast_share=0.7,
)
MMA = SimpleNamespace(
    start_us=2.3,
    mma_cycles=6.5,
    split_cycles=24,
    round_cycles=10,
    fetch_cycles=10,
    register_load_cycles=9,
    load_cycles=8,
    overlap_loss=0.3,
    store_cycles=3,
    run_cycles=10,
    input_cycles=4,
    lone_slowdown=1.3,
    step_latency=60,
    setup_cycles=200,
    tile_latency=500,
)
DIRECT = SimpleNamespace(
    start_us=2.0,
    line_cycles=1.0,
    fma_cycles=0.27,
    load_cycles=0.5,
    pass_cycles=3,
    shuffle_cycles=1,
    input_cycles=1,
    store_cycles=1,
    store_line_cycles=1,
    setup_cycles=12,
    overlap_loss=0.3,
    residency=1.2,
    pass_latency=900,
    lone_slowdown=4,
    tile_latency=300,
    l2_share=1.0,
)
GPU = SimpleNamespace(
    memory_bytes_per_us=2.95e6,
    l2_bytes_per_cycle=55,
    sm_bytes_per_cycle=75,
    sharpness=4,
    misaligned_bytes=24,
    narrow_row_bytes=8,
    repack_us=1.6,
    repack_bytes_per_us=2.4e6,
    split_us=2.5,
    split_bytes_per_us=2.7e6,
    column_split=0.3,
    repair_us=1.3,
    reduce_us=1.8,
    reduce_bytes_per_us=2.5e6,
)


def read_waste(operand: Matrix, lines: float, depth_bytes: int) -> float:
    """How much short or misaligned rows multiply the cost of reading a tile of the operand."""
    row_bytes = min(
        depth_bytes if operand.is_row_major else lines * operand.item_bytes, 4 * CACHE_LINE
    )
    misaligned = GPU.misaligned_bytes * (operand.alignment < min(CACHE_LINE, row_bytes))
    return 1 + (GPU.narrow_row_bytes + misaligned) / row_bytes
