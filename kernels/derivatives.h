// How a line integral changes with its ray, and with the field that bends it.
//
// Two sums along the ray give every derivative: that of the volume's gradient, and its first moment.
#pragma once

#include "carry.h"
#include "march.h"
#include "team.h"

namespace drrsim::DRRSIM_TARGET {

constexpr float kRadiansPerDegree = 0.017453293f;

// Along point + t · direction: the integrals of the volume, of its gradient per index, and of t times that.
struct Moments {
  Float integral;
  Triple gradient, moment;
};

// A march has summed the slopes across the ray. Along it, the gradient's integral follows from the ends.
template <class Volume>
DRRSIM_INLINE Moments straight_moments(const Grid& grid, const Volume& volume, const View& view,
                                       const Line& line, const Ray& ray, Float integral,
                                       const Slopes& slopes) {
  const Mask along_x = ray.axis == int(kX), along_z = ray.axis == int(kZ), hits = ray.axis != kMissed;
  const auto on_axis = [&](const Triple& vector) {
    return along_z ? vector[kZ] : along_x ? vector[kX] : vector[kY];
  };
  const Float per_speed = 1.0f / on_axis(line.direction), scale = ray.mm_per_plane * grid.value_per_count;
  Float rise = splat(0.0f), rise_moment = -integral;
  if (any(hits & ends_inside(ray, ray.first_plane, ray.last_plane))) {
    const Float per_count = length_mm(grid, line.direction.parts) * grid.value_per_count;
    DRRSIM_KEEP_LOOP
    for (int end = 0; end < 2; ++end) {
      const float t = end ? view.detector_t : view.source_t;
      const Float value = cube_at(volume, advanced(line.point, line.direction, splat(t))).value() *
                          (end ? per_count : -per_count);
      rise += value, rise_moment += value * t;
    }
  }
  const auto completed = [&](Float a, Float b, Float along) {
    const Float depth = along * per_speed - a * ray.a_slope - b * ray.b_slope;
    const Triple vector{{along_x ? depth : a, along_x ? a : along_z ? b : depth, along_z ? depth : b}};
    return by_axis([&](int axis) { return hits ? vector[axis] : splat(0.0f); });
  };
  const auto by_t = [&](int side) {
    return fma(-on_axis(line.point), slopes.sums[side], slopes.moments[side]) * per_speed * scale;
  };
  return {integral, completed(slopes.sums[0] * scale, slopes.sums[1] * scale, rise),
          completed(by_t(0), by_t(1), rise_moment)};
}

DRRSIM_INLINE Triple times(const float (&matrix)[3][3], const Triple& vector) {
  return by_axis([&](int axis) { return add_product(splat(0.0f), matrix[axis], vector); });
}

// Gradients go through a map backwards, and so by its transpose.
template <int columns>
DRRSIM_INLINE Triple pulled_back(const float (&matrix)[3][columns], const Triple& gradient) {
  return by_axis([&](int axis) {
    const float column[] = {matrix[0][axis], matrix[1][axis], matrix[2][axis]};
    return add_product(splat(0.0f), column, gradient);
  });
}

DRRSIM_INLINE void find_derivatives(const Grid& grid, const Derivatives& wanted, const View& view,
                                    const Line& line, const Moments& moments, Float (&found)[kDerivatives]) {
  const Triple gradient = pulled_back(wanted.index_per_mm, moments.gradient);
  const Triple moment = pulled_back(wanted.index_per_mm, moments.moment);
  const Triple span_mm = times(grid.mm_per_index, line.direction);
  Triple first, second;
  if (wanted.is_rigid) {
    first = Triple{} - gradient;
    second =
        cross(gradient, times(grid.mm_per_index, line.point - spread(wanted.pivot))) - cross(span_mm, moment);
    second = advanced(Triple{}, second, splat(kRadiansPerDegree));
  } else {
    // Moving an end also stretches the ray.
    second = advanced(advanced(moment, gradient, splat(-view.source_t)), span_mm,
                      moments.integral / dot(span_mm, span_mm));
    first = gradient - second;
  }
  DRRSIM_UNROLL
  for (int axis = 0; axis < 3; ++axis) found[axis] = first[axis], found[3 + axis] = second[axis];
}

DRRSIM_INLINE int64 derivative_offset(const Panel& panel, int image, int channel, int row, int column) {
  return kDerivatives * pixel_offset(panel, image, 0, 0) + pixel_offset(panel, channel, row, column);
}

// For a run of `count` pixels, if they are wanted.
template <bool adds, class Arguments>
DRRSIM_INLINE void write_derivatives(const Arguments& arguments, int image, int row, int column, int count,
                                     const Line& line, const Moments& moments) {
  if (!arguments.derivatives.images) return;
  Float found[kDerivatives];
  find_derivatives(arguments.grid, arguments.derivatives, arguments.views[image], line, moments, found);
  DRRSIM_UNROLL
  for (int channel = 0; channel < kDerivatives; ++channel) {
    float* pixels =
        arguments.derivatives.images + derivative_offset(arguments.panel, image, channel, row, column);
    store(pixels, adds ? load(pixels, count) + found[channel] : found[channel], count);
  }
}

// Lanes past the run's end get zero.
DRRSIM_INLINE Float weights_at(const Adjoint& adjoint, int64 offset, int count) {
  return adjoint.weights ? load(adjoint.weights + offset, count) : splat(0.0f);
}

// A field's nodes round a point of the grid.
struct FieldCell {
  Int first_node;
  Cube mm[3];
  Mask is_inside[3];  // Beyond its edges a field is level.

