// A CUDA driver library that accepts every call of Triton's launcher, and does nothing.
#include <stdint.h>

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet) SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuLaunchKernelEx) SUCCEEDS(cuModuleUnload) SUCCEEDS(cuPointerGetAttributes)

int cuCtxGetCurrent(uintptr_t *context) { return *context = 1, 0; }
int cuModuleLoadData(uintptr_t *module) { return *module = 1, 0; }
int cuModuleGetFunction(uintptr_t *function) { return *function = 1, 0; }
int cuPointerGetAttribute(uintptr_t *found, int which, uintptr_t given) { return *found = given, 0; }
// These are limits on shared memory and on threads.
int cuDeviceGetAttribute(int *value) { return *value = 1 << 17, 0; }
int cuFuncGetAttribute(int *value) { return *value = 1024, 0; }
