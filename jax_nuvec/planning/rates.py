"""The constants of the cost model, in SM cycles unless their names say otherwise.

Each starts from what the hardware can do, and is then fitted to measured times of many plans on
random shapes (`docs/tuning.md`). Other cards use the same constants with their own number of SMs.
"""

CYCLES_PER_US = 1700


class Gpu:
    memory_bytes_per_us = 3.02e6
    l2_bytes_per_cycle = 42.8  # for each SM, when all of them read
    sm_bytes_per_cycle = 181.0  # for one SM alone
    load_latency = 948.0
    # How closely a time follows the largest of its limits.
    sharpness = 2.01
    # The share of a short last wave that comes back, as clock speed and bandwidth for the rest.
    tail_refund = 0.0466
    # What each row of a tile costs on top of its bytes: if it is short, and by where it starts.
    row_bytes = 12.0
    row_bytes_at_64 = 14.3
    row_bytes_at_32 = 70.1
    row_bytes_below_32 = 69.3
    memory_row_bytes = 4.84


class Passes:
    """The kernels around the product."""

    repack_us = 0.872
    repack_bytes_per_us = 5.59e6
    split_us = 3.91
    split_bytes_per_us = 2.34e6
    column_split_slowdown = 0.626
    second_operand_us = 0.5
    repair_us = 2.25
    reduce_us = 0.609
    reduce_bytes_per_us = 1.44e6


class Hopper:
    start_us = 3.36
    cluster_us = 0.467
    pair_us = 1.0
    tf32x3_slowdown = 1.35
    f16x3_slowdown = 0.859
    fill_bytes_per_cycle = 82.1
    overlap_loss = 0.127
    # For each step.
    step_latency = 19.3
    register_latency = 57.9
    split_latency = 104.0
    # For each byte of a row of results.
    store_cycles = 1.96
    lane_store_cycles = 6.34
    transposed_slowdown = 0.485
    # For each column of results.
    input_cycles = 2.0
    guard_cycles = 4.69
    store_share = 0.615  # of those cycles, what keeps the rest of the SM waiting
    tile_latency = 681.0
    # What reading B costs beside reading A: when two blocks share it, and when neighbours read it.
    multicast_share = 0.333
    neighbour_share = 0.612


class Mma:
    start_us = 1.21
    # For each instruction of a warp.
    mma_cycles = 7.12
    fetch_cycles = 13.9
    split_cycles = 26.1
    round_cycles = 9.21
    load_cycles = 9.81
    register_load_cycles = 22.4
    overlap_loss = 0.438
    # For each result of a thread.
    store_cycles = 15.6
    run_cycles = 20.8
    input_cycles = 4.0
    lone_slowdown = 1.43
    step_latency = 27.2
    setup_cycles = 73.6
    tile_latency = 1580.0
    l2_share = 0.798


class Direct:
    start_us = 1.31
    # For each instruction of a warp.
    line_cycles = 0.253
    fma_cycles = 0.309
    load_cycles = 0.487
    shuffle_cycles = 0.574
    input_cycles = 1.0
    store_cycles = 0.631
    store_line_cycles = 1.72
    gapped_store_cycles = 2.0
    pass_cycles = 2.47
    setup_cycles = 1.63
    overlap_loss = 1.96
    residency = 1.2  # the compiler needs fewer registers than estimated
    lone_slowdown = 7.41
    pass_latency = 743.0
    barrier_latency = 0.967  # for each sum that passes through shared memory
    tile_latency = 67.9
    l2_share = 0.894
