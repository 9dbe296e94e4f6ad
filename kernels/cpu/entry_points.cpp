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

template <auto task, class Arguments, class Scratch>
constexpr cpu::Entry make_entry(void (*)(const Arguments&, int, Scratch&), int tile_rows, int tile_columns) {
  static_assert(sizeof(Scratch) <= cpu::kScratchBytes);
  return {tile_rows, tile_columns, [](const void* arguments, int index, void* scratch) {
            // A private copy tells the compiler that no store can change the arguments.
            const Arguments own = *static_cast<const Arguments*>(arguments);
            task(own, index, *static_cast<Scratch*>(scratch));
          }};
}

template <auto task>
constexpr cpu::Entry entry(int tile_rows, int tile_columns) {
  return make_entry<task>(task, tile_rows, tile_columns);
}

constexpr auto trilinear_entry = entry<project_tile<Rule::trilinear>>(kTileRows, kTileColumns);
constexpr auto siddon_entry = entry<project_tile<Rule::siddon>>(kTileRows, kTileColumns);
constexpr auto target_entry = entry<project_tile<Rule::target>>(kTileRows, kTileColumns);
constexpr auto morphology_entry = entry<morph_tile<kImageTilePx>>(kImageTilePx, kImageTilePx);
constexpr auto tone_entry = entry<tone_image>(0, 0);
constexpr auto degrade_entry = entry<degrade_tile<kImageTilePx>>(kImageTilePx, kImageTilePx);
constexpr auto noise_maps_entry = entry<map_tile_noise<kImageTilePx>>(kImageTilePx, kImageTilePx);

}  // namespace

#define DRRSIM_ENTRY(name, Arguments) name##_entry,
const cpu::KernelTable kKernels{{DRRSIM_KERNELS(DRRSIM_ENTRY)}};

}  // namespace drrsim::DRRSIM_TARGET
