// What the host must know of a field before rays are bent by it. One task takes one plane of nodes.
#pragma once

#include "../field.h"
#include "packet.h"

namespace drrsim::DRRSIM_TARGET {

// Nodes are unpacked a patch at a time, with a rim of one. Beyond the grid they repeat its edge.
constexpr int kPatchSide = 126;
constexpr int kPatchStride = kPatchSide + 2 + kLanes;

struct SurveyScratch {
  float patch[3][kPatchSide + 2][3][kPatchStride];  // [z][y][part][x]
};

DRRSIM_INLINE void unpack_patch(const Fields& fields, const float* nodes, int z, const Tile& tile,
                                SurveyScratch& scratch) {
  const int* size = fields.size;
  for (int plane = 0; plane < 3; ++plane) {
    for_each_run(tile.rows + 2, tile.columns + 2, [&](int row, int column) {
      const int start =
          clamp(z + plane - 1, 0, size[kZ] - 1) * size[kY] + clamp(tile.top + row - 1, 0, size[kY] - 1);
      const Int x = tile.left + column - 1 + lane_index();
      Triple low, high;
      const NodeIndices indices(start * size[kX] + clamp(x, splat(0), splat(size[kX] - 2)));
      gather_node_pairs(nodes, indices, low.parts, high.parts);
      for (int part = 0; part < 3; ++part) {
        store(scratch.patch[plane][row][part] + column, x >= size[kX] - 1 ? high[part] : low[part]);
      }
    });
  }
}

inline void survey_plane(const SurveyArguments& arguments, int task, SurveyScratch& scratch) {
  const Fields& fields = arguments.fields;
  const int z = task % fields.size[kZ];
  const int rim = arguments.ends_in_air != 0;
  const Panel plane{1, fields.size[kY], fields.size[kX], 0, 0, 0};
  const auto cell_edge = [&](int axis) {
    return by_axis([&](int part) { return splat(arguments.mm_per_node[part][axis]); });
  };
  const Triple edges[] = {cell_edge(kX), cell_edge(kY), cell_edge(kZ)};
  const Float per_volume = 1.0f / dot(edges[kX], cross(edges[kY], edges[kZ]));
  const Triple per_mm_squared = by_axis([&](int axis) { return 1.0f / dot(edges[axis], edges[axis]); });

  Float jacobian = splat(1e30f), bend_power = splat(0.0f), bend_peak = splat(0.0f);
  Int worst_node = splat(0);
  Triple low{{jacobian, jacobian, jacobian}}, high{{-jacobian, -jacobian, -jacobian}};
  for (int patch = 0; patch < tiles_per_image(plane, kPatchSide, kPatchSide); ++patch) {
    const Tile tile = tile_at(plane, kPatchSide, kPatchSide, patch);
    unpack_patch(fields, nodes_of(fields, task / fields.size[kZ]), z, tile, scratch);
    for_each_run(tile.rows, tile.columns, [&](int row, int column) {
      const auto neighbour = [&](int axis, int step) {
        const auto& parts = scratch.patch[1 + step * (axis == kZ)][row + 1 + step * (axis == kY)];
        return by_axis([&](int part) { return load(parts[part] + column + 1 + step * (axis == kX)); });
      };
      const Mask is_node = column + lane_index() < tile.columns;
      const Int node[] = {tile.left + column + lane_index(), splat(tile.top + row), splat(z)};
      const Triple here = neighbour(kX, 0);
      // The edges that meet at a node make the corners of eight cells.
      Triple sides[3][2];
      Float bend = splat(0.0f);
      DRRSIM_UNROLL
      for (int axis = 0; axis < 3; ++axis) {
        sides[axis][0] = edges[axis] - (neighbour(axis, -1) - here);
        sides[axis][1] = edges[axis] - (here - neighbour(axis, 1));
        const Triple change = sides[axis][1] - sides[axis][0];
        const Mask is_inner = (node[axis] >= rim) & (node[axis] < fields.size[axis] - rim);
        bend += is_inner ? dot(change, change) * (per_mm_squared[axis] * per_mm_squared[axis]) : splat(0.0f);
        low[axis] = is_node ? min(here[axis], low[axis]) : low[axis];
        high[axis] = is_node ? max(here[axis], high[axis]) : high[axis];
      }
      Float smallest = splat(1e30f);
      DRRSIM_UNROLL
      for (int corner = 0; corner < 4; ++corner) {
        const Triple normal = cross(sides[kY][corner & 1], sides[kZ][corner >> 1]);
        smallest = min(min(dot(sides[kX][0], normal) * per_volume, dot(sides[kX][1], normal) * per_volume),
                       smallest);
      }
      const Mask is_worse = is_node & (smallest < jacobian);
      jacobian = is_worse ? smallest : jacobian;
      worst_node = is_worse ? node[kY] * plane.columns + node[kX] : worst_node;
      bend = is_node ? bend : splat(0.0f);
      bend_power += bend, bend_peak = max(bend, bend_peak);
    });
  }

  const Mask all = splat(-1);
  PlaneSurvey& found = arguments.planes[task];
  found.jacobian = least(jacobian, all);
  found.worst_node = float(worst_node[__builtin_ctz(lane_bits(jacobian == found.jacobian))]);
  found.bend_power = reduce(bend_power, [](Float a, Float b) { return a + b; });
  found.bend_peak = most(bend_peak, all);
  for (int axis = 0; axis < 3; ++axis) {
    found.low_mm[axis] = least(low[axis], all), found.high_mm[axis] = most(high[axis], all);
  }
}

}  // namespace drrsim::DRRSIM_TARGET
