// Reduces a view's float64 geometry to the few floats that the kernels need for one grid.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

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

inline void fill(PanelVector& destination, Vector center, Vector per_column, Vector per_row) {
  const auto narrow = [](float* to, Vector from) { to[kX] = from.x, to[kY] = from.y, to[kZ] = from.z; };
  narrow(destination.center, center);
  narrow(destination.per_column, per_column);
  narrow(destination.per_row, per_row);
}

// The central ray's speeds on the three axes, raised by the fan's spread over the grid.
inline std::array<double, 3> typical_speeds(const Grid& grid, const Beam& beam, double share) {
  const Vector direction = beam.center - beam.source;
  std::array<double, 3> speeds{std::abs(direction.x), std::abs(direction.y), std::abs(direction.z)};
  const double fastest = *std::max_element(speeds.begin(), speeds.end());
  for (int axis = 0; axis < 3 && !beam.parallel; ++axis) {
    speeds[axis] = std::fmin(std::hypot(speeds[axis], grid.size[axis] / 4.0 / share), fastest);
  }
  return speeds;
}

inline bool is_inside(const Grid& grid, const Vector& point) {
  const auto within = [&](double index, int axis) { return index > 0 && index < grid.size[axis]; };
  return within(point.x, kX) && within(point.y, kY) && within(point.z, kZ);
}

// Finds the pixels that the grid's box can shade.
inline void bound_shadow(const Grid& grid, const Beam& beam, const std::array<double, 2>& center_px,
                         View& view) {
  const Vector direction = beam.center - beam.source;
  const Vector normal = beam.column_step.cross(beam.row_step);
  const double volume = normal.dot(direction);
  constexpr double far_px = 1e6;
  double low[] = {far_px, far_px}, high[] = {-far_px, -far_px};
  for (int corner = 0; corner < 8; ++corner) {
    const auto side = [&](int axis) {
      return corner >> axis & 1 ? grid.hull_high[axis] : grid.hull_low[axis];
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

inline View reduce_view(const Grid& grid, const Beam& beam, const std::array<double, 2>& center_px,
                        const Roughness& roughness, int least_taps) {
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
  view.taps = choose_taps(grid, roughness, typical_speeds(grid, beam, share),
                          is_inside(grid, beam.source) || is_inside(grid, beam.center), least_taps);
  bound_shadow(grid, beam, center_px, view);
  return view;
}

}  // namespace drrsim
