// A stand-in for the part of the CUDA runtime that drrsim uses, so that its launch code and kernels run on a
// CPU.
#pragma once

#include <math.h>

#include <cstddef>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
// Blocks run one at a time, and each finds what the last one left, as on a GPU.
#define __shared__ static

struct dim3 {
  unsigned x;
  explicit dim3(unsigned size = 1) : x(size) {}
};
extern dim3 threadIdx, blockIdx, blockDim;

struct alignas(16) float4 {
  float x, y, z, w;
};

void __syncthreads();

template <class Unsigned>
Unsigned atomicAdd(Unsigned* counter, Unsigned amount) {
  return (*counter += amount) - amount;
}
inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned long long>(a) * b >> 32; }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
template <class T>
T __ldg(const T* source) {
  return *source;
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorInvalidDevice };
enum cudaChannelFormatKind { cudaChannelFormatKindSigned, cudaChannelFormatKindUnsigned };
enum cudaMemcpyKind { cudaMemcpyHostToHost, cudaMemcpyHostToDevice };
enum cudaResourceType { cudaResourceTypeArray };
enum cudaTextureAddressMode {
  cudaAddressModeWrap,
  cudaAddressModeClamp,
  cudaAddressModeMirror,
  cudaAddressModeBorder
};
enum cudaTextureFilterMode { cudaFilterModePoint, cudaFilterModeLinear };
enum cudaTextureReadMode { cudaReadModeElementType, cudaReadModeNormalizedFloat };

using cudaStream_t = struct CUstream_st*;
using cudaArray_t = struct cudaArray*;
using cudaTextureObject_t = unsigned long long;

struct cudaFuncAttributes {};
struct cudaExtent {
  std::size_t width, height, depth;
};
struct cudaPitchedPtr {
  void* ptr;
  std::size_t pitch, xsize, ysize;
};
struct cudaChannelFormatDesc {
  int x, y, z, w;
  cudaChannelFormatKind f;
};
struct cudaMemcpy3DParms {
  cudaPitchedPtr srcPtr;
  cudaArray_t dstArray;
  cudaExtent extent;
  cudaMemcpyKind kind;
};
struct cudaResourceDesc {
  cudaResourceType resType;
  struct {
    struct {
      cudaArray_t array;
    } array;
  } res;
};
struct cudaTextureDesc {
  cudaTextureAddressMode addressMode[3];
  cudaTextureFilterMode filterMode;
  cudaTextureReadMode readMode;
  int normalizedCoords;
};

inline cudaExtent make_cudaExtent(std::size_t width, std::size_t height, std::size_t depth) {
  return {width, height, depth};
}
inline cudaPitchedPtr make_cudaPitchedPtr(void* data, std::size_t pitch, std::size_t xsize,
                                          std::size_t ysize) {
  return {data, pitch, xsize, ysize};
}
inline cudaChannelFormatDesc cudaCreateChannelDesc(int x, int y, int z, int w, cudaChannelFormatKind kind) {
  return {x, y, z, w, kind};
}

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidDevice ? "invalid device ordinal" : "invalid argument";
}
inline cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidDevice; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
template <class Arguments>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)(Arguments)) {
  return cudaSuccess;
}

cudaError_t cudaMalloc3DArray(cudaArray_t* array, const cudaChannelFormatDesc* format, cudaExtent extent);
cudaError_t cudaMemcpy3DAsync(const cudaMemcpy3DParms* copy, cudaStream_t);
cudaError_t cudaFreeArray(cudaArray_t array);
cudaError_t cudaCreateTextureObject(cudaTextureObject_t* object, const cudaResourceDesc* resource,
                                    const cudaTextureDesc* sampling, const void* view);
cudaError_t cudaDestroyTextureObject(cudaTextureObject_t object);

float emulate_fetch(cudaTextureObject_t object, float x, float y, float z);
cudaError_t emulate_grid(dim3 blocks, dim3 threads, const std::function<void()>& thread_body);

template <class T>
T tex3D(cudaTextureObject_t object, float x, float y, float z) {
  return emulate_fetch(object, x, y, z);
}

template <class Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments), dim3 blocks, dim3 threads, void** pointers,
                             std::size_t, cudaStream_t) {
  static_assert(sizeof(Arguments) <= 4096, "a kernel's parameters are limited to 4 KiB");
  Arguments arguments;
  std::memcpy(&arguments, pointers[0], sizeof arguments);
  return emulate_grid(blocks, threads, [&] { kernel(arguments); });
}
