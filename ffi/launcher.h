// The XLA custom call that runs a program on a stream.
#pragma once
#include "xla/ffi/api/c_api.h"

namespace nuvec {

XLA_FFI_Error* LaunchHandler(XLA_FFI_CallFrame* frame);

}  // namespace nuvec
