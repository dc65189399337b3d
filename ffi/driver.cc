#include "driver.h"

#include <dlfcn.h>

#include <string>

namespace nuvec {

void* FindDriverFunction(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw std::runtime_error("libcuda.so.1 was not found: install the NVIDIA driver");
  void* const function = dlsym(library, name);
  if (!function) {
    throw std::runtime_error(std::string("the NVIDIA driver has no ") + name +
                             ": upgrade it to release 525 or later");
  }
  return function;
}

void CheckDriverStatus(CUresult status, const char* function) {
  if (status == CUDA_SUCCESS) return;
  const char* name = nullptr;
  NUVEC_DRIVER_FUNCTION(cuGetErrorName)(status, &name);
  throw std::runtime_error(std::string(function) + " failed with " +
                           (name ? name : std::to_string(status)));
}

CUdevice DeviceAt(int ordinal) {
  CUdevice device;
  NUVEC_DRIVER_CALL(cuDeviceGet, &device, ordinal);
  return device;
}

int DeviceAttribute(CUdevice device, CUdevice_attribute attribute) {
  int value;
  NUVEC_DRIVER_CALL(cuDeviceGetAttribute, &value, attribute, device);
  return value;
}

}  // namespace nuvec
