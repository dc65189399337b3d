// The binary interface through which the CUDA plugin of jax 0.11.2 lets a custom call add kernels
// to a graph. Our headers predate it, and it changes with every release.
#pragma once
#include <cstddef>
#include <cstdint>

#include "xla/ffi/api/c_api.h"

namespace nuvec::record {

inline constexpr int kStage = 4;
inline constexpr int64_t kExtensionType = 128;
inline constexpr int32_t kCreate = 0, kCubin = 1, kByValue = 1;

struct Context;
struct Command;

struct Sizes {
  int32_t grid[3], block[3];
  int32_t cluster[3];  // all zero for none
};

struct Value {
  const void* bytes;
  int64_t size;
  int32_t kind;
};

struct Values {
  const Value* items;
  int64_t count;
};

struct Api {
  // The new command also follows whatever the custom call as a whole follows.
  XLA_FFI_Error* (*create_launch)(Context*, const char* name, const void* image, int64_t image_size,
                                  int32_t format, Sizes, uint32_t shared_bytes,
                                  int32_t starts_early, const Values*, const Command* const* after,
                                  uint32_t after_count, const Command** created);
  XLA_FFI_Error* (*update_launch)(Context*, const Command*, const Values*);
  void* copies[2];
  XLA_FFI_Error* (*request_stream_capture)(Context*);
};

struct Frame {
  Context* context;
  const Api* api;
  int32_t action;
  const Command** commands;
  int64_t* command_count;
  int64_t most_commands;
};

struct Extension {
  size_t struct_size;
  int64_t type;
  int32_t major_version, minor_version;
  const void* next;
  Frame* frame;
};

struct Search {
  size_t struct_size;
  void* extensions;
  void* context;
  int64_t type;
  const Extension* found;
};

// XLA_FFI_Api, with the one function that it has gained.
struct FfiApi {
  char known[offsetof(XLA_FFI_Api, XLA_FFI_DeviceOrdinal_Get) + sizeof(void*)];
  XLA_FFI_Error* (*find_extension)(Search*);
};

// XLA_FFI_Handler_Register_Args, with one more handler.
struct Registration {
  size_t struct_size;
  void* extensions;
  XLA_FFI_ByteSpan name, platform;
  XLA_FFI_Handler *instantiate, *prepare, *initialize, *execute, *record;
  XLA_FFI_Handler_Traits traits;
};

}  // namespace nuvec::record
