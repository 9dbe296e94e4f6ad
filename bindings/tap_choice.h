// Chooses how many samples each voxel plane gets, aiming at an error below 1e-3 over the volume's shadow.
//
// One sample a plane is exact for a ray along an axis. Otherwise its error grows with the ray's slopes and
// the volume's roughness, and averages out over a long path. The constants were fitted against the float64
// reference on real CTs, phantoms, spheres, boxes, beads and white noise.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "../kernels/arguments.h"

namespace drrsim {

// For each axis, sums over all lines of voxels along it.
struct Roughness {
  std::array<double, 3> bend_power;  // Of the squared second differences.
  std::array<double, 3> line_power;  // Of the line's squared total.
};

// `speeds` is how far the view's typical ray moves on each axis from source to detector, in voxels.
// A ray that ends inside the grid may have only a short path.
inline int choose_taps(const Grid& grid, const Roughness& roughness, const std::array<double, 3>& speeds,
                       bool ends_inside, int least_taps) {
  constexpr double kErrorPerRoughness = 0.055, kAllowedError = 9e-4;
  const int fastest = int(std::max_element(speeds.begin(), speeds.end()) - speeds.begin());
  double bends = 0, per_power = 0, per_plane = 0;
  for (int axis = 0; axis < 3; ++axis) {
    const double slope = speeds[axis] / speeds[fastest];
    if (axis != fastest) bends += slope * slope * roughness.bend_power[axis];
    per_power += slope / roughness.line_power[axis];
    per_plane = std::fmax(per_plane, slope / grid.size[axis]);
  }
  const double error = kErrorPerRoughness * std::sqrt(bends * per_power) * (ends_inside ? 4 : 1);
  // On a short path the lowest orders also blur edges wrongly, which outweighs the rest.
  const double planes = 1 / per_plane;
  const struct {
    int taps;
    double error_share;
  } choices[] = {{1, planes < 100 ? 3.0 : 1.0},
                 {2, planes < 50 ? 0.8 : 0.45},
                 {3, 0.22},
                 {4, 0.17},
                 {6, 0.09},
                 {8, 0.055},
                 {12, 0.03},
                 {16, 0.018},
                 {24, 0.009}};
  for (const auto [taps, error_share] : choices) {
    if (taps >= least_taps && error * error_share <= kAllowedError) return taps;
  }
  return kMaxTaps;
}

}  // namespace drrsim