  DRRSIM_INLINE FieldCell(const Fields& fields, const float* nodes, const Triple& point) {
    const int64 row = int64(fields.size[kX]) * kNodeFloats, plane = row * fields.size[kY];
    Triple share;
    const NodeIndices indices(first_node = node_below(fields, point, share));
    DRRSIM_UNROLL
    for (int line = 0; line < 4; ++line) {
      const int z = line / 2, y = line % 2;
      Triple low, high;
      gather_node_pairs(nodes + z * plane + y * row, indices, low.parts, high.parts);
      DRRSIM_UNROLL
      for (int axis = 0; axis < 3; ++axis)
        mm[axis].values[z][y][0] = low[axis], mm[axis].values[z][y][1] = high[axis];
    }
    const Triple at = transform(fields.node_from_index, point);
    DRRSIM_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      mm[axis].share = share;
      is_inside[axis] = (at[axis] >= float(fields.first[axis])) &
                        (at[axis] <= float(fields.first[axis] + fields.size[axis] - 1));
    }
  }
};

// Takes the volume's gradients along a ray, straight or bent, and makes its moments and its share of the
// field's gradient. That is kept while the ray stays in one cell, since adding to the totals is slow.
class GradientSums {
 public:
  template <class Arguments>
  DRRSIM_INLINE GradientSums(const Arguments& arguments, const View& view, Float weight)
      : fields_(arguments.fields),
        nodes_(nodes_of(fields_, view.field)),
        totals_(arguments.adjoint.node_totals),
        weight_(weight) {
    if (totals_) totals_ += (nodes_ - fields_.nodes) / kNodeFloats * 3;
  }

  // `gradient` is per index where the field reads, and is weighted by the length that it stands for.
  DRRSIM_INLINE void add(const Line& line, Float t, const Triple& gradient) {
    if (!fields_.count) return add_moments(t, gradient);
    const FieldCell cell(fields_, nodes_, advanced(line.point, line.direction, t));
    const Triple per_mm = pulled_back(fields_.index_per_mm, gradient);
    Cube along;
    along.share = cell.mm[0].share;
    for_each_corner([&](int z, int y, int x) {
      along.values[z][y][x] = dot(per_mm, by_axis([&](int axis) { return cell.mm[axis].values[z][y][x]; }));
    });
    const Triple slopes = along.slopes();
    const Triple per_node =
        by_axis([&](int axis) { return cell.is_inside[axis] ? slopes[axis] : splat(0.0f); });
    add_moments(t, advanced(gradient, pulled_back(fields_.node_from_index, per_node), splat(1.0f)));
    if (!totals_) return;
    flush(cell.first_node != first_node_);
    first_node_ = cell.first_node;
    for_each_corner([&](int z, int y, int x) {
      kept_[z][y][x] = advanced(kept_[z][y][x], per_mm, corner_weight(along.share, z, y, x));
    });
  }

  DRRSIM_INLINE Moments finish(Float integral) {
    if (totals_) flush(first_node_ >= 0);
    return {integral, gradient_, moment_};
  }

 private:
  DRRSIM_INLINE void add_moments(Float t, const Triple& gradient) {
    gradient_ = advanced(gradient_, gradient, splat(1.0f)), moment_ = advanced(moment_, gradient, t);
  }

  DRRSIM_INLINE void flush(Mask lanes) {
    if (!any(lanes)) return;
    for_each_corner([&](int z, int y, int x) {
      const Int node = first_node_ + ((z * fields_.size[kY] + y) * fields_.size[kX] + x);
      DRRSIM_UNROLL
      for (int axis = 0; axis < 3; ++axis) {
        add_to(totals_ + axis, 3 * node, kept_[z][y][x][axis] * weight_, lanes);
        kept_[z][y][x][axis] = lanes ? splat(0.0f) : kept_[z][y][x][axis];
      }
    });
  }

  const Fields& fields_;
  const float* nodes_;
  int64* totals_;
  Float weight_;
  Triple gradient_{}, moment_{}, kept_[2][2][2]{};
  Int first_node_{};
};

}  // namespace drrsim::DRRSIM_TARGET
