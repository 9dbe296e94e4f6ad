// Checks and fills the arguments of the flat panel's two kernels.
#include <pybind11/stl.h>

#include "bound_fields.h"

namespace py = pybind11;

namespace drrsim {
namespace {

// The second reads what the first writes to `scatter`.
std::array<Launch, 2> flat_panel(const py::capsule& integral, const py::capsule& scatter,
                                 const py::capsule& result, uint64 seed, const py::capsule& indices,
                                 float hardening, float scatter_gain,
                                 const Matrix<2, kScatterCells>& scatter_weights,
                                 const Matrix<2, kPanelBlurRadius + 1>& blur_weights, float photons,
                                 float electronic_sd, bool gives_integrals) {
  Launch launch = start_launch(Kernel::scatter, "integral", integral, kFloat32, {});
  FlatPanelArguments arguments{};
  arguments.integral = launch.use_images<float>("integral", integral, kFloat32);
  arguments.scatter =
      launch.use("scatter", scatter, kFloat32, {launch.panel.count, kScatterCells, kScatterCells})
          .data<float>();
  arguments.result = launch.use_images<float>("result", result, kFloat32);
  arguments.seed = seed;
  arguments.indices = launch.use_indices(indices);
  arguments.hardening = hardening;
  arguments.scatter_gain = scatter_gain;
  narrow(scatter_weights, arguments.scatter_weights);
  narrow(blur_weights, arguments.blur_weights);
  arguments.photons = photons;
  arguments.electronic_sd = electronic_sd;
  arguments.gives_integrals = gives_integrals;
  launch.set_arguments(arguments);
  Launch second = launch;
  second.kernel = Kernel::flat_panel;
  return {launch, second};
}

}  // namespace

void bind_flat_panel(py::module_& module) {
  using namespace py::literals;
  module.attr("SCATTER_CELLS") = kScatterCells;
  module.attr("PANEL_BLUR_RADIUS") = kPanelBlurRadius;
  module.def("flat_panel", &flat_panel, "integral"_a, "scatter"_a, "result"_a, "seed"_a, "indices"_a,
             "hardening"_a, "scatter_gain"_a, "scatter_weights"_a, "blur_weights"_a, "photons"_a,
             "electronic_sd"_a, "gives_integrals"_a);
}

}  // namespace drrsim
