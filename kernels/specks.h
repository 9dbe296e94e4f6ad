// Specks are beads, markers and clips of a few voxels, which the marcher's samples and chords are too coarse
// for. They are taken out of the grid, and this kernel adds each of their voxels' exact integral to the
// image.
#pragma once

#include "derivatives.h"

namespace drrsim::DRRSIM_TARGET {

constexpr int kSpecksAtOnce = 256;
constexpr int kMostChords = 96;

// For each of a few specks, the box that holds it once it is deformed, and the pixels that this box shades.
struct SpeckScratch {
  float low[3][kSpecksAtOnce], high[3][kSpecksAtOnce];
  float first_px[2][kSpecksAtOnce], last_px[2][kSpecksAtOnce];  // Right and down from the panel's centre.
};

DRRSIM_INLINE Triple corner_of(const Triple& low, const Triple& high, int corner) {
  return by_axis([&](int axis) { return corner >> axis & 1 ? high[axis] : low[axis]; });
}

// Widens a box of the grid to the points that the field takes into it.
DRRSIM_INLINE void deform_box(const Fields& fields, const float* nodes, Triple& low, Triple& high) {
  const Triple from = low, to = high, center = lerp(from, to, splat(0.5f));
  const Triple middle = low = high = preimage(fields, nodes, center, center);
  for (int corner = 0; corner < 8; ++corner) {
    const Triple goal = corner_of(from, to, corner);
    const Triple found = preimage(fields, nodes, goal, middle - (center - goal));
    low = by_axis([&](int axis) { return min(found[axis], low[axis]); });
    high = by_axis([&](int axis) { return max(found[axis], high[axis]); });
  }
  // The box's faces may bulge between its corners.
  const Triple size = high - low;
  low = advanced(low, size, splat(-0.0625f)), high = advanced(high, size, splat(0.0625f));
}

// Fills the scratch from `slot` on, for a lane's worth of specks.
DRRSIM_INLINE void place_specks(const SpeckArguments& arguments, const View& view, int first, int slot,
                                SpeckScratch& scratch) {
  const Int place = min(first + lane_index(), splat(arguments.speck_count - 1)) * int(sizeof(Speck) / 4);
  Triple low = by_axis([&](int axis) { return gather(arguments.specks->low + axis, place); });
  Triple high = by_axis([&](int axis) { return gather(arguments.specks->high + axis, place); });
  if (arguments.fields.count) deform_box(arguments.fields, nodes_of(arguments.fields, view.field), low, high);

  Float first_px[2] = {splat(1e6f), splat(1e6f)}, last_px[2] = {splat(-1e6f), splat(-1e6f)};
  for (int corner = 0; corner < 8; ++corner) {
    const Triple seen = seen_in(view, corner_of(low, high, corner));
    DRRSIM_UNROLL
    for (int axis = 0; axis < 2; ++axis) {
      // A box that reaches behind the source can shade any pixel.
      first_px[axis] = seen[2] > 0.0f ? min(seen[axis], first_px[axis]) : splat(-1e6f);
      last_px[axis] = seen[2] > 0.0f ? max(seen[axis], last_px[axis]) : splat(1e6f);
    }
  }
  DRRSIM_UNROLL
  for (int axis = 0; axis < 3; ++axis) {
    store(scratch.low[axis] + slot, low[axis]), store(scratch.high[axis] + slot, high[axis]);
    if (axis < 2)
      store(scratch.first_px[axis] + slot, first_px[axis]),
          store(scratch.last_px[axis] + slot, last_px[axis]);
  }
}

// The mean of a constant voxel over a chord that starts at `offset` from its centre.
DRRSIM_INLINE Float box_mean(const Triple& offset, const Triple& span, const Triple& per_span) {
  Float enter = splat(0.0f), leave = splat(1.0f), weight = splat(1.0f);
  DRRSIM_UNROLL
  for (int axis = 0; axis < 3; ++axis) {
    // A ray along a face takes half, as it does in the grid.
    const Mask is_level = abs(span[axis]) < 1e-12f;
    weight *= is_level ? saturate(fma(0.5f - abs(offset[axis]), splat(1e12f), splat(0.5f))) : splat(1.0f);
    const Float reach = is_level ? splat(1.0f) : splat(0.5f);
    keep_between(-reach, reach, offset[axis], per_span[axis], enter, leave);
  }
  return weight * max(leave - enter, splat(0.0f));
}

// The same of an interpolated voxel. Between the three tents' peaks it is a cubic, which Gauss's rule solves.
// It solves the gradient too, and `also` is given each of the rule's points, with its weight and its tents.
template <class Also>
DRRSIM_INLINE Float tent_mean(const Triple& offset, const Triple& span, const Triple& per_span, Also also) {
  Float enter = splat(0.0f), leave = splat(1.0f), mean = splat(0.0f);
  DRRSIM_UNROLL
  for (int axis = 0; axis < 3; ++axis)
    keep_between(splat(-1.0f), splat(1.0f), offset[axis], per_span[axis], enter, leave);
  if (!any(enter < leave)) return mean;
  const Triple peaks = by_axis([&](int axis) { return clamp(-offset[axis] * per_span[axis], enter, leave); });
  const Float lesser = min(peaks[0], peaks[1]), greater = max(peaks[0], peaks[1]);
  const Float cuts[] = {enter, min(lesser, peaks[2]), clamp(peaks[2], lesser, greater),
                        max(greater, peaks[2]), leave};
  DRRSIM_UNROLL
  for (int piece = 0; piece < 4; ++piece) {
    const auto value_at = [&](float share) {
      const Float along = lerp(cuts[piece], cuts[piece + 1], splat(share));
      const Triple at = advanced(offset, span, along);
      const Triple tents = by_axis([&](int axis) { return 1.0f - abs(at[axis]); });
      also(along, enter < leave ? 0.5f * (cuts[piece + 1] - cuts[piece]) : splat(0.0f), at, tents);
      return tents[kX] * tents[kY] * tents[kZ];
    };
    mean = fma(value_at(0.21132487f) + value_at(0.78867513f), 0.5f * (cuts[piece + 1] - cuts[piece]), mean);
  }
  return enter < leave ? max(mean, splat(0.0f)) : splat(0.0f);
}

// One speck's line integrals. `low` and `high` bound it as it is deformed. If it `derives`, each chord's
// gradient is shared between its two ends, and given to `sum_up`.
template <bool derives>
DRRSIM_INLINE Float speck_integral(const SpeckArguments& arguments, const View& view, const Speck& speck,
                                   const Triple& low, const Triple& high, const Line& line,
                                   GradientSums& sum_up) {
  const Triple &point = line.point, &direction = line.direction;
  Float enter = splat(view.source_t), leave = splat(view.detector_t), sum = splat(0.0f);
  DRRSIM_UNROLL
  for (int axis = 0; axis < 3; ++axis) {
    keep_between(low[axis], high[axis], point[axis], reciprocal(direction[axis]), enter, leave);
  }
  if (!any(enter < leave)) return sum;

  const Fields& fields = arguments.fields;
  const int first = int(clamp(speck.first_voxel, 0.0f, float(arguments.voxel_count)));
  const int end = int(clamp(speck.end_voxel, 0.0f, float(arguments.voxel_count)));
  const Float mm_per_t = length_mm(arguments.grid, direction.parts);
  const Float wanted = fields.count ? (leave - enter) * mm_per_t / speck.chord_mm : splat(0.0f);
  const Int chords =
      enter < leave ? truncate(clamp(wanted, splat(0.0f), splat(kMostChords - 1.0f))) + 1 : splat(0);
  const Float step = (leave - enter) / to_float(chords);
  const auto on_curve = [&](int index) {
    const Triple straight = advanced(point, direction, fma(step, splat(float(index)), enter));
    return fields.count ? displaced(fields, nodes_of(fields, view.field), straight) : straight;
  };
  Triple before = on_curve(0), here = on_curve(1), from = before;
  for (int chord = 1; any(chord <= chords); ++chord) {
    Triple to = here;
    if (fields.count) {
      // A chord lies to one side of its arc. Moving the knots outwards puts it right on average.
      const Triple after = on_curve(chord + 1);
      to = advanced(here, (here - before) - (after - here), splat(1.0f / 12));
      before = here, here = after;
    }
    const Triple span = to - from, middle = lerp(from, to, splat(0.5f));
    const Triple per_span = by_axis([&](int axis) { return reciprocal(span[axis]); });
    const Triple reach = by_axis([&](int axis) { return fma(abs(span[axis]), splat(0.5f), splat(1.01f)); });
    Triple gradient{}, at_end{};
    for (int index = first; index < end; ++index) {
      const SpeckVoxel& voxel = arguments.voxels[index];
      const auto beyond = [&](int axis) { return abs(middle[axis] - voxel.center[axis]) - reach[axis]; };
      const Mask is_near = (max(beyond(kX), max(beyond(kY), beyond(kZ))) < 0.0f) & (chord <= chords);
      if (!any(is_near)) continue;
      const Triple offset = from - spread(voxel.center);
      const auto add_gradient = [&](Float along, Float weight, const Triple& at, const Triple& tents) {
        if constexpr (derives) {
          weight = is_near ? weight * voxel.counts : splat(0.0f);
          const Triple slopes = by_axis([&](int axis) {
            return (at[axis] < 0.0f ? weight : -weight) * tents[(axis + 1) % 3] * tents[(axis + 2) % 3];
          });
          gradient = advanced(gradient, slopes, splat(1.0f)), at_end = advanced(at_end, slopes, along);
        }
      };
      const Float mean = arguments.is_siddon ? box_mean(offset, span, per_span)
                                             : tent_mean(offset, span, per_span, add_gradient);
      sum = is_near ? fma(mean, splat(voxel.counts), sum) : sum;
    }
    if constexpr (derives) {
      const Float scale = step * mm_per_t * arguments.grid.value_per_count;
      DRRSIM_KEEP_LOOP
      for (int knot = chord - 1; knot <= chord; ++knot) {
        const Triple own = by_axis([&](int axis) {
          const Float part = (knot == chord ? at_end[axis] : gradient[axis] - at_end[axis]) * scale;
          return (chord <= chords) & (abs(part) < 1e30f) ? part : splat(0.0f);
        });
        sum_up.add(line, chord <= chords ? fma(step, splat(float(knot)), enter) : splat(0.0f), own);
      }
    }
    from = to;
  }
  const Float integral = sum * step * mm_per_t * arguments.grid.value_per_count;
  return (enter < leave) & (integral < 1e30f) ? integral : splat(0.0f);
}

// Specks are added in order, so that a pixel's sum does not depend on its tile.
template <int tile_px, bool derives>
DRRSIM_INLINE void add_specks(const SpeckArguments& arguments, int index, SpeckScratch& scratch) {
  const Panel& panel = arguments.panel;
  const Tile tile = tile_at(panel, tile_px, tile_px, index);
  const View& view = arguments.views[tile.image];
  for (int first = 0; first < arguments.speck_count; first += kSpecksAtOnce) {
    const int count = min(arguments.speck_count - first, kSpecksAtOnce);
    for_each_run(1, count,
                 [&](int, int slot) { place_specks(arguments, view, first + slot, slot, scratch); });
    for (int slot = 0; slot < count; ++slot) {
      const auto in_tile = [](float pixel, int start, int size) {
        return int(clamp(pixel, float(start), float(start + size)));
      };
      const int left = in_tile(scratch.first_px[0][slot] + panel.center_column, tile.left, tile.columns);
      const int top = in_tile(scratch.first_px[1][slot] + panel.center_row, tile.top, tile.rows);
      const int columns =
          in_tile(scratch.last_px[0][slot] + panel.center_column + 2, tile.left, tile.columns) - left;
      const int rows = in_tile(scratch.last_px[1][slot] + panel.center_row + 2, tile.top, tile.rows) - top;
      if (rows <= 0 || columns <= 0) continue;
      const Triple low = by_axis([&](int axis) { return splat(scratch.low[axis][slot]); });
      const Triple high = by_axis([&](int axis) { return splat(scratch.high[axis][slot]); });
      for_each_run(rows, columns, [&](int row, int column) {
        const Float down = splat(float(top + row) - panel.center_row);
        const Float right = to_float(left + column + lane_index()) - panel.center_column;
        const Line line = unbounded_line(view, down, right);
        const int64 offset = pixel_offset(panel, tile.image, top + row, left + column);
        const int count = columns - column;
        GradientSums sum_up(arguments, view,
                            derives ? weights_at(arguments.adjoint, offset, count) : splat(0.0f));
        const Float added =
            speck_integral<derives>(arguments, view, arguments.specks[first + slot], low, high, line, sum_up);
        store(arguments.integral + offset, load(arguments.integral + offset, count) + added, count);
        if constexpr (derives)
          write_derivatives<true>(arguments, tile.image, top + row, left + column, count, line,
                                  sum_up.finish(added));
      });
    }
    // No member of the team may refill the scratch while another still reads it.
    for_each_run(0, 0, [](int, int) {});
  }
}

}  // namespace drrsim::DRRSIM_TARGET
