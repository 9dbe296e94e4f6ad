// How each kernel's work is cut into CUDA blocks. Shared by the entry points and by those who launch them.
#pragma once

#include "../arguments.h"

namespace drrsim::cuda {

struct BlockShape {
  int tile_px;  // The side of a block's square of pixels.
  int threads;
};

// Each ray is split among this many threads, so that even one small view fills a large GPU. It is split in
// every launch, or its sum would round differently in a larger batch.
constexpr int kRayParts = 4;

constexpr int kProjectTilePx = 8;

constexpr BlockShape trilinear_shape{kProjectTilePx, kProjectTilePx * kProjectTilePx * kRayParts};
constexpr BlockShape siddon_shape = trilinear_shape;
constexpr BlockShape target_shape = trilinear_shape;
constexpr BlockShape bent_trilinear_shape = trilinear_shape;
constexpr BlockShape bent_siddon_shape = trilinear_shape;
constexpr BlockShape bent_target_shape = trilinear_shape;
// One thread takes a whole ray, so that no two add to the same pixel.
constexpr BlockShape classes_shape{kProjectTilePx, kProjectTilePx * kProjectTilePx};
constexpr BlockShape bent_classes_shape = classes_shape;
constexpr BlockShape specks_shape{64, 256};
constexpr BlockShape derivatives_shape = trilinear_shape;
constexpr BlockShape speck_derivatives_shape = specks_shape;
constexpr BlockShape values_shape = classes_shape;
constexpr BlockShape backproject_shape = classes_shape;
constexpr BlockShape trace_shape = classes_shape;
constexpr BlockShape carry_shape{16, 256};
constexpr BlockShape flow_shape{16, 256};
constexpr BlockShape compose_shape{32, 256};
// These take a whole task each, and reduce over it.
constexpr BlockShape survey_shape{kMaxSide, 256};
constexpr BlockShape locate_shape = survey_shape;
constexpr BlockShape hybrid_shape = survey_shape;
constexpr BlockShape morphology_shape{32, 256};
constexpr BlockShape tone_shape{kMaxSide, 1024};
constexpr BlockShape degrade_shape{32, 256};
constexpr BlockShape noise_maps_shape{32, 256};
constexpr BlockShape occlude_shape{32, 256};
constexpr BlockShape retarget_shape{32, 256};
constexpr BlockShape relight_shape = tone_shape;
constexpr BlockShape warp_shape{32, 256};
constexpr BlockShape soften_shape{32, 256};
constexpr BlockShape scatter_shape{kMaxSide, kScatterCells * kScatterCells};
constexpr BlockShape flat_panel_shape{32, 256};

}  // namespace drrsim::cuda
