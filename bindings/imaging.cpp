// Checks and fills the arguments of the kernels that work on images.
#include <pybind11/stl.h>

#include <algorithm>

#include "launch.h"

namespace py = pybind11;

namespace drrsim {
namespace {

using Pair = std::array<float, 2>;

Launch morphology(const py::capsule& source, const Field& field, const py::capsule& result, bool opens,
                  const std::vector<std::array<int, 2>>& element_rows) {
  Launch launch = start_launch(Kernel::morphology, "source", source, kBool, field);
  MorphologyArguments arguments{};
  arguments.source = launch.use_images<uint8>("source", source, kBool);
  arguments.result = launch.use_images<uint8>("result", result, kBool);
  arguments.opens = opens;
  if (element_rows.size() > kMaxElementPx) throw py::value_error("the element is too large");
  arguments.size = int(element_rows.size());
  for (int line = 0; line < arguments.size; ++line) {
    const auto [first, last] = element_rows[line];
    if (first < 0 || last >= arguments.size) throw py::value_error("the element must lie in its square");
    arguments.first[line] = first;
    arguments.last[line] = last;
  }
  launch.set_arguments(arguments);
  return launch;
}

Launch tone(const py::capsule& integral, const Field& field, const py::capsule& image,
            const py::capsule& windows, const Pair& window, uint32 measured_images) {
  Launch launch = start_launch(Kernel::tone, "integral", integral, kFloat32, field);
  if (measured_images > uint32(launch.panel.count))
    throw py::value_error("there are too few images to measure");
  if (measured_images && !(0 <= window[0] && window[0] <= window[1] && window[1] <= 1)) {
    throw py::value_error("quantiles must rise within 0 … 1");
  }
  launch.set_arguments(
      ToneArguments{{},
                    launch.use_images<float>("integral", integral, kFloat32),
                    launch.use_images<uint8>("image", image, kUint8),
                    launch.use("windows", windows, kFloat32, {launch.panel.count, 2}).data<float>(),
                    int(measured_images),
                    {window[0], window[1]}});
  return launch;
}

struct NoiseMapSettings {
  std::array<float, kGreyLevels> by_grey;
  Pair base;
  float maximum;
  std::optional<float> center_share;

  void fill(NoiseMap& map) const {
    std::copy(by_grey.begin(), by_grey.end(), map.by_grey);
    map.base = {base[0], base[1]};
    map.maximum = maximum;
    map.center_share = center_share.value_or(-1);
  }
};

// A degradation's settings, converted once and used for many launches.
class NoiseModel {
 public:
  NoiseModel(const NoiseMapSettings& probability, const NoiseMapSettings& amplitude,
             const Pair& beam_center_px, float beam_offset_sd_px, const Pair& flat_radius_px,
             float diffuse_mean, float sharp_mean, float sharp_sd, float sharp_per_amplitude,
             float mist_share, const std::array<float, kDiffusionRadius + 1>& diffusion_weights,
             const std::array<float, kMistRadius + 1>& mist_weights) {
    probability.fill(settings_.probability);
    amplitude.fill(settings_.amplitude);
    std::copy(beam_center_px.begin(), beam_center_px.end(), settings_.beam_center_px);
    settings_.beam_offset_sd_px = beam_offset_sd_px;
    settings_.flat_radius_px = {flat_radius_px[0], flat_radius_px[1]};
    settings_.diffuse_mean = diffuse_mean;
    settings_.sharp_mean = sharp_mean;
    settings_.sharp_sd = sharp_sd;
    settings_.sharp_per_amplitude = sharp_per_amplitude;
    settings_.mist_share = mist_share;
    std::copy(diffusion_weights.begin(), diffusion_weights.end(), settings_.diffusion_weights);
    std::copy(mist_weights.begin(), mist_weights.end(), settings_.mist_weights);
  }

  // `scale` is the size of these images over the size that the settings' lengths refer to.
  template <Kernel kernel>
  Launch apply(const py::capsule& clean, const Field& field, const py::capsule& result, float scale,
               uint64 seed, const py::capsule& indices) const {
    Launch launch = start_launch(kernel, "images", clean, kUint8, field);
    const Panel& panel = launch.panel;
    DegradeArguments arguments = settings_;
    arguments.clean = launch.use_images<uint8>("images", clean, kUint8);
    if constexpr (kernel == Kernel::degrade) {
      arguments.degraded = launch.use_images<uint8>("degraded", result, kUint8);
    } else {
      arguments.maps =
          launch.use("maps", result, kFloat32, {panel.count, 2, panel.rows, panel.columns}).data<float>();
    }
    arguments.seed = seed;
    arguments.indices = launch.use_indices(indices);
    for (float& offset_px : arguments.beam_center_px) offset_px *= scale;
    arguments.beam_offset_sd_px *= scale;
    arguments.flat_radius_px.low *= scale;
    arguments.flat_radius_px.high *= scale;
    launch.set_arguments(arguments);
    return launch;
  }

 private:
  DegradeArguments settings_{};
};

}  // namespace

void bind_imaging(py::module_& module) {
  using namespace py::literals;
  module.attr("MAX_ELEMENT_PX") = kMaxElementPx;
  module.attr("DIFFUSION_RADIUS") = kDiffusionRadius;
  module.attr("MIST_RADIUS") = kMistRadius;
  module.def("morphology", &morphology);
  module.def("tone", &tone);
  py::class_<NoiseMapSettings>(module, "NoiseMap")
      .def(py::init<std::array<float, kGreyLevels>, Pair, float, std::optional<float>>());
  py::class_<NoiseModel>(module, "NoiseModel")
      .def(py::init<const NoiseMapSettings&, const NoiseMapSettings&, const Pair&, float, const Pair&, float,
                    float, float, float, float, const std::array<float, kDiffusionRadius + 1>&,
                    const std::array<float, kMistRadius + 1>&>(),
           "probability"_a, "amplitude"_a, "beam_center_px"_a, "beam_offset_sd_px"_a, "flat_radius_px"_a,
           "diffuse_mean"_a, "sharp_mean"_a, "sharp_sd"_a, "sharp_per_amplitude"_a, "mist_share"_a,
           "diffusion_weights"_a, "mist_weights"_a)
      .def("degrade", &NoiseModel::apply<Kernel::degrade>)
      .def("noise_maps", &NoiseModel::apply<Kernel::noise_maps>);
}

}  // namespace drrsim
