// Compiled once for each instruction set, with DRRSIM_TARGET as its namespace. It uses nothing from the
// standard library, whose inline functions the linker could share between instruction sets.
#include "../degrade.h"
#include "../morphology.h"
#include "../tone.h"
#include "kernel_table.h"
#include "project.h"

namespace drrsim::DRRSIM_TARGET {
namespace {

// Large enough that redrawing the halo is cheap, small enough for the level 2 cache.
constexpr int kImageTilePx = 128;

int image_tiles(const Panel& panel) { return tiles_per_image(panel, kImageTilePx, kImageTilePx); }
int whole_image(const Panel&) { return 1; }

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

constexpr auto trilinear_entry = kEntry<tasks_per_view, project_tile<Rule::trilinear>>;
constexpr auto siddon_entry = kEntry<tasks_per_view, project_tile<Rule::siddon>>;
constexpr auto target_entry = kEntry<tasks_per_view, project_tile<Rule::target>>;
constexpr auto morphology_entry = kEntry<image_tiles, morph_tile<kImageTilePx>>;
constexpr auto tone_entry = kEntry<whole_image, tone_image>;
constexpr auto degrade_entry = kEntry<image_tiles, degrade_tile<kImageTilePx>>;
constexpr auto noise_maps_entry = kEntry<image_tiles, map_tile_noise<kImageTilePx>>;

}  // namespace

#define DRRSIM_ENTRY(name, Arguments) name##_entry,
const cpu::KernelTable kKernels{{DRRSIM_KERNELS(DRRSIM_ENTRY)}};

}  // namespace drrsim::DRRSIM_TARGET
