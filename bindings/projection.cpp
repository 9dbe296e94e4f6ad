// Checks and fills the arguments of the kernels that read a grid.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <cstring>

#include "bound_derivatives.h"
#include "speck_search.h"
#include "view_reduction.h"

namespace py = pybind11;

namespace drrsim {
namespace {

// Field, chord and both cells in mm, and the least and the greatest displacement in indices.
constexpr int kBendColumns = 10;

class BoundGrid {
 public:
  BoundGrid(const std::array<int, 3>& size, const Matrix<3, 3>& mm_per_index,
            const Matrix<kHullSlabs, 2>& hull, const Matrix<2, 3>& roughness, double value_per_count,
            const std::optional<py::capsule>& voxels, uint64 texture, uint16 peak_counts)
      : roughness_{roughness[0], roughness[1]}, voxels_(voxels) {
    int64 elements = 1;
    for (const int axis : {kZ, kX, kY}) {
      if (size[axis] <= kBorderBefore + kBorderAfter || size[axis] > kMaxSide) {
        throw py::value_error("a grid's side must hold its border and be at most 16,384");
      }
      grid_.size[axis] = size[axis];
      grid_.stride[axis] = int(elements);
      elements *= size[axis];
    }
    narrow(mm_per_index, grid_.mm_per_index);
    elements_ = elements + kTailVoxels;
    if (elements_ > INT32_MAX) throw py::value_error("a grid must have fewer than 2³¹ voxels");
    if (voxels && texture) throw py::value_error("a grid takes either voxels or a texture");
    if (voxels) grid_.voxels = Buffer("voxels", *voxels, kUint16, {elements_}).data<uint16>();
    grid_.texture = texture;
    for (int slab = 0; slab < kHullSlabs; ++slab) {
      grid_.hull.low[slab] = float(hull[slab][0]);
      grid_.hull.high[slab] = float(hull[slab][1]);
    }
    for (int axis = 0; axis < 3; ++axis) {
      const bool is_open[] = {axis == kZ && hull[kZ][0] < 0, axis == kZ && hull[kZ][1] > size[kZ]};
      grid_.first_plane[axis] = is_open[0] ? -kMaxSide : kBorderBefore;
      grid_.last_plane[axis] = is_open[1] ? 2 * kMaxSide : size[axis] - 1 - kBorderAfter;
    }
    grid_.value_per_count = float(value_per_count);
    grid_.peak_counts = peak_counts;
  }

  py::array_t<float> reduce_views(const Doubles& vectors, const Doubles& index_from_table, bool parallel,
                                  const std::array<double, 2>& center_px, int least_taps,
                                  const std::optional<Doubles>& bends) const {
    if (vectors.ndim() != 3 || vectors.shape(1) != 4 || vectors.shape(2) != 3 ||
        index_from_table.size() != 16) {
      throw py::value_error("vectors must be [N, 4, 3], and index_from_table 4×4");
    }
    if (bends &&
        (bends->ndim() != 2 || bends->shape(0) != vectors.shape(0) || bends->shape(1) != kBendColumns)) {
      throw py::value_error("bends must be [N, 10]");
    }
    const double* matrix = index_from_table.data();
    const Vector origin{matrix[3], matrix[7], matrix[11]};
    py::array_t<float> reduced({vectors.shape(0), py::ssize_t(kWords<View>)});
    for (py::ssize_t index = 0; index < vectors.shape(0); ++index) {
      const auto step = [&](int which) {
        const double* from = vectors.data(index, which);
        const auto part = [&](const double* row) {
          return row[0] * from[0] + row[1] * from[1] + row[2] * from[2];
        };
        return Vector{part(matrix), part(matrix + 4), part(matrix + 8)};
      };
      const Beam beam{origin + step(0), origin + step(1), step(2), step(3), parallel};
      std::optional<Bend> bend;
      if (bends) {
        const double* row = bends->data(index);
        bend = Bend{int(row[0]), row[1], row[2], row[3], {row[4], row[5], row[6]}, {row[7], row[8], row[9]}};
      }
      const View view = reduce_view(grid_, beam, bend, center_px, roughness_, least_taps);
      std::memcpy(reduced.mutable_data(index), &view, sizeof view);
    }
    return reduced;
  }

  Launch project(Kernel straight, Kernel bent, const py::capsule& views, const BoundFields* fields,
                 const Field& field, const py::capsule& integral, const py::capsule* label = nullptr,
                 double label_threshold_mm = -1, const BoundDerivatives* derivatives = nullptr) const {
    Launch launch = start_launch(fields ? bent : straight, "integral", integral, kFloat32, field);
    ProjectArguments arguments{};
    arguments.grid = for_launch(launch);
    if (fields) arguments.fields = fields->for_launch(launch);
    arguments.views = launch.use("views", views, kFloat32, {launch.panel.count, kWords<View>}).data<View>();
    arguments.integral = launch.use_images<float>("integral", integral, kFloat32);
    if (label) arguments.label = launch.use_images<uint8>("label", *label, kBool);
    arguments.label_threshold_mm = float(label_threshold_mm);
    if (derivatives) arguments.derivatives = derivatives->for_launch(launch);
    launch.set_arguments(arguments);
    return launch;
  }

