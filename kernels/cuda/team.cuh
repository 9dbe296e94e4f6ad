// What a block's threads do together. The functions mirror cpu/team.h.
#pragma once

namespace drrsim::cuda {

// A team that reduces has at most this many members, and a multiple of kTeamFolds.
constexpr int kMostReducers = 256;
constexpr int kTeamFolds = 16;

DRRSIM_INLINE bool leads_team() { return threadIdx.x == 0; }
DRRSIM_INLINE void wait_for_team() { __syncthreads(); }
DRRSIM_INLINE double square_root(double value) { return ::sqrt(value); }

DRRSIM_INLINE int least_of_lanes(Int value, Mask) { return value; }

DRRSIM_INLINE void add_to(int64* totals, Int index, Float amount, Mask active) {
  if (active && abs(amount) >= 1.0f && abs(amount) < 9e18f)
    atomicAdd(reinterpret_cast<uint64*>(totals + index), uint64(int64(amount)));
}

DRRSIM_INLINE float* team_floats() {
  __shared__ float floats[kMostReducers + kTeamFolds];
  return floats;
}

// Every member calls it and gets the result, which is combined in a fixed order.
template <class Combine>
DRRSIM_INLINE float reduce_team(Float value, Combine combine) {
  float *parts = team_floats(), *folds = parts + kMostReducers;
  parts[threadIdx.x] = value;
  __syncthreads();
  if (threadIdx.x < kTeamFolds) {
    for (unsigned member = threadIdx.x + kTeamFolds; member < blockDim.x; member += kTeamFolds) {
      value = combine(value, parts[member]);
    }
    folds[threadIdx.x] = value;
  }
  // The next reduction writes `folds` only after its own first barrier, so this needs no third.
  __syncthreads();
  value = folds[0];
  for (int fold = 1; fold < kTeamFolds; ++fold) value = combine(value, folds[fold]);
  return value;
}

}  // namespace drrsim::cuda
