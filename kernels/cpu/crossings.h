// The share of a view's rays that cross the marked part of any of some flat sheets. One task takes one view.
#pragma once

#include "../field.h"

namespace drrsim::DRRSIM_TARGET {

inline void count_crossings(const CrossingArguments& arguments, int view) {
  const float (&vectors)[4][3] = arguments.vectors[view];
  const float *source = vectors[0], *center = vectors[1], *per_column = vectors[2], *per_row = vectors[3];
  int crossings = 0;
  for (int first = 0; first < arguments.ray_count; first += kLanes) {
    const int count = arguments.ray_count - first;
    const Float right = load(arguments.offsets_px + first, count);
    const Float down = load(arguments.offsets_px + arguments.ray_count + first, count);
    const Triple in_panel =
        by_axis([&](int axis) { return right * per_column[axis] + down * per_row[axis]; });
    const Triple start =
        by_axis([&](int axis) { return source[axis] + (arguments.parallel ? in_panel[axis] : splat(0.0f)); });
    const Triple end = by_axis([&](int axis) { return center[axis] + in_panel[axis]; });

    Mask is_pending = lane_index() < count;
    for (int index = 0; index < arguments.sheet_count && any(is_pending); ++index) {
      const Sheet& sheet = arguments.sheets[index];
      const Triple from = transform(sheet.index_from_table, start),
                   to = transform(sheet.index_from_table, end);
      const Triple at = lerp(from, to, from[2] / (from[2] - to[2]));
      const Float column = at[0] + 0.5f, row = at[1] + 0.5f;
      const Mask meets = is_pending & ((from[2] < 0.0f) != (to[2] < 0.0f)) & (column >= 0.0f) &
                         (column < float(sheet.columns)) & (row >= 0.0f) & (row < float(sheet.rows));
      if (!any(meets)) continue;
      const Int place =
          truncate(meets ? row : splat(0.0f)) * sheet.columns + truncate(meets ? column : splat(0.0f));
      const Mask crosses = meets & (gather(arguments.marks + sheet.first_mark, place) != 0);
      crossings += __builtin_popcount(lane_bits(crosses));
      is_pending &= !crosses;
    }
  }
  arguments.shares[view] = float(crossings) / float(arguments.ray_count);
}

}  // namespace drrsim::DRRSIM_TARGET