  // Rays through `values`, or else the grid's own voxels. Only straight ones through `values` can be marched.
  Launch cast_values(const py::capsule& views, const BoundFields* fields,
                     const std::array<double, 2>& center_px, const BoundValues* values, bool is_siddon,
                     const py::capsule& integral, const BoundDerivatives* derivatives,
                     const BoundAdjoint* adjoint, bool is_exact) const {
    const bool is_traced = is_exact || fields || !values || adjoint;
    if (is_siddon && (derivatives || adjoint)) throw py::value_error("Siddon's method has no derivatives");
    Launch launch = start_launch(is_traced ? Kernel::trace : Kernel::values, "integral", integral, kFloat32,
                                 {center_px, {}});
    VoxelArguments arguments = voxel_arguments(launch, views, fields, is_siddon);
    arguments.grid = values ? without_voxels() : for_launch(launch);
    if (values) arguments.values = values->layout(launch, grid_, kFloat32, arguments.values.voxels);
    arguments.integral = launch.use_images<float>("integral", integral, kFloat32);
    if (derivatives) arguments.derivatives = derivatives->for_launch(launch);
    if (adjoint) arguments.adjoint = adjoint->for_launch(launch, arguments.fields);
    launch.set_arguments(arguments);
    return launch;
  }

  // Adds to `totals`, which are int64.
  Launch backproject(const py::capsule& views, const BoundFields* fields,
                     const std::array<double, 2>& center_px, const BoundValues& totals, bool is_siddon,
                     const py::capsule& weights) const {
    Launch launch = start_launch(fields ? Kernel::trace : Kernel::backproject, "weights", weights, kFloat32,
                                 {center_px, {}});
    VoxelArguments arguments = voxel_arguments(launch, views, fields, is_siddon);
    arguments.grid = without_voxels();
    arguments.values = totals.layout(launch, grid_, kInt64, arguments.adjoint.voxel_totals);
    arguments.adjoint.weights = launch.use_images<float>("weights", weights, kFloat32);
    launch.set_arguments(arguments);
    return launch;
  }

  // The same for straight rays on the host. It fills `result`, which is float32.
  Launch bricks(const py::capsule& views, const std::array<double, 2>& center_px, const BoundValues& result,
                bool is_siddon, const py::capsule& weights) const {
    Launch launch = start_launch(Kernel::bricks, "weights", weights, kFloat32, {center_px, {}});
    BrickArguments arguments{};
    arguments.images = launch.panel, arguments.grid = without_voxels(), arguments.is_siddon = is_siddon;
    arguments.views = launch.use("views", views, kFloat32, {launch.panel.count, kWords<View>}).data<View>();
    arguments.weights = launch.use_images<float>("weights", weights, kFloat32);
    arguments.values = result.layout(launch, grid_, kFloat32, arguments.result);
    launch.panel = {1, 1, 1, 0, 0, 0};
    for (int axis = 0; axis < 3; ++axis)
      launch.panel.count *= arguments.bricks[axis] = (grid_.size[axis] - kBorderBefore - kBorderAfter - 1) /
                                                         (axis == kX ? kBrickColumns : kBrickVoxels) +
                                                     1;
    launch.set_arguments(arguments);
    return launch;
  }

  // The outputs are [views × channels, H, W], and hold zeros. A threshold needs both.
  Launch classes(const py::capsule& views, const BoundFields* fields, const Field& field,
                 const py::capsule& classes, int channels, const std::optional<py::capsule>& integrals,
                 const std::optional<py::capsule>& labels, std::optional<double> threshold_mm) const {
    if (!integrals && (!labels || threshold_mm)) throw py::value_error("the integrals are needed");
    const Kernel kernel = fields ? Kernel::bent_classes : Kernel::classes;
    Launch launch = integrals ? start_launch(kernel, "integrals", *integrals, kFloat32, field)
                              : start_launch(kernel, "labels", *labels, kBool, field);
    ProjectArguments arguments{};
    if (integrals) arguments.integral = launch.use_images<float>("integrals", *integrals, kFloat32);
    if (labels) arguments.label = launch.use_images<uint8>("labels", *labels, kBool);
    launch.split_into_channels(arguments.channels = channels);
    arguments.grid = for_loads(launch);
    if (fields) arguments.fields = fields->for_launch(launch);
    arguments.views = launch.use("views", views, kFloat32, {launch.panel.count, kWords<View>}).data<View>();
    arguments.classes =
        launch.use("classes", classes, kFloat32, {kClassSlots, kWords<ClassOutput>}).data<ClassOutput>();
    arguments.label_threshold_mm = float(threshold_mm.value_or(-1));
    launch.set_arguments(arguments);
    return launch;
  }

