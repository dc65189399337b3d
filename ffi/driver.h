// The CUDA driver, opened on first use so that the module loads on a machine without one.
#pragma once
#include <cuda.h>

#include <stdexcept>

namespace nuvec {

// These throw std::runtime_error.
void* FindDriverFunction(const char* name);
void CheckDriverStatus(CUresult status, const char* function);
CUdevice DeviceAt(int ordinal);
int DeviceAttribute(CUdevice device, CUdevice_attribute attribute);

}  // namespace nuvec

// cuda.h renames some functions by macro, so the name is expanded before it is quoted.
#define NUVEC_QUOTE(name) #name
#define NUVEC_DRIVER_FUNCTION(name) \
  reinterpret_cast<decltype(&name)>(::nuvec::FindDriverFunction(NUVEC_QUOTE(name)))

#define NUVEC_DRIVER_CALL(name, ...)                          \
  do {                                                        \
    static const auto function = NUVEC_DRIVER_FUNCTION(name); \
    ::nuvec::CheckDriverStatus(function(__VA_ARGS__), #name); \
  } while (false)
