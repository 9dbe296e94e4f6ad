// The arrays of the kernels that take any values, give derivatives or run backwards.
#pragma once

#include "bound_fields.h"

namespace drrsim {

struct BoundDerivatives {
  pybind11::capsule images;
  Matrix<3, 3> index_per_mm;
  std::optional<std::array<double, 3>> pivot;  // With one, they are those of a rigid move.

  Derivatives for_launch(Launch& launch) const {
    const Panel& panel = launch.panel;
    Derivatives derivatives{};
    derivatives.images =
        launch.use("derivatives", images, kFloat32, {panel.count, kDerivatives, panel.rows, panel.columns})
            .data<float>();
    narrow(index_per_mm, derivatives.index_per_mm);
    if (pivot) std::copy(pivot->begin(), pivot->end(), derivatives.pivot);
    derivatives.is_rigid = pivot.has_value();
    return derivatives;
  }
};

// For the gradient of fields.
struct BoundAdjoint {
  pybind11::capsule weights, node_totals;

  Adjoint for_launch(Launch& launch, const Fields& fields) const {
    if (!fields.count) throw pybind11::value_error("the totals of nodes need fields");
    const int* size = fields.size;
    return {launch.use_images<float>("weights", weights, kFloat32), nullptr,
            launch.use("totals", node_totals, kInt64, {fields.count, size[kZ], size[kY], size[kX], 3})
                .data<int64>()};
  }
};

// An array of a grid's voxels without the border. Each of the grid's axes is one of the array's, which are
// counted from its last, and may run backwards.
struct BoundValues {
  pybind11::capsule array;
  std::array<int, 3> axes;
  std::array<bool, 3> is_reversed;

  template <class Element>
  Values layout(Launch& launch, const Grid& grid, ElementType type, Element*& data) const {
    if (!std::is_permutation(axes.begin(), axes.end(), std::array{0, 1, 2}.begin()))
      throw pybind11::value_error("the axes must be 0, 1 and 2");
    int sides[3];
    for (int axis = 0; axis < 3; ++axis) sides[axes[axis]] = grid.size[axis] - kBorderBefore - kBorderAfter;
    data = launch.use("values", array, type, {sides[2], sides[1], sides[0]}).data<Element>();
    const int strides[] = {1, sides[0], sides[0] * sides[1]};
    Values values{};
    if constexpr (std::is_const_v<Element>) values.voxels = data;
    for (int axis = 0; axis < 3; ++axis) {
      values.stride[axis] = is_reversed[axis] ? -strides[axes[axis]] : strides[axes[axis]];
      if (is_reversed[axis]) values.first += (sides[axes[axis]] - 1) * strides[axes[axis]];
    }
    return values;
  }
};

}  // namespace drrsim
