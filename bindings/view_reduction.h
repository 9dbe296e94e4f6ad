// Reduces a view's float64 geometry to the few floats that the kernels need for one grid.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "tap_choice.h"

namespace drrsim {

struct Vector {
  double x, y, z;
  Vector operator+(const Vector& other) const { return {x + other.x, y + other.y, z + other.z}; }
  Vector operator*(double factor) const { return {x * factor, y * factor, z * factor}; }
  Vector operator-(const Vector& other) const { return *this + other * -1; }
  double dot(const Vector& other) const { return x * other.x + y * other.y + z * other.z; }
  Vector cross(const Vector& other) const {
    return {y * other.z - z * other.y, z * other.x - x * other.z, x * other.y - y * other.x};
  }
};

// A view as Python stores it, but in the grid's index coordinates.
struct Beam {
  Vector source, center, column_step, row_step;
  bool parallel;
};

// How a view's rays are bent. The displacements are in the grid's indices.
struct Bend {
  int field;
  double chord_mm, small_cell_mm, large_cell_mm;
  std::array<double, 3> least, greatest;
};

inline double length_mm(const Grid& grid, const Vector& step) {
  const auto part = [&](const float* row) { return step.dot({row[kX], row[kY], row[kZ]}); };
  return std::hypot(part(grid.mm_per_index[0]), part(grid.mm_per_index[1]), part(grid.mm_per_index[2]));
}

// The points that such displacements can take into the hull.
inline Hull widened(Hull hull, const Bend& bend) {
  const auto widen = [&](int slab, double least, double greatest) {
    hull.low[slab] -= float(greatest), hull.high[slab] -= float(least);
  };
  for (int axis = 0; axis < 3; ++axis) {
    const int next = (axis + 1) % 3, sum = 3 + 2 * axis;
    widen(axis, bend.least[axis], bend.greatest[axis]);
    widen(sum, bend.least[axis] + bend.least[next], bend.greatest[axis] + bend.greatest[next]);
    widen(sum + 1, bend.least[axis] - bend.greatest[next], bend.greatest[axis] - bend.least[next]);
  }
  return hull;
}

inline void fill(PanelVector& destination, Vector center, Vector per_column, Vector per_row) {
  const auto narrow = [](float* to, Vector from) { to[kX] = from.x, to[kY] = from.y, to[kZ] = from.z; };
  narrow(destination.center, center);
  narrow(destination.per_column, per_column);
  narrow(destination.per_row, per_row);
}

// The central ray's speeds on the three axes, raised by the fan's spread over the grid and by bending.
inline std::array<double, 3> typical_speeds(const Grid& grid, const Beam& beam, double share, bool is_bent) {
  constexpr double kTypicalShear = 0.15;
  const Vector direction = beam.center - beam.source;
  std::array<double, 3> speeds{std::abs(direction.x), std::abs(direction.y), std::abs(direction.z)};
  const double fastest = *std::max_element(speeds.begin(), speeds.end());
  for (int axis = 0; axis < 3; ++axis) {
    const double spread = beam.parallel ? 0 : grid.size[axis] / 4.0 / share;
    const double voxel_mm = length_mm(grid, {double(axis == kX), double(axis == kY), double(axis == kZ)});
    const double shear = is_bent ? kTypicalShear * length_mm(grid, direction) / voxel_mm : 0;
    speeds[axis] = std::fmin(std::hypot(speeds[axis], spread, shear), fastest);
  }
  return speeds;
}

inline bool is_inside(const Grid& grid, const Vector& point) {
  const auto within = [&](double index, int axis) { return index > 0 && index < grid.size[axis]; };
  return within(point.x, kX) && within(point.y, kY) && within(point.z, kZ);
}

// Finds the pixels that the hull's box can shade.
inline void bound_shadow(const Beam& beam, const std::array<double, 2>& center_px, View& view) {
  const Vector direction = beam.center - beam.source;
  const Vector normal = beam.column_step.cross(beam.row_step);
  const double volume = normal.dot(direction);
  constexpr double far_px = 1e6;
  double low[] = {far_px, far_px}, high[] = {-far_px, -far_px};
  for (int corner = 0; corner < 8; ++corner) {
    const auto side = [&](int axis) {
      return corner >> axis & 1 ? view.hull.high[axis] : view.hull.low[axis];
    };
    const Vector offset = Vector{side(kX), side(kY), side(kZ)} - beam.source;
    const double depth = beam.parallel ? 1 : normal.dot(offset) / volume;
    const Vector readers[] = {beam.row_step.cross(direction), direction.cross(beam.column_step)};
    for (int axis = 0; axis < 2; ++axis) {
      const double pixel = center_px[axis] + readers[axis].dot(offset) / volume / depth;
      // A box that reaches behind the source can shade any pixel.
      low[axis] = depth > 0 ? std::fmax(-far_px, std::fmin(low[axis], pixel)) : -far_px;
      high[axis] = depth > 0 ? std::fmin(far_px, std::fmax(high[axis], pixel)) : far_px;
    }
  }
  view.first_column = int(std::floor(low[0])), view.last_column = int(std::ceil(high[0]));
  view.first_row = int(std::floor(low[1])), view.last_row = int(std::ceil(high[1]));
}

inline View reduce_view(const Grid& grid, const Beam& beam, const std::optional<Bend>& bend,
                        const std::array<double, 2>& center_px, const Roughness& roughness, int least_taps) {
  const Vector direction = beam.center - beam.source;
  const Vector normal = beam.column_step.cross(beam.row_step);
  const Vector middle{grid.size[kX] / 2.0, grid.size[kY] / 2.0, grid.size[kZ] / 2.0};
  // How far from source to detector the grid's middle lies.
  const double share = normal.dot(middle - beam.source) / normal.dot(direction);
  const double point_spread = beam.parallel ? 1 : share, direction_spread = beam.parallel ? 0 : 1;
  View view{};
  fill(view.point, beam.source + direction * share, beam.column_step * point_spread,
       beam.row_step * point_spread);
  fill(view.direction, direction, beam.column_step * direction_spread, beam.row_step * direction_spread);
  view.source_t = float(-share);
  view.detector_t = float(1 - share);
  const auto speeds = typical_speeds(grid, beam, share, bend.has_value());
  view.taps = choose_taps(grid, roughness, speeds,
                          is_inside(grid, beam.source) || is_inside(grid, beam.center), least_taps);
  view.hull = bend ? widened(grid.hull, *bend) : grid.hull;
  if (bend) {
    const double planes_per_mm = *std::max_element(speeds.begin(), speeds.end()) / length_mm(grid, direction);
    const double pixel_mm = std::fmax(length_mm(grid, beam.column_step), length_mm(grid, beam.row_step));
    // Near a source, cells are much wider on the grid's far side than in its middle.
    const double far_share =
        beam.parallel ? 1 : std::fmin(share + length_mm(grid, middle) / length_mm(grid, direction), 1);
    const double ray_gap_mm = pixel_mm * std::fmax(point_spread, 0.7 * far_share);
    if (kLeastCellPx * ray_gap_mm <= bend->small_cell_mm) view.cell_px = kLeastCellPx;
    if (kMostCellPx * ray_gap_mm <= bend->large_cell_mm) view.cell_px = kMostCellPx;
    view.field = bend->field;
    view.slab_planes = int(std::fmax(std::fmin(bend->chord_mm * planes_per_mm + 0.3, kMaxSide), 1));
  }
  bound_shadow(beam, center_px, view);
  return view;
}

}  // namespace drrsim
