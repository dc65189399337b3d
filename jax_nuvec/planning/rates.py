"""The constants of the cost model, in SM cycles unless their names say otherwise.

Each starts from what the hardware can do, and is then fitted to measured times of many plans on
random shapes (`docs/tuning.md`). Other cards use the same constants with their own number of SMs.
"""

CYCLES_PER_US = 1700


class Gpu:
    memory_bytes_per_us = 2.89e6
    l2_bytes_per_cycle = 42.0  # for each SM, when all of them read
    sm_bytes_per_cycle = 328.0  # for one SM alone
    load_latency = 1060.0
    # How closely a time follows the largest of its limits.
    sharpness = 2.54
    # The share of a short last wave that comes back, as clock speed and bandwidth for the rest.
    tail_refund = 0.0404
    # What each row of a tile costs on top of its bytes: if it is short, and by where it starts.
    row_bytes = 30.6
    row_bytes_at_64 = 20.0
    row_bytes_at_32 = 32.9
    row_bytes_below_32 = 68.7
    memory_row_bytes = 0.772


class Passes:
    """The kernels around the product."""

    repack_us = 1.17
    repack_bytes_per_us = 3.11e6
    split_us = 3.12
    split_bytes_per_us = 4.6e6
    column_split_slowdown = 1.7
    second_operand_us = 1.04
    repair_us = 3.07
    reduce_us = 0.661
    reduce_bytes_per_us = 1.88e6


class Hopper:
    start_us = 3.3
    cluster_us = 0.28
    tf32x3_slowdown = 0.993
    f16x3_slowdown = 1.02
    fill_bytes_per_cycle = 84.9
    overlap_loss = 0.074
    # For each step.
    step_latency = 17.0
    register_latency = 62.7
    split_cycles = 283.0
    split_latency = 238.0
    # For each byte of a row of results.
    store_cycles = 2.04
    lane_store_cycles = 5.9
    transposed_slowdown = 0.466
    # For each column of results.
    input_cycles = 2.0
    guard_cycles = 3.79
    store_share = 0.719  # of those cycles, what keeps the rest of the SM waiting
    tile_latency = 626.0
    # What reading B costs beside reading A: when two blocks share it, and when neighbours read it.
    multicast_share = 0.334
    neighbour_share = 0.645


class Mma:
    start_us = 1.55
    # For each instruction of a warp.
    mma_cycles = 4.98
    fetch_cycles = 12.7
    split_cycles = 22.9
    round_cycles = 10.5
    load_cycles = 15.3
    register_load_cycles = 25.8
    overlap_loss = 0.681
    # For each result of a thread.
    store_cycles = 15.4
    run_cycles = 10.7
    input_cycles = 4.0
    lone_slowdown = 1.22
    step_latency = 23.1
    setup_cycles = 70.5
    tile_latency = 692.0
    l2_share = 0.627


class Direct:
    start_us = 1.19
    # For each instruction of a warp.
    line_cycles = 0.113
    fma_cycles = 0.329
    load_cycles = 0.738
    shuffle_cycles = 0.492
    input_cycles = 1.0
    store_cycles = 0.412
    store_line_cycles = 1.35
    gapped_store_cycles = 2.52
    pass_cycles = 1.88
    setup_cycles = 1.05
    overlap_loss = 1.07
    residency = 1.2  # the compiler needs fewer registers than estimated
    lone_slowdown = 7.21
    pass_latency = 890.0
    barrier_latency = 0.5  # for each sum that passes through shared memory
    tile_latency = 115.0
    l2_share = 0.842
