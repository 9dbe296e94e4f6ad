// Checks and fills the arguments of the kernels that compose and survey displacement fields.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <cstring>

#include "bound_fields.h"

namespace py = pybind11;

namespace drrsim {
namespace {

// `weights` is [planes, 3]. `points` is [N, 2, 3]: each control point's position and weight.
py::array_t<float> pack_blend(const Doubles& weights, const Doubles& points, const Matrix<3, 4>& affine,
                              const std::array<double, 6>& shrinkage) {
  if (weights.ndim() != 2 || weights.shape(1) != 3 || points.ndim() != 3 ||
      points.size() != 6 * points.shape(0) || points.shape(0) > kMaxControlPoints) {
    throw py::value_error("weights must be [planes, 3], and points [N, 2, 3] with N at most 64");
  }
  Blend blend{};
  for (int plane = 0; plane < weights.shape(0); ++plane) {
    const double* weight = weights.data(plane);
    if (!weight[0] && !weight[1] && !weight[2]) continue;
    if (blend.term_count == kMaxTerms) throw py::value_error("a blend takes at most 16 planes");
    blend.terms[blend.term_count].plane = plane;
    std::copy_n(weight, 3, blend.terms[blend.term_count++].weight);
  }
  for (; blend.point_count < points.shape(0); ++blend.point_count) {
    const double* point = points.data(blend.point_count);
    std::copy_n(point, 3, blend.points[blend.point_count].position_mm);
    std::copy_n(point + 3, 3, blend.points[blend.point_count].weight);
  }
  narrow(affine, blend.affine);
  std::copy_n(shrinkage.begin(), 3, blend.shrinkage.center_mm);
  blend.shrinkage.inner_mm = float(shrinkage[3]), blend.shrinkage.outer_mm = float(shrinkage[4]);
  blend.shrinkage.stretch = float(shrinkage[5]);
  py::array_t<float> words(kWords<Blend>);
  std::memcpy(words.mutable_data(), &blend, sizeof blend);
  return words;
}

// Fills `nodes` with the box of each blend that starts at node `first`.
Launch compose(const py::capsule& basis, int planes, const std::array<int, 3>& size,
               const Matrix<3, 3>& mm_per_node, const py::capsule& blends, const std::array<int, 3>& first,
               const py::capsule& nodes) {
  Launch launch{Kernel::compose, {}, {}, {}, {}};
  const Buffer box = use_nodes(launch, nodes);
  ComposeArguments arguments{};
  for (int axis = 0; axis < 3; ++axis) {
    if (first[axis] < 0 || first[axis] + box.size(3 - axis) > size[axis] || size[axis] > kMaxSide) {
      throw py::value_error("the box must lie in the basis");
    }
    arguments.first[axis] = first[axis], arguments.basis_size[axis] = size[axis];
  }
  if (planes < 1 || planes > kMaxSide) throw py::value_error("a basis has 1 to 16,384 planes");
  const int64_t floats = int64_t(planes) * size[kX] * size[kY] * size[kZ] + kTailFloats;
  arguments.basis = launch.use("basis", basis, kFloat32, {floats}).data<float>();
  arguments.blends = launch.use("blends", blends, kFloat32, {box.size(0), kWords<Blend>}).data<Blend>();
  arguments.nodes = box.data<float>();
  arguments.basis_planes = planes;
  arguments.rows_per_plane = int(box.size(2));
  narrow(mm_per_node, arguments.mm_per_node);
  launch.panel = {int(box.size(0)), int(box.size(1) * box.size(2)), int(box.size(3)), 0, 0, 0};
  launch.set_arguments(arguments);
  return launch;
}

Launch survey(const py::capsule& nodes, const Matrix<3, 3>& mm_per_node, bool ends_in_air,
              const py::capsule& planes) {
  Launch launch{Kernel::survey, {}, {}, {}, {}};
  SurveyArguments arguments{};
  const Fields& fields = arguments.fields = BoundFields{nodes, {}, {}, {}}.for_launch(launch);
  narrow(mm_per_node, arguments.mm_per_node);
  arguments.ends_in_air = ends_in_air;
  arguments.planes =
      launch.use("planes", planes, kFloat32, {fields.count, fields.size[kZ], kWords<PlaneSurvey>})
          .data<PlaneSurvey>();
  launch.panel = {fields.count, fields.size[kZ], 1, 0, 0, 0};
  launch.set_arguments(arguments);
  return launch;
}

}  // namespace

void bind_deformation(py::module_& module) {
  module.attr("MAX_CONTROL_POINTS") = kMaxControlPoints;
  module.attr("MAX_NODES") = kMaxNodes;
  module.attr("NODE_FLOATS") = kNodeFloats;
  module.attr("TAIL_FLOATS") = kTailFloats;
  py::class_<BoundFields>(module, "Fields")
      .def(py::init<py::capsule, std::array<int, 3>, Matrix<3, 4>, Matrix<3, 3>>());
  module.def("pack_blend", &pack_blend);
  module.def("compose", &compose);
  module.def("survey", &survey);
}

}  // namespace drrsim
