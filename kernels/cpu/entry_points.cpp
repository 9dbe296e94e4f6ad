// Compiled once for each instruction set, with DRRSIM_TARGET as its namespace. It uses nothing from the
// standard library, whose inline functions the linker could share between instruction sets.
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
#include "bricks.h"
#include "crossings.h"
#include "kernel_table.h"
#include "project.h"
#include "value_tiles.h"

namespace drrsim::DRRSIM_TARGET {
namespace {

// Large enough that redrawing the halo is cheap, small enough for the level 2 cache.
constexpr int kImageTilePx = 128;
// Each tile places every speck anew.
constexpr int kSpeckTilePx = 256, kFineSpeckTilePx = 128;
constexpr int kFlowTilePx = 32;

int speck_tiles(const Panel& panel) { return tiles_per_image(panel, kSpeckTilePx, kSpeckTilePx); }
int fine_speck_tiles(const Panel& panel) {
  return tiles_per_image(panel, kFineSpeckTilePx, kFineSpeckTilePx);
}
int flow_tiles(const Panel& panel) { return tiles_per_image(panel, kFlowTilePx, kFlowTilePx); }
int image_tiles(const Panel& panel) { return tiles_per_image(panel, kImageTilePx, kImageTilePx); }
int whole_image(const Panel&) { return 1; }

struct NoScratch {};

template <class Arguments, void (*task)(const Arguments&, int)>
void without_scratch(const Arguments& arguments, int index, NoScratch&) {
  task(arguments, index);
}

template <auto task, class Arguments, class Scratch>
constexpr auto erase_types(void (*)(const Arguments&, int, Scratch&)) {
  static_assert(sizeof(Scratch) <= cpu::kScratchBytes);
  return [](const void* arguments, int index, void* scratch) {
    // A private copy tells the compiler that no store can change the arguments.
    const Arguments own = *static_cast<const Arguments*>(arguments);
    task(own, index, *static_cast<Scratch*>(scratch));
  };
}

template <auto tasks_per_image, auto task>
constexpr cpu::Entry kEntry{tasks_per_image, erase_types<task>(task)};

constexpr auto trilinear_entry = kEntry<tasks_per_view, project_tile<Rule::trilinear, ProjectScratch>>;
constexpr auto siddon_entry = kEntry<tasks_per_view, project_tile<Rule::siddon, ProjectScratch>>;
constexpr auto target_entry = kEntry<tasks_per_view, project_tile<Rule::target, ProjectScratch>>;
constexpr auto bent_trilinear_entry = kEntry<tasks_per_view, project_tile<Rule::trilinear, BentScratch>>;
constexpr auto bent_siddon_entry = kEntry<tasks_per_view, project_tile<Rule::siddon, BentScratch>>;
constexpr auto bent_target_entry = kEntry<tasks_per_view, project_tile<Rule::target, BentScratch>>;
constexpr auto classes_entry =
    kEntry<tasks_per_view, project_tile<Rule::classes, WithClasses<ProjectScratch>>>;
constexpr auto bent_classes_entry =
    kEntry<tasks_per_view, project_tile<Rule::classes, WithClasses<BentScratch>>>;
constexpr auto carry_entry = kEntry<image_tiles, without_scratch<CarryArguments, carry_tile<kImageTilePx>>>;
constexpr auto flow_entry = kEntry<flow_tiles, without_scratch<FlowArguments, flow_tile<kFlowTilePx>>>;
constexpr auto specks_entry = kEntry<speck_tiles, add_specks<kSpeckTilePx, false>>;
constexpr auto derivatives_entry = kEntry<tasks_per_view, project_tile<Rule::slopes, WithDerivatives>>;
constexpr auto speck_derivatives_entry = kEntry<fine_speck_tiles, add_specks<kFineSpeckTilePx, true>>;
constexpr auto values_entry = kEntry<value_tiles, values_tile>;
constexpr auto backproject_entry =
    kEntry<flow_tiles, without_scratch<VoxelArguments, backproject_tile<kFlowTilePx>>>;
constexpr auto trace_entry = kEntry<flow_tiles, without_scratch<VoxelArguments, trace_tile<kFlowTilePx>>>;
constexpr auto bricks_entry = kEntry<whole_image, backproject_brick>;
constexpr auto compose_entry =
    kEntry<image_tiles, without_scratch<ComposeArguments, compose_tile<kImageTilePx>>>;
constexpr auto survey_entry = kEntry<whole_image, survey_planes<kImageTilePx - 2>>;
constexpr auto locate_entry = kEntry<whole_image, without_scratch<LocateArguments, locate_mask>>;
constexpr auto hybrid_entry = kEntry<whole_image, draw_hybrid>;
constexpr auto crossings_entry = kEntry<whole_image, without_scratch<CrossingArguments, count_crossings>>;
constexpr auto morphology_entry = kEntry<image_tiles, morph_tile<kImageTilePx>>;
constexpr auto tone_entry = kEntry<whole_image, tone_image>;
constexpr auto degrade_entry = kEntry<image_tiles, degrade_tile<kImageTilePx>>;
constexpr auto noise_maps_entry = kEntry<image_tiles, map_tile_noise<kImageTilePx>>;
constexpr auto occlude_entry =
    kEntry<image_tiles, without_scratch<OccludeArguments, occlude_tile<kImageTilePx>>>;
constexpr auto retarget_entry =
    kEntry<image_tiles, without_scratch<RetargetArguments, retarget_tile<kImageTilePx>>>;
constexpr auto relight_entry = kEntry<whole_image, relight_image>;
constexpr auto warp_entry = kEntry<image_tiles, without_scratch<WarpArguments, warp_tile<kImageTilePx>>>;
constexpr auto soften_entry = kEntry<image_tiles, soften_tile<kImageTilePx>>;
constexpr auto scatter_entry = kEntry<whole_image, scatter_image>;
constexpr auto flat_panel_entry = kEntry<image_tiles, expose_tile<kImageTilePx>>;

}  // namespace

#define DRRSIM_ENTRY(name, Arguments) name##_entry,
const cpu::KernelTable kKernels{{DRRSIM_KERNELS(DRRSIM_ENTRY) DRRSIM_HOST_KERNELS(DRRSIM_ENTRY)}};

}  // namespace drrsim::DRRSIM_TARGET
