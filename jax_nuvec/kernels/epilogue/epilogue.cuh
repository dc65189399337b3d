// The element-wise functions from a finished accumulator to each output.
#pragma once
#include "epilogue/input.cuh"

template <int INDEX>
struct OutputIndex {
  static constexpr int VALUE = INDEX;
};

template <int FIRST = 0, int END = OUTPUTS, class Visit>
void for_each_output(Visit visit) {
  if constexpr (FIRST < END) visit(OutputIndex<FIRST>{}), for_each_output<FIRST + 1, END>(visit);
}

// Defines `struct Epilogue`: its inputs, operator()(output, sum, window, row, column, other), and
// prefetch(window, staging), which gives the same operator over prefetched and staged inputs. Both
// have begin_subtile(window, index). `other` is the gate's accumulator, or a complex value's other
// part. Row reductions, and then what is quantised, count after the OUTPUTS that are stored.
// prefetch_matrices(window) brings the inputs that no registers hold into L2.
#include "generated/epilogue.cuh"
