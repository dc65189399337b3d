// Complex values, and the real matrices that stand for complex ones (gemm/embedding.py).
#pragma once
#include "ptx/numbers.cuh"

struct alignas(8) c64 {
  f32 re, im;
};

inline c64 operator+(c64 x, c64 y) { return {x.re + y.re, x.im + y.im}; }
inline c64 operator-(c64 x, c64 y) { return {x.re - y.re, x.im - y.im}; }
inline c64 operator*(c64 x, c64 y) {
  return {x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re};
}
inline bool operator==(c64 x, c64 y) { return x.re == y.re && x.im == y.im; }

// A complex result's parts are neighbouring columns, and one thread holds both.
template <int PARTS>
auto whole_value(f32 own, f32 other, u32 column) {
  if constexpr (PARTS == 1) {
    return own;
  } else {
    return column % 2 ? c64{other, own} : c64{own, other};
  }
}
inline f32 part_at(f32 value, u32) { return value; }
inline f32 part_at(c64 value, u32 column) { return column % 2 ? value.im : value.re; }

// A complex value makes the first ROWS x COLUMNS of [[re, -im], [im, re]], or else [[re, im]].
// Only the parity of a row or a column matters here.
template <int ROWS_, int COLUMNS_, bool CONJUGATED>
struct Embedding {
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_;
  static constexpr bool IS_COMPLEX = ROWS * COLUMNS > 1;

  static constexpr u32 part(u32 row, u32 column) { return row % ROWS ^ column % COLUMNS; }

  // From where the matrix's strides would put an element, to where its part lies.
  template <class T, class Strides>
  static const T* locate(const T* strided, const Strides& matrix, u32 row, u32 column) {
    if constexpr (!IS_COMPLEX) return strided;
    return strided + part(row, column) - row % ROWS * matrix.row_stride -
           column % COLUMNS * matrix.column_stride;
  }

  template <class T>
  static T with_sign(T stored, u32 row, u32 column) {
    if constexpr (IS_COMPLEX)
      if (part(row, column) && CONJUGATED != (ROWS == 2 && column % COLUMNS)) return -stored;
    return stored;
  }

  template <class T, class Strides>
  static T read(const T* strided, const Strides& matrix, u32 row, u32 column) {
    return with_sign(*locate(strided, matrix, row, column), row, column);
  }
};
