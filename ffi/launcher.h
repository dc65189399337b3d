// The XLA custom call that runs a program of kernels. runtime/program.py writes what it reads.
#pragma once
#include <cstdint>

#include "xla/ffi/api/c_api.h"

namespace nuvec {

inline constexpr int64_t kFormatVersion = 1;

XLA_FFI_Error* LaunchHandler(XLA_FFI_CallFrame* frame);

}  // namespace nuvec
