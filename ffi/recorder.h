// Adds a program's kernels to XLA's CUDA graphs as nodes of their own.
//
// Otherwise XLA captures each call as a child graph, into which a launch cannot overlap the end of
// the kernel before. That costs 0.3 µs a call.
#pragma once
#include <string>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace nuvec {

// JAX has no way to pass a recording handler on to its plugin. So when the plugin registers the
// handler that this returns, that one registers `targets` through the plugin's own C interface.
XLA_FFI_Handler* RegistrarOf(std::vector<std::string> targets);

}  // namespace nuvec
