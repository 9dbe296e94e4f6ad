// Checks and fills the arguments of the flat panel's two kernels.
#include <pybind11/stl.h>

#include "bound_fields.h"

namespace py = pybind11;

namespace drrsim {
namespace {

// What both take.
FlatPanelArguments started(Launch& launch, const py::capsule& integral, const py::capsule& cells,
                           float hardening) {
  FlatPanelArguments arguments{};
  arguments.integral = launch.use_images<float>("integral", integral, kFloat32);
  arguments.scatter =
      launch.use("cells", cells, kFloat32, {launch.panel.count, kScatterCells, kScatterCells}).data<float>();
  arguments.hardening = hardening;
  return arguments;
}

Launch scatter(const py::capsule& integral, const py::capsule& cells, float hardening, float gain,
               const Matrix<2, kScatterCells>& weights) {
  Launch launch = start_launch(Kernel::scatter, "integral", integral, kFloat32, {});
  FlatPanelArguments arguments = started(launch, integral, cells, hardening);
  arguments.scatter_gain = gain;
  narrow(weights, arguments.scatter_weights);
  launch.set_arguments(arguments);
  return launch;
}

Launch flat_panel(const py::capsule& integral, const py::capsule& cells, const py::capsule& result,
                  uint64 seed, const py::capsule& indices, float hardening, const Matrix<2, 2>& cell_from_px,
                  const Matrix<2, kPanelBlurRadius + 1>& blur_weights, float photons, float electronic_sd,
                  bool gives_integrals) {
  Launch launch = start_launch(Kernel::flat_panel, "integral", integral, kFloat32, {});
  FlatPanelArguments arguments = started(launch, integral, cells, hardening);
  arguments.result = launch.use_images<float>("result", result, kFloat32);
  arguments.seed = seed;
  arguments.indices = launch.use_indices(indices);
  narrow(cell_from_px, arguments.cell_from_px);
  narrow(blur_weights, arguments.blur_weights);
  arguments.photons = photons;
  arguments.electronic_sd = electronic_sd;
  arguments.gives_integrals = gives_integrals;
  launch.set_arguments(arguments);
  return launch;
}

}  // namespace

void bind_flat_panel(py::module_& module) {
  using namespace py::literals;
  module.attr("SCATTER_CELLS") = kScatterCells;
  module.attr("PANEL_BLUR_RADIUS") = kPanelBlurRadius;
  module.def("scatter", &scatter);
  module.def("flat_panel", &flat_panel, "integral"_a, "cells"_a, "result"_a, "seed"_a, "indices"_a,
             "hardening"_a, "cell_from_px"_a, "blur_weights"_a, "photons"_a, "electronic_sd"_a,
             "gives_integrals"_a);
}

}  // namespace drrsim
