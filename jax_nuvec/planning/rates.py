"""The constants of the cost model, in SM cycles unless their names say otherwise.

Each starts from what the hardware can do, and is then fitted to measured times of many plans on
random shapes (`docs/tuning.md`). Other cards use the same constants with their own number of SMs.
"""

CYCLES_PER_US = 1700


class Gpu:
    memory_bytes_per_us = 2.88e6
    l2_bytes_per_cycle = 41.9  # for each SM, when all of them read
    sm_bytes_per_cycle = 220.0  # for one SM alone
    load_latency = 1060.0
    # How closely a time follows the largest of its limits.
    sharpness = 2.67
    # The share of a short last wave that comes back, as clock speed and bandwidth for the rest.
    tail_refund = 0.0425
    # What each row of a tile costs on top of its bytes: if it is short, and by where it starts.
    row_bytes = 19.8
    row_bytes_at_64 = 15.9
    row_bytes_at_32 = 48.7
    row_bytes_below_32 = 79.2
    memory_row_bytes = 2.24


class Passes:
    """The kernels around the product."""

    repack_us = 1.2
    repack_bytes_per_us = 2.99e6
    split_us = 2.86
    split_bytes_per_us = 3.2e6
    column_split_slowdown = 0.851
    second_operand_us = 0.81
    repair_us = 2.93
    reduce_us = 0.593
    reduce_bytes_per_us = 1.74e6


class Hopper:
    start_us = 3.31
    cluster_us = 0.427
    tf32x3_slowdown = 0.955
    f16x3_slowdown = 1.0
    fill_bytes_per_cycle = 93.4
    overlap_loss = 0.1
    # For each step.
    step_latency = 20.1
    register_latency = 72.9
    split_cycles = 278.0
    split_latency = 199.0
    # For each byte of a row of results.
    store_cycles = 2.04
    lane_store_cycles = 6.97
    transposed_slowdown = 0.442
    # For each column of results.
    input_cycles = 2.0
    guard_cycles = 4.54
    store_share = 0.713  # of those cycles, what keeps the rest of the SM waiting
    tile_latency = 656.0
    # What reading B costs beside reading A: when two blocks share it, and when neighbours read it.
    multicast_share = 0.331
    neighbour_share = 0.655


class Mma:
    start_us = 1.42
    # For each instruction of a warp.
    mma_cycles = 5.52
    fetch_cycles = 14.9
    split_cycles = 22.1
    round_cycles = 11.0
    load_cycles = 12.7
    register_load_cycles = 23.7
    overlap_loss = 0.509
    # For each result of a thread.
    store_cycles = 15.7
    run_cycles = 16.5
    input_cycles = 4.0
    lone_slowdown = 1.27
    step_latency = 27.6
    setup_cycles = 67.0
    tile_latency = 915.0
    l2_share = 0.727


class Direct:
    start_us = 1.2
    # For each instruction of a warp.
    line_cycles = 0.179
    fma_cycles = 0.322
    load_cycles = 0.43
    shuffle_cycles = 0.467
    input_cycles = 1.0
    store_cycles = 0.526
    store_line_cycles = 1.55
    gapped_store_cycles = 2.32
    pass_cycles = 2.45
    setup_cycles = 1.4
    overlap_loss = 1.59
    residency = 1.2  # the compiler needs fewer registers than estimated
    lone_slowdown = 6.94
    pass_latency = 898.0
    barrier_latency = 0.823  # for each sum that passes through shared memory
    tile_latency = 74.0
    l2_share = 0.9