  // `flow` is [views × 2, H, W].
  Launch flow(const py::capsule& views, const BoundFields& fields, const py::capsule& flow,
              const std::array<double, 2>& center_px) const {
    Launch launch = start_launch(Kernel::flow, "flow", flow, kFloat32, {center_px, {}});
    FlowArguments arguments{};
    arguments.flow = launch.use_images<float>("flow", flow, kFloat32);
    launch.split_into_channels(2);
    arguments.grid = for_loads(launch);
    arguments.fields = fields.for_launch(launch);
    arguments.views = launch.use("views", views, kFloat32, {launch.panel.count, kWords<View>}).data<View>();
    launch.set_arguments(arguments);
    return launch;
  }

  Launch specks(const py::capsule& views, const BoundFields* fields, const py::capsule& specks,
                const py::capsule& voxels, bool is_siddon, const py::capsule& integral,
                const std::array<double, 2>& center_px, const BoundDerivatives* derivatives,
                const BoundAdjoint* adjoint) const {
    Launch launch = start_launch(derivatives || adjoint ? Kernel::speck_derivatives : Kernel::specks,
                                 "integral", integral, kFloat32, {center_px, {}});
    const Buffer listed = launch.use("specks", specks, kFloat32, {kAnySize, kWords<Speck>});
    const Buffer taken = launch.use("voxels", voxels, kFloat32, {kAnySize, kWords<SpeckVoxel>});
    SpeckArguments arguments{};
    arguments.grid = grid_;
    if (fields) arguments.fields = fields->for_launch(launch);
    arguments.views = launch.use("views", views, kFloat32, {launch.panel.count, kWords<View>}).data<View>();
    arguments.specks = listed.data<Speck>(), arguments.speck_count = int(listed.size(0));
    arguments.voxels = taken.data<SpeckVoxel>(), arguments.voxel_count = int(taken.size(0));
    arguments.integral = launch.use_images<float>("integral", integral, kFloat32);
    arguments.is_siddon = is_siddon;
    if (derivatives) arguments.derivatives = derivatives->for_launch(launch);
    if (adjoint) arguments.adjoint = adjoint->for_launch(launch, arguments.fields);
    launch.set_arguments(arguments);
    return launch;
  }

  Launch locate(const BoundFields& fields, const py::capsule& locations,
                const std::optional<py::capsule>& draws) const {
    Launch launch{Kernel::locate, {}, {}, {}, {}};
    LocateArguments arguments{};
    arguments.grid = for_loads(launch);
    arguments.fields = fields.for_launch(launch);
    launch.panel = {arguments.fields.count, 1, 1, 0, 0, 0};
    arguments.draws = use_draws(launch, draws, launch.panel.count);
    arguments.locations =
        launch.use("locations", locations, kFloat32, {launch.panel.count, 3, 3}).data<Location>();
    launch.set_arguments(arguments);
    return launch;
  }

 private:
  static VoxelArguments voxel_arguments(Launch& launch, const py::capsule& views, const BoundFields* fields,
                                        bool is_siddon) {
    VoxelArguments arguments{};
    if (fields) arguments.fields = fields->for_launch(launch);
    arguments.views = launch.use("views", views, kFloat32, {launch.panel.count, kWords<View>}).data<View>();
    arguments.is_siddon = is_siddon;
    return arguments;
  }

  Grid without_voxels() const {
    Grid grid = grid_;
    grid.voxels = nullptr, grid.texture = 0, grid.value_per_count = 1;
    return grid;
  }

  const Grid& for_launch(Launch& launch) const {
    if (!voxels_ && !grid_.texture)
      throw py::value_error("this kernel needs a grid with either voxels or a texture");
    if (voxels_) launch.use("voxels", *voxels_, kUint16, {elements_});
    launch.reads_texture = grid_.texture != 0;
    return grid_;
  }

  const Grid& for_loads(Launch& launch) const {
    if (!voxels_) throw py::value_error("this kernel cannot read a texture");
    return for_launch(launch);
  }

