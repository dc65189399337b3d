// Writes a consumer warp's results, a chunk of columns at a time, through its own staging buffers.
//
// The last HELD_CHUNKS chunks of a tile wait in registers and leave during the next tile's main
// loop. The tensor cores restart at once, and the SMs do not all write at the same moment.
#pragma once
#include "accumulators.cuh"

class TileStore {
  static constexpr int CHUNKS = TILE_N / CHUNK_COLUMNS;
  static constexpr int CHUNK_BYTES = WARP_ROWS * CHUNK_COLUMNS * sizeof(Result);
  static constexpr int CHUNK_WORDS = CHUNK_BYTES / WARP / 4;
  static constexpr int BUFFERS = STAGING_BYTES / CHUNK_BYTES;
  // A staged chunk has the result's order in global memory.
  static constexpr int STAGED_WIDTH = RESULT_TRANSPOSED ? WARP_ROWS : CHUNK_COLUMNS;
  static constexpr int STAGED_ROW_BYTES = STAGED_WIDTH * sizeof(Result);

  struct Chunk {
    u32 words[CHUNK_WORDS];
  };

 public:
  TileStore(const tma::Map& map, const Matrix<Result>& result, const Shape& shape, u32 staging)
      : map_(map), result_(result), shape_(shape), staging_(staging) {}

  // `result(i)` is the value for accumulator i.
  template <class Results>
  void accept(const Tile& tile, Results result) {
    flush();
    next_ = tile;
#pragma unroll
    for (int index = 0; index < CHUNKS; ++index) {
      const Chunk chunk = round_chunk(result, index * ACCUMULATORS / CHUNKS);
      if (index < CHUNKS - HELD_CHUNKS) {
        stage(chunk, free_buffer());
        send();
      } else {
        held_[index - (CHUNKS - HELD_CHUNKS)] = chunk;
      }
    }
    held_count_ = HELD_CHUNKS;
  }

  // The main loop calls this while the tensor cores are busy.
  void advance(u32 step) {
    if (HELD_CHUNKS > 0 && held_count_ > 0 && step % STORE_INTERVAL == 0) write_held();
  }

  // Waits for the writes in flight, then lends the STAGING_BYTES until the next write.
  u32 idle_staging() const {
    wait_for_buffers<0>();
    return staging_;
  }

  void finish() {
    flush();
    wait_for_buffers<0>();
  }

 private:
  template <class Results>
  static Chunk round_chunk(Results result, int first) {
    Chunk chunk;
#pragma unroll
    for (int word = 0; word < CHUNK_WORDS; ++word) {
      if constexpr (sizeof(Result) == 4) {
        chunk.words[word] = __float_as_uint(result(first + word));
      } else {
        chunk.words[word] = pack<Result>(result(first + 2 * word), result(first + 2 * word + 1));
      }
    }
    return chunk;
  }

  static u32 staged_offset(u32 row, u32 column) {
    const u32 element = RESULT_TRANSPOSED ? column * STAGED_WIDTH + row : row * STAGED_WIDTH + column;
    return shared::swizzle<STAGED_ROW_BYTES>(element * sizeof(Result));
  }

  template <int STILL_BUSY>
  static void wait_for_buffers() {
    if (STORE_BY_TMA && elect_one_lane()) tma::wait_for_stores<STILL_BUSY>();
    __syncwarp();
  }

  static void stage(const Chunk& chunk, u32 buffer) {
    const u32 lane = lane_index();
    if constexpr (sizeof(Result) == 2) {
      const u32 row = RESULT_TRANSPOSED ? lane & 8 : lane % 16;
      const u32 column = lane / 16 * 8 + (RESULT_TRANSPOSED ? lane % 8 : 0);
#pragma unroll
      for (int word = 0; word < CHUNK_WORDS; word += 4)
        shared::store_matrices<RESULT_TRANSPOSED>(buffer + staged_offset(row, column + word * 4),
                                                  chunk.words + word);
    } else {
      constexpr int RUN = RESULT_TRANSPOSED ? 1 : 2;
#pragma unroll
      for (int word = 0; word < CHUNK_WORDS; word += RUN) {
        Vector<u32, RUN> run;
#pragma unroll
        for (int i = 0; i < RUN; ++i) run.at[i] = chunk.words[word + i];
        shared::at<Vector<u32, RUN>>(
            buffer + staged_offset(accumulator_row(word), accumulator_column(word))) = run;
      }
    }
  }

  void send_by_tma(u32 buffer) const {
    shared::publish_to_async_units();
    __syncwarp();
    if (elect_one_lane()) {
      tma::Corner corner = tma::corner_of(result_, next_.batch);
      corner.at[RESULT_TRANSPOSED ? 0 : 1] = next_.row;
      corner.at[RESULT_TRANSPOSED ? 1 : 0] = next_.column;
      tma::store(map_, corner, buffer);
    }
  }

  // For results that TMA cannot address. Neighbouring lanes write neighbouring elements.
  void send_by_lanes(u32 buffer) const {
    __syncwarp();
    const Window window(shape_, next_);
    Result* const corner = result_.address(next_.batch, next_.row, next_.column);
#pragma unroll 4
    for (u32 element = lane_index(); element < WARP_ROWS * CHUNK_COLUMNS; element += WARP) {
      const u32 slow = element / STAGED_WIDTH, fast = element % STAGED_WIDTH;
      const u32 row = RESULT_TRANSPOSED ? fast : slow, column = RESULT_TRANSPOSED ? slow : fast;
      const Result value = shared::at<Result>(buffer + staged_offset(row, column));
      if (window.rows.has(row) && window.columns.has(column))
        corner[row * result_.row_stride + column * result_.column_stride] = value;
    }
  }

  u32 free_buffer() const {
    wait_for_buffers<BUFFERS - 1>();
    return staging_ + buffer_ * CHUNK_BYTES;
  }

  void send() {
    if constexpr (STORE_BY_TMA) {
      send_by_tma(staging_ + buffer_ * CHUNK_BYTES);
    } else {
      send_by_lanes(staging_ + buffer_ * CHUNK_BYTES);
    }
    __syncwarp();
    buffer_ = (buffer_ + 1) % BUFFERS;
    next_.column += CHUNK_COLUMNS;
  }

  // A branch for each chunk, since an index known only at run time would put them in local memory.
  template <int INDEX = 0>
  void stage_held(u32 buffer) const {
    if (INDEX + 1 >= HELD_CHUNKS || held_count_ == HELD_CHUNKS - INDEX) {
      stage(held_[INDEX], buffer);
      // Keeps the branches apart, or the compiler merges them behind a computed index.
      asm volatile("// chunk %0" ::"n"(INDEX) : "memory");
    } else if constexpr (INDEX + 1 < HELD_CHUNKS) {
      stage_held<INDEX + 1>(buffer);
    }
  }

  void write_held() {
    stage_held(free_buffer());
    send();
    --held_count_;
  }

  void flush() {
#pragma unroll 1
    while (held_count_ > 0) write_held();
  }

  const tma::Map& map_;
  const Matrix<Result>& result_;
  const Shape& shape_;
  const u32 staging_;
  u32 buffer_ = 0;
  int held_count_ = 0;
  Tile next_;
  Chunk held_[HELD_CHUNKS > 0 ? HELD_CHUNKS : 1];
};
