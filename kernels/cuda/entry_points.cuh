// The __global__ functions, compiled by nvcc, by NVRTC and by the tests' emulator.
#pragma once

#define DRRSIM_CUDA
#include "../augment.h"
#include "../carry.h"
#include "../compose.h"
#include "../degrade.h"
#include "../flat_panel.h"
#include "../hybrid.h"
#include "../locate.h"
#include "../morphology.h"
#include "../specks.h"
#include "../tone.h"
#include "../trace.h"
#include "project.cuh"

namespace drrsim::cuda {

// __grid_constant__ lets kernels refer to their arguments without a copy in local memory.
// Asking for only one resident block keeps ptxas from spilling registers to fit more.
#define DRRSIM_ENTRY_POINT(name, Arguments)                             \
  extern "C" __global__ void __launch_bounds__(name##_shape.threads, 1) \
      drrsim_##name(const __grid_constant__ Arguments arguments)

DRRSIM_ENTRY_POINT(trilinear, ProjectArguments) {
  project_tile<Rule::trilinear, false>(arguments, blockIdx.x);
}

DRRSIM_ENTRY_POINT(siddon, ProjectArguments) { project_tile<Rule::siddon, false>(arguments, blockIdx.x); }

DRRSIM_ENTRY_POINT(target, ProjectArguments) { project_tile<Rule::target, false>(arguments, blockIdx.x); }

DRRSIM_ENTRY_POINT(bent_trilinear, ProjectArguments) {
  project_tile<Rule::trilinear, true>(arguments, blockIdx.x);
}

DRRSIM_ENTRY_POINT(bent_siddon, ProjectArguments) { project_tile<Rule::siddon, true>(arguments, blockIdx.x); }

DRRSIM_ENTRY_POINT(bent_target, ProjectArguments) { project_tile<Rule::target, true>(arguments, blockIdx.x); }

DRRSIM_ENTRY_POINT(classes, ProjectArguments) { classes_tile<false>(arguments, blockIdx.x); }

DRRSIM_ENTRY_POINT(bent_classes, ProjectArguments) { classes_tile<true>(arguments, blockIdx.x); }

DRRSIM_ENTRY_POINT(carry, CarryArguments) { carry_tile<carry_shape.tile_px>(arguments, blockIdx.x); }

DRRSIM_ENTRY_POINT(flow, FlowArguments) { flow_tile<flow_shape.tile_px>(arguments, blockIdx.x); }

DRRSIM_ENTRY_POINT(specks, SpeckArguments) {
  __shared__ SpeckScratch scratch;
  add_specks<specks_shape.tile_px, false>(arguments, blockIdx.x, scratch);
}

DRRSIM_ENTRY_POINT(derivatives, ProjectArguments) { derivatives_tile(arguments, blockIdx.x); }

DRRSIM_ENTRY_POINT(speck_derivatives, SpeckArguments) {
  __shared__ SpeckScratch scratch;
  add_specks<speck_derivatives_shape.tile_px, true>(arguments, blockIdx.x, scratch);
}

DRRSIM_ENTRY_POINT(values, VoxelArguments) { values_tile(arguments, blockIdx.x); }

DRRSIM_ENTRY_POINT(backproject, VoxelArguments) {
  backproject_tile<backproject_shape.tile_px>(arguments, blockIdx.x);
}

DRRSIM_ENTRY_POINT(trace, VoxelArguments) { trace_tile<trace_shape.tile_px>(arguments, blockIdx.x); }

DRRSIM_ENTRY_POINT(compose, ComposeArguments) { compose_tile<compose_shape.tile_px>(arguments, blockIdx.x); }

static_assert(survey_shape.threads <= kMostReducers && survey_shape.threads % kTeamFolds == 0);

DRRSIM_ENTRY_POINT(survey, SurveyArguments) {
  __shared__ SurveyScratch<30> scratch;
  survey_planes(arguments, blockIdx.x, scratch);
}

DRRSIM_ENTRY_POINT(locate, LocateArguments) { locate_mask(arguments, blockIdx.x); }

DRRSIM_ENTRY_POINT(hybrid, HybridArguments) {
  __shared__ HybridScratch scratch;
  draw_hybrid(arguments, blockIdx.x, scratch);
}

DRRSIM_ENTRY_POINT(morphology, MorphologyArguments) {
  __shared__ MorphologyScratch<morphology_shape.tile_px> scratch;
  morph_tile(arguments, blockIdx.x, scratch);
}

DRRSIM_ENTRY_POINT(tone, ToneArguments) {
  __shared__ ToneScratch scratch;
  tone_image(arguments, blockIdx.x, scratch);
}

DRRSIM_ENTRY_POINT(degrade, DegradeArguments) {
  __shared__ DegradeScratch<degrade_shape.tile_px> scratch;
  degrade_tile(arguments, blockIdx.x, scratch);
}

DRRSIM_ENTRY_POINT(noise_maps, DegradeArguments) {
  __shared__ GreyTables tables;
  map_tile_noise<noise_maps_shape.tile_px>(arguments, blockIdx.x, tables);
}

DRRSIM_ENTRY_POINT(occlude, OccludeArguments) { occlude_tile<occlude_shape.tile_px>(arguments, blockIdx.x); }

DRRSIM_ENTRY_POINT(retarget, RetargetArguments) {
  retarget_tile<retarget_shape.tile_px>(arguments, blockIdx.x);
}

DRRSIM_ENTRY_POINT(relight, RelightArguments) {
  __shared__ RelightScratch scratch;
  relight_image(arguments, blockIdx.x, scratch);
}

DRRSIM_ENTRY_POINT(warp, WarpArguments) { warp_tile<warp_shape.tile_px>(arguments, blockIdx.x); }

DRRSIM_ENTRY_POINT(soften, SoftenArguments) {
  __shared__ SoftenScratch<soften_shape.tile_px> scratch;
  soften_tile(arguments, blockIdx.x, scratch);
}

DRRSIM_ENTRY_POINT(scatter, FlatPanelArguments) {
  __shared__ ScatterScratch scratch;
  scatter_image(arguments, blockIdx.x, scratch);
}

DRRSIM_ENTRY_POINT(flat_panel, FlatPanelArguments) {
  __shared__ FlatPanelScratch<flat_panel_shape.tile_px> scratch;
  expose_tile(arguments, blockIdx.x, scratch);
}

}  // namespace drrsim::cuda