  Grid grid_{};
  Roughness roughness_;
  int64 elements_;
  std::optional<py::capsule> voxels_;
};

// `points` is [3, rows, columns], and `moves` [images × 3, rows, columns].
Launch carry(const BoundFields& fields, const py::capsule& field_of_image, const py::capsule& points,
             bool inverts, const py::capsule& moves) {
  Launch launch = start_launch(Kernel::carry, "moves", moves, kFloat32, {});
  CarryArguments arguments{};
  arguments.moves = launch.use_images<float>("moves", moves, kFloat32);
  launch.split_into_channels(3);
  arguments.fields = fields.for_launch(launch);
  arguments.field_of_image = launch.use_indices(field_of_image);
  arguments.points =
      launch.use("points", points, kFloat32, {3, launch.panel.rows, launch.panel.columns}).data<float>();
  arguments.inverts = inverts;
  launch.set_arguments(arguments);
  return launch;
}

template <class Struct>
py::array_t<float> as_rows(const std::vector<Struct>& structs) {
  return py::array_t<float>({py::ssize_t(structs.size()), py::ssize_t(kWords<Struct>)},
                            reinterpret_cast<const float*>(structs.data()));
}

py::tuple take_specks(const py::capsule& bordered, const std::array<double, 3>& voxel_mm, int first_slice,
                      int last_slice) {
  const Buffer voxels("bordered", bordered, kUint16, {kAnySize, kAnySize, kAnySize});
  const std::array<int, 3> size{int(voxels.size(1)), int(voxels.size(0)), int(voxels.size(2))};
  if (!(voxels.device() == kHost) || first_slice < 0 || last_slice >= size[kZ]) {
    throw py::value_error("the slices must lie in a grid on the host");
  }
  const Specks found = SpeckSearch(voxels.data<uint16>(), size, first_slice, last_slice).take(voxel_mm);
  return py::make_tuple(as_rows(found.specks), as_rows(found.voxels));
}

}  // namespace

void bind_projection(py::module_& module) {
  using namespace py::literals;
  module.attr("BORDER_BEFORE") = kBorderBefore;
  module.attr("BORDER_AFTER") = kBorderAfter;
  module.attr("MAX_TAPS") = kMaxTaps;
  module.attr("TAIL_VOXELS") = kTailVoxels;
  module.attr("WEIGHT_BITS") = kWeightBits;
  module.attr("FULL_WEIGHT") = kFullWeight;
  module.attr("CLASS_SLOTS") = kClassSlots;
  module.attr("POINT_COLUMNS") = kPointColumns;
  module.def("carry", &carry);
  module.def("take_specks", &take_specks);
  module.attr("DERIVATIVES") = kDerivatives;
  py::class_<BoundDerivatives>(module, "Derivatives")
      .def(py::init<py::capsule, Matrix<3, 3>, std::optional<std::array<double, 3>>>());
  py::class_<BoundAdjoint>(module, "Adjoint").def(py::init<py::capsule, py::capsule>());
  py::class_<BoundValues>(module, "Values")
      .def(py::init<py::capsule, std::array<int, 3>, std::array<bool, 3>>());
  py::class_<BoundGrid>(module, "Grid")
      .def(py::init<const std::array<int, 3>&, const Matrix<3, 3>&, const Matrix<kHullSlabs, 2>&,
                    const Matrix<2, 3>&, double, const std::optional<py::capsule>&, uint64, uint16>(),
           "size"_a, "mm_per_index"_a, "hull"_a, "roughness"_a, "value_per_count"_a, "voxels"_a, "texture"_a,
           "peak_counts"_a = UINT16_MAX)
      .def("reduce_views", &BoundGrid::reduce_views)
      .def("classes", &BoundGrid::classes)
      .def("flow", &BoundGrid::flow)
      .def("specks", &BoundGrid::specks)
      .def("cast_values", &BoundGrid::cast_values)
      .def("backproject", &BoundGrid::backproject)
      .def("bricks", &BoundGrid::bricks)
      .def("derivatives",
           [](const BoundGrid& grid, const py::capsule& views, const std::array<double, 2>& center_px,
              const py::capsule& integral, const BoundDerivatives& derivatives) {
             return grid.project(Kernel::derivatives, Kernel::derivatives, views, nullptr, {center_px, {}},
                                 integral, nullptr, -1, &derivatives);
           })
      .def("locate", &BoundGrid::locate)
      .def("trilinear",
           [](const BoundGrid& grid, const py::capsule& views, const BoundFields* fields, const Field& field,
              const py::capsule& integral) {
             return grid.project(Kernel::trilinear, Kernel::bent_trilinear, views, fields, field, integral);
           })
      .def("siddon",
           [](const BoundGrid& grid, const py::capsule& views, const BoundFields* fields, const Field& field,
              const py::capsule& integral) {
             return grid.project(Kernel::siddon, Kernel::bent_siddon, views, fields, field, integral);
           })
      .def("target",
           [](const BoundGrid& grid, const py::capsule& views, const BoundFields* fields, const Field& field,
              const py::capsule& thickness, const py::capsule& label, std::optional<double> threshold_mm) {
             return grid.project(Kernel::target, Kernel::bent_target, views, fields, field, thickness, &label,
                                 threshold_mm.value_or(-1));
           });
}

}  // namespace drrsim
