// Solves x @ triangle.T = given by forward substitution, for a lower triangle of `shape.n` rows, at
// most ORDER. Negative strides make an upper triangle a lower one.
//
// A block takes TILE_M right-hand sides. LANES lanes hold the unknowns of SIDES of them in turn,
// and pass each unknown around by a shuffle once it is final.
#include "impls/diagonal_block.cuh"

#include "generated/arguments.cuh"

constexpr int SLOTS = ORDER / LANES, SIDES = TILE_M * LANES / THREADS;

// Multiplies a value on the diagonal into a real one. The larger part scales it first, since its
// squared modulus could overflow or underflow.
inline f32 phase_of(f32) { return 1; }
inline c64 phase_of(c64 x) {
  const f32 larger = fmaxf(fabsf(x.re), fabsf(x.im));
  return {x.re / larger, -x.im / larger};
}

inline f32 times(f32 x, f32 y) { return x * y; }
inline c64 times(c64 x, c64 y) { return minus_product(c64{}, {-x.re, -x.im}, y); }

// A Cholesky factor's diagonal is real and far from subnormal, so it needs no multiplier.
struct alignas(16) Pivot {
  Divisor divisor;
  Element multiplier;

  static Pivot of(Element value) {
    Element multiplier = IS_FACTOR ? Element{1} : phase_of(value);
    if (fabsf(real_part(times(value, multiplier))) < 0x1p-126f)
      multiplier = times(multiplier, Element{0x1p24f});
    const f32 real = real_part(times(value, multiplier));
    return {{real, 1 / real}, multiplier};
  }
  Element divide(Element x) const { return divisor.divide(IS_FACTOR ? x : times(x, multiplier)); }
};

struct Shared {
  Pivot pivots[ORDER];
  SharedTile<ORDER> columns;  // of the triangle
  SharedTile<TILE_M> sides;

  Element entry(int row, int column) const {
    return CONJUGATED ? conjugate(columns.at[column][row]) : columns.at[column][row];
  }
};

inline void substitute(Shared& shared, int order) {
  const int lane = threadIdx.x % LANES, first_side = threadIdx.x / LANES * SIDES;
  Element x[SLOTS][SIDES];
  const auto for_each_held = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < SLOTS * SIDES; ++i)
      visit(x[i / SIDES][i % SIDES],
            shared.sides.at[first_side + i % SIDES][i / SIDES * LANES + lane]);
  };
  for_each_held([](Element& held, const Element& stored) { held = stored; });
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
#pragma unroll 1
    for (int owner = 0; owner < min(LANES, order - slot * LANES); ++owner) {
      const int column = slot * LANES + owner;
      Element entries[SLOTS], solved[SIDES];
#pragma unroll
      for (int later = slot; later < SLOTS; ++later)
        entries[later] = shared.entry(later * LANES + lane, column);
      const Pivot pivot = UNIT_DIAGONAL ? Pivot{} : shared.pivots[column];
#pragma unroll
      for (int side = 0; side < SIDES; ++side) solved[side] = shuffle<LANES>(x[slot][side], owner);
#pragma unroll
      for (int side = 0; side < SIDES; ++side) {
        if constexpr (!UNIT_DIAGONAL) solved[side] = pivot.divide(solved[side]);
        // A zero above the diagonal would turn an infinite unknown into NaN in the earlier ones.
        if (lane > owner) x[slot][side] = minus_product(x[slot][side], entries[slot], solved[side]);
        if (lane == owner) x[slot][side] = solved[side];
#pragma unroll
        for (int later = slot + 1; later < SLOTS; ++later)
          x[later][side] = minus_product(x[later][side], entries[later], solved[side]);
      }
    }
  }
  for_each_held([](const Element& held, Element& stored) { stored = held; });
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    KERNEL_NAME(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(16) char memory[];
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Tile tile = args.schedule.tile_by_rows<TILE_M, ORDER>(args.shape, blockIdx.x);
  const int order = args.shape.n, sides = min(Index(args.shape.m) - tile.row, Index(TILE_M));
  const auto is_inside = [&](int side, int unknown) { return side < sides && unknown < order; };
  const GridDependency dependency;

  shared.columns.load<!TRIANGLE_ROW_MAJOR>(
      args.triangle.origin(tile.batch), args.triangle.column_stride, args.triangle.row_stride,
      [&](int column, int row) { return column + UNIT_DIAGONAL <= row && row < order; });
  shared.sides.load<GIVEN_ROW_MAJOR>(args.given.address(tile.batch, tile.row, 0),
                                     args.given.row_stride, args.given.column_stride, is_inside);
  finish_loads();
  if constexpr (!UNIT_DIAGONAL) {
    if (threadIdx.x < order)
      shared.pivots[threadIdx.x] = Pivot::of(shared.entry(threadIdx.x, threadIdx.x));
    __syncthreads();
  }
  if (warp_index() * (WARP / LANES * SIDES) < sides) substitute(shared, order);
  __syncthreads();

  const bool is_void = IS_FACTOR && has_failed(shared.entry(0, 0));
  shared.sides.for_each_element<RESULT_ROW_MAJOR>([&](int side, int unknown) {
    if (is_inside(side, unknown))
      *args.result.address(tile.batch, tile.row + side, unknown) =
          is_void ? Element{} : shared.sides.at[side][unknown];
  });
}
