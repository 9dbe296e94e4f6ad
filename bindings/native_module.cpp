// drrsim._native: builds launches for every backend, and runs them on the CPU.
#include <pybind11/stl.h>

#include "../kernels/cpu/launcher.h"
#include "../kernels/cuda/block_shapes.h"
#include "../kernels/tiling.h"
#include "gil.h"
#include "launch.h"

namespace py = pybind11;

namespace drrsim {
namespace {

struct CudaEntry {
  const char* name;
  cuda::BlockShape shape;
};

const CudaEntry& cuda_entry(const Launch& launch) {
#define DRRSIM_ENTRY(name, Arguments) {"drrsim_" #name, cuda::name##_shape},
  static constexpr CudaEntry entries[] = {DRRSIM_KERNELS(DRRSIM_ENTRY)};
  if (std::size_t(launch.kernel) >= std::size(entries))
    throw py::value_error("this kernel runs only on the host");
  return entries[int(launch.kernel)];
}

int count_blocks(const Launch& launch) {
  const int tile_px = cuda_entry(launch).shape.tile_px;
  return launch.panel.count * tiles_per_image(launch.panel, tile_px, tile_px);
}

void run_on_cpu(const Launch& launch, const std::string& instruction_set, int threads,
                const py::object& meanwhile) {
  if (!(launch.device == kHost) || launch.reads_texture) {
    throw py::value_error("the cpu backend cannot read a GPU's memory");
  }
  bool has_failed = false;
  const bool has_work = !meanwhile.is_none();
  {
    ReleasedGil released;
    std::function<void()> work;
    if (has_work) work = [&] { has_failed = !released.call(meanwhile); };
    cpu::launch(launch.kernel, launch.arguments.data(), launch.panel, instruction_set, threads, work);
  }
  if (has_failed) throw py::error_already_set();
}

// Sizes, and each last field's offset, for a test that NVRTC lays the structs out as this compiler does.
py::dict layout() {
  py::dict facts;
#define DRRSIM_LAYOUT(Struct, last_field)        \
  facts["sizeof(" #Struct ")"] = sizeof(Struct); \
  facts["offsetof(" #Struct ", " #last_field ")"] = offsetof(Struct, last_field);
  DRRSIM_LAYOUT(Grid, value_per_count)
  DRRSIM_LAYOUT(View, last_column)
  DRRSIM_LAYOUT(ProjectArguments, derivatives)
  DRRSIM_LAYOUT(VoxelArguments, is_siddon)
  DRRSIM_LAYOUT(SpeckArguments, adjoint)
  DRRSIM_LAYOUT(Fields, index_per_mm)
  DRRSIM_LAYOUT(Blend, shrinkage)
  DRRSIM_LAYOUT(ComposeArguments, rows_per_plane)
  DRRSIM_LAYOUT(SurveyArguments, ends_in_air)
  DRRSIM_LAYOUT(LocateArguments, locations)
  DRRSIM_LAYOUT(HybridArguments, is_first)
  DRRSIM_LAYOUT(MorphologyArguments, last)
  DRRSIM_LAYOUT(ToneArguments, window)
  DRRSIM_LAYOUT(DegradeArguments, mist_weights)
  DRRSIM_LAYOUT(FlatPanelArguments, blur_weights)
  DRRSIM_LAYOUT(OccludeArguments, occluder_count)
  DRRSIM_LAYOUT(RetargetArguments, per_mm)
  DRRSIM_LAYOUT(RelightArguments, lights)
  DRRSIM_LAYOUT(WarpArguments, is_float)
  DRRSIM_LAYOUT(SoftenArguments, seed)
  return facts;
}

}  // namespace
}  // namespace drrsim

PYBIND11_MODULE(_native, module) {
  using namespace drrsim;
  py::class_<Field>(module, "Field").def(py::init<std::array<double, 2>, std::optional<double>>());
  py::class_<Launch>(module, "Launch")
      .def_property_readonly("kernel", [](const Launch& launch) { return int(launch.kernel); })
      .def_property_readonly("entry_point", [](const Launch& launch) { return cuda_entry(launch).name; })
      .def_property_readonly("arguments", [](const Launch& launch) { return py::bytes(launch.arguments); })
      .def_property_readonly("blocks", &count_blocks)
      .def_property_readonly("threads",
                             [](const Launch& launch) { return cuda_entry(launch).shape.threads; });
  module.attr("LAYOUT") = layout();
  bind_deformation(module);
  bind_projection(module);
  bind_crossings(module);
  bind_imaging(module);
  bind_flat_panel(module);
  bind_augmentation(module);
  bind_streams(module);
  module.def("instruction_sets", &cpu::instruction_sets);
  module.def("run_on_cpu", &run_on_cpu);
}
