// Lanes on a GPU: one thread holds one lane, and a block of threads is the team that shares a tile.
#pragma once

#define DRRSIM_TARGET cuda
#define DRRSIM_INLINE __device__ __forceinline__
#define DRRSIM_UNROLL _Pragma("unroll")
#define DRRSIM_UNROLL_MARCH _Pragma("unroll kUnroll")
#define DRRSIM_KEEP_LOOP

namespace drrsim::cuda {

using Float = float;
using Int = int;
using UInt = uint32;
using Mask = bool;
using Bytes = uint8;
constexpr int kLanes = 1;
constexpr int kByteLanes = 1;

DRRSIM_INLINE Float splat(float value) { return value; }
DRRSIM_INLINE Int splat(int value) { return value; }
DRRSIM_INLINE UInt splat(uint32 value) { return value; }
DRRSIM_INLINE Int lane_index() { return 0; }
DRRSIM_INLINE bool any(Mask mask) { return mask; }

DRRSIM_INLINE Float min(Float a, Float b) { return fminf(a, b); }
DRRSIM_INLINE Float max(Float a, Float b) { return fmaxf(a, b); }
DRRSIM_INLINE Int min(Int a, Int b) { return a < b ? a : b; }
DRRSIM_INLINE Int max(Int a, Int b) { return a > b ? a : b; }
DRRSIM_INLINE Float abs(Float value) { return fabsf(value); }
DRRSIM_INLINE Float sqrt(Float value) { return sqrtf(value); }
DRRSIM_INLINE Float fma(Float a, Float b, Float c) { return fmaf(a, b, c); }
DRRSIM_INLINE Float fraction(Float positive) { return positive - floorf(positive); }

DRRSIM_INLINE Int truncate(Float value) { return Int(value); }
DRRSIM_INLINE Float to_float(Int value) { return Float(value); }
DRRSIM_INLINE Int to_bits(Float value) { return __float_as_int(value); }
DRRSIM_INLINE Float from_bits(Int bits) { return __int_as_float(bits); }

DRRSIM_INLINE void multiply_wide(UInt value, uint32 factor, UInt& high, UInt& low) {
  high = __umulhi(value, factor);
  low = value * factor;
}

DRRSIM_INLINE Float load(const float* source, int = 1) { return *source; }
DRRSIM_INLINE void store(float* destination, Float value, int = 1) { *destination = value; }
DRRSIM_INLINE Int load(const uint8* source, int = 1) { return *source; }
DRRSIM_INLINE void store(uint8* destination, Int value, int = 1) { *destination = uint8(value); }
DRRSIM_INLINE Bytes load_bytes(const uint8* source) { return *source; }
DRRSIM_INLINE void store_bytes(uint8* destination, Bytes value) { *destination = value; }
template <int size>
DRRSIM_INLINE Float look_up(const float* table, Int index) {
  return table[index];
}
DRRSIM_INLINE Int gather(const uint8* table, Int index) { return table[index]; }
DRRSIM_INLINE Float gather(const float* table, Int index) { return table[index]; }

DRRSIM_INLINE void gather_byte_pairs(const uint8* table, int, Int index, Float& first, Float& second) {
  first = table[index], second = table[index + 1];
}

DRRSIM_INLINE void gather_pairs(const uint16* voxels, Int index, Int& first, Int& second) {
  first = __ldg(voxels + index);
  second = __ldg(voxels + index + 1);
}

// From a 16-bit texture with linear filtering, normalised reads and clamped addresses. Its x is the grid's z.
DRRSIM_INLINE float fetch_counts(uint64 texture, float x, float y, float z) {
  return 65535.0f * tex3D<float>(texture, z + 0.5f, x + 0.5f, y + 0.5f);
}

using NodeIndices = Int;

// Each lane's node of a field, and the next one in x.
DRRSIM_INLINE void gather_node_pairs(const float* nodes, NodeIndices index, Float (&low)[3],
                                     Float (&high)[3]) {
  const float4* pair = reinterpret_cast<const float4*>(nodes) + index;
  const float4 first = __ldg(pair), second = __ldg(pair + 1);
  low[0] = first.x, low[1] = first.y, low[2] = first.z;
  high[0] = second.x, high[1] = second.y, high[2] = second.z;
}

DRRSIM_INLINE void store_nodes(float* nodes, const Float (&parts)[3], int) {
  *reinterpret_cast<float4*>(nodes) = {parts[0], parts[1], parts[2], 0.0f};
}

DRRSIM_INLINE void tally(uint32* histogram, Int bin, Mask counts) {
  if (counts) atomicAdd(histogram + bin, 1u);
}

// Every member of the team adds its part, and then waits for the others.
DRRSIM_INLINE void add_up(uint32& total, Int part) {
  atomicAdd(&total, uint32(part));
  __syncthreads();
}

// The team calls body(row, column) once for each run of `step` pixels, then waits for all its members.
template <int step = kLanes, class Body>
DRRSIM_INLINE void for_each_run(int rows, int columns, Body body) {
  for (int index = threadIdx.x; index < rows * columns; index += blockDim.x) {
    body(index / columns, index % columns);
  }
  __syncthreads();
}

}  // namespace drrsim::cuda
