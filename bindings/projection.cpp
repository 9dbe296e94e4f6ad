// Checks and fills the arguments of the three ray-casting kernels.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <cstring>

#include "launch.h"
#include "view_reduction.h"

namespace py = pybind11;

namespace drrsim {
namespace {

using Doubles = py::array_t<double, py::array::c_style | py::array::forcecast>;
template <int rows, int columns>
using Matrix = std::array<std::array<double, columns>, rows>;

// Views travel as rows of float32, a type that every array library can upload.
constexpr int kViewWords = sizeof(View) / sizeof(float);

class BoundGrid {
 public:
  BoundGrid(const std::array<int, 3>& size, const Matrix<3, 3>& mm_per_index,
            const Matrix<kHullSlabs, 2>& hull, const Matrix<2, 3>& roughness, double value_per_count,
            const std::optional<py::capsule>& voxels, uint64 texture)
      : roughness_{roughness[0], roughness[1]}, voxels_(voxels) {
    int64 elements = 1;
    for (const int axis : {kZ, kX, kY}) {
      if (size[axis] <= kBorderBefore + kBorderAfter || size[axis] > kMaxSide) {
        throw py::value_error("a grid's side must hold its border and be at most 16,384");
      }
      grid_.size[axis] = size[axis];
      grid_.stride[axis] = int(elements);
      elements *= size[axis];
      std::copy(mm_per_index[axis].begin(), mm_per_index[axis].end(), grid_.mm_per_index[axis]);
    }
    elements_ = elements + kTailVoxels;
    if (elements_ > INT32_MAX) throw py::value_error("a grid must have fewer than 2³¹ voxels");
    if (voxels.has_value() == (texture != 0))
      throw py::value_error("a grid needs either voxels or a texture");
    if (voxels) grid_.voxels = Buffer("voxels", *voxels, kUint16, {elements_}).data<uint16>();
    grid_.texture = texture;
    for (int slab = 0; slab < kHullSlabs; ++slab) {
      grid_.hull_low[slab] = float(hull[slab][0]);
      grid_.hull_high[slab] = float(hull[slab][1]);
    }
    grid_.value_per_count = float(value_per_count);
  }

  py::array_t<float> reduce_views(const Doubles& vectors, const Doubles& index_from_table, bool parallel,
                                  const std::array<double, 2>& center_px, int least_taps) const {
    if (vectors.ndim() != 3 || vectors.shape(1) != 4 || vectors.shape(2) != 3 ||
        index_from_table.size() != 16) {
      throw py::value_error("vectors must be [N, 4, 3], and index_from_table 4×4");
    }
    const double* matrix = index_from_table.data();
    const Vector origin{matrix[3], matrix[7], matrix[11]};
    py::array_t<float> reduced({vectors.shape(0), py::ssize_t(kViewWords)});
    for (py::ssize_t index = 0; index < vectors.shape(0); ++index) {
      const auto step = [&](int which) {
        const double* from = vectors.data(index, which);
        const auto part = [&](const double* row) {
          return row[0] * from[0] + row[1] * from[1] + row[2] * from[2];
        };
        return Vector{part(matrix), part(matrix + 4), part(matrix + 8)};
      };
      const Beam beam{origin + step(0), origin + step(1), step(2), step(3), parallel};
      const View view = reduce_view(grid_, beam, center_px, roughness_, least_taps);
      std::memcpy(reduced.mutable_data(index), &view, sizeof view);
    }
    return reduced;
  }

  Launch project(Kernel kernel, const py::capsule& views, const Field& field, const py::capsule& integral,
                 const py::capsule* label = nullptr, double label_threshold_mm = -1) const {
    Launch launch = start_launch(kernel, "integral", integral, kFloat32, field);
    if (voxels_) launch.use("voxels", *voxels_, kUint16, {elements_});
    launch.reads_texture = grid_.texture != 0;
    ProjectArguments arguments{};
    arguments.grid = grid_;
    arguments.views = launch.use("views", views, kFloat32, {launch.panel.count, kViewWords}).data<View>();
    arguments.integral = launch.use_images<float>("integral", integral, kFloat32);
    if (label) arguments.label = launch.use_images<uint8>("label", *label, kBool);
    arguments.label_threshold_mm = float(label_threshold_mm);
    launch.set_arguments(arguments);
    return launch;
  }

 private:
  Grid grid_{};
  Roughness roughness_;
  int64 elements_;
  std::optional<py::capsule> voxels_;
};

}  // namespace

void bind_projection(py::module_& module) {
  using namespace py::literals;
  module.attr("BORDER_BEFORE") = kBorderBefore;
  module.attr("BORDER_AFTER") = kBorderAfter;
  module.attr("MAX_TAPS") = kMaxTaps;
  module.attr("TAIL_VOXELS") = kTailVoxels;
  py::class_<BoundGrid>(module, "Grid")
      .def(py::init<const std::array<int, 3>&, const Matrix<3, 3>&, const Matrix<kHullSlabs, 2>&,
                    const Matrix<2, 3>&, double, const std::optional<py::capsule>&, uint64>(),
           "size"_a, "mm_per_index"_a, "hull"_a, "roughness"_a, "value_per_count"_a, "voxels"_a, "texture"_a)
      .def("reduce_views", &BoundGrid::reduce_views)
      .def(
          "trilinear",
          [](const BoundGrid& grid, const py::capsule& views, const Field& field,
             const py::capsule& integral) { return grid.project(Kernel::trilinear, views, field, integral); })
      .def("siddon",
           [](const BoundGrid& grid, const py::capsule& views, const Field& field,
              const py::capsule& integral) { return grid.project(Kernel::siddon, views, field, integral); })
      .def("target",
           [](const BoundGrid& grid, const py::capsule& views, const Field& field,
              const py::capsule& thickness, const py::capsule& label, std::optional<double> threshold_mm) {
             return grid.project(Kernel::target, views, field, thickness, &label, threshold_mm.value_or(-1));
           });
}

}  // namespace drrsim
