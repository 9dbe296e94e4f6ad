// What a launch hands to a kernel. bindings/ fills these structs for all three backends.
// NVRTC has no standard library, so this header and the physics headers include none of it.
#pragma once

namespace drrsim {

using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using int64 = long long;
using uint64 = unsigned long long;

enum Axis : int { kX, kY, kZ };

// Zeros around the data on every axis. Samplers clamp into them, and read one voxel further.
constexpr int kBorderBefore = 1;
constexpr int kBorderAfter = 2;
// Spare voxels after the last row, which a SIMD load may run into.
constexpr int kTailVoxels = 64;
// The hull bounds x, y, z, and then the sum and the difference of (x, y), (y, z) and (z, x).
constexpr int kHullSlabs = 9;
constexpr int kMaxTaps = 32;

// A volume stored [y][x][z], so that the patient's long axis runs fastest. Coordinates are indices.
struct Grid {
  const uint16* voxels;
  uint64 texture;  // Read in place of `voxels` unless 0.
  int size[3];
  int stride[3];
  float mm_per_index[3][3];
  float hull_low[kHullSlabs];
  float hull_high[kHullSlabs];
  float value_per_count;
};

// A vector that varies linearly over the panel.
struct PanelVector {
  float center[3];
  float per_column[3];
  float per_row[3];
};

// One view in a grid's coordinates. A pixel's ray is point + t · direction, from source_t to detector_t.
// `point` lies near the grid, not at the source, where float32 would blur it.
struct View {
  PanelVector point;
  PanelVector direction;
  float source_t;
  float detector_t;
  int taps;  // Samples per voxel plane.
  // No ray outside these pixels meets the grid.
  int first_row, last_row, first_column, last_column;
};

constexpr int kMaxSide = 16384;

// A batch of images [count][rows][columns], and the circle outside which they are black.
struct Panel {
  int count, rows, columns;
  float center_row, center_column;
  float field_radius_squared;
};

struct ProjectArguments {
  Grid grid;
  Panel panel;
  const View* views;
  float* integral;
  uint8* label;              // For the target kernel only.
  float label_threshold_mm;  // Negative: the label is where the mask reaches one half.
};

constexpr int kMaxElementPx = 25;

// An opening or a closing. Row i of the element spans columns first[i] … last[i]; its anchor is size / 2.
struct MorphologyArguments {
  Panel panel;
  const uint8* source;
  uint8* result;
  int opens;
  int size;
  int first[kMaxElementPx];
  int last[kMaxElementPx];
};

struct ToneArguments {
  Panel panel;
  const float* integral;
  uint8* image;
  float* windows;  // [count][2], written.
  int finds_window;
  float window[2];  // Percentiles as fractions if finds_window, else line integrals.
};

constexpr int kGreyLevels = 256;
constexpr int kDiffusionRadius = 8;
constexpr int kMistRadius = 6;

struct Interval {
  float low, high;
};

// Paper A's equation 1 or 2.
struct NoiseMap {
  float by_grey[kGreyLevels];  // Peaks at 1.
  Interval base;
  float maximum;
};

struct DegradeArguments {
  Panel panel;
  const uint8* clean;
  uint8* degraded;
  float* maps;  // [count][2][rows][columns], for the noise_maps kernel.
  uint64 seed;
  uint64 first_index;
  NoiseMap probability;
  NoiseMap amplitude;
  float beam_offset_sd_px;
  Interval flat_radius_px;
  float diffuse_mean;
  float sharp_mean;
  float sharp_sd;
  float mist_share;
  // Symmetric filters, from the centre outwards.
  float diffusion_weights[kDiffusionRadius + 1];
  float mist_weights[kMistRadius + 1];
};

// Every kernel with its arguments. The launchers expand this list into their tables.
#define DRRSIM_KERNELS(X)            \
  X(trilinear, ProjectArguments)     \
  X(siddon, ProjectArguments)        \
  X(target, ProjectArguments)        \
  X(morphology, MorphologyArguments) \
  X(tone, ToneArguments)             \
  X(degrade, DegradeArguments)       \
  X(noise_maps, DegradeArguments)

#define DRRSIM_ENUMERATE(name, Arguments) name,
enum class Kernel : int { DRRSIM_KERNELS(DRRSIM_ENUMERATE) count };
#undef DRRSIM_ENUMERATE

}  // namespace drrsim
