segmentation:
  imager: synctrax
  pose: {couch_deg: [0, 360], max_shift_mm: 20}
  degradation: synctrax

robust-segmentation:
  base: segmentation
  failures: {scatter: {probability: 0.15}, inhale: {probability: 0.3}, liver: {probability: 0.25}}
  # Any brighter, and noisy lung turns white together with its tumour.
  augmentation: {preset: yan, brightness: [0.6, 1.15]}

restoration:
  base: segmentation
  task: restoration

regression:
  task: regression
  imager: orthogonal
  size_px: 256
  pose: {max_shift_mm: 10}
  motion: hybrid
  degradation: synctrax

forecasting:
  task: forecasting
  imager: coronal
  size_px: 64
  pose: {max_shift_mm: 5}
  motion: {kind: breathing, signal: irregular, amplitude_scale: [0.7, 1.2], period_s: [3, 5]}
  render: {antialias: true}
  degradation: gaussian

# The papers' settings, under the names of the networks that they train.

duck-net:
  imager: synctrax
  pose: {couch_deg: "0:360:5"}
  render: {slice_mm: 1}
  label: {threshold_voxels: 7, opening_px: 10, closing_px: 10}
  augmentation: yan
  order: {patients_at_once: 4}

restormer:
  task: restoration
  imager: synctrax
  pose: {couch_deg: "0:360:5"}
  render: {slice_mm: 1}
  degradation: synctrax
  order: {patients_at_once: 4}

restormer-gaussian:
  base: restormer
  degradation: gaussian

transunet:
  imager: orthogonal
  size_px: 224
  motion: {kind: hybrid, model: end-exhale}

resnet50:
  base: transunet
  task: regression

trajvivit:
  task: forecasting
  imager: coronal
  size_px: 64
  motion: {kind: breathing, signal: regular}
  render: {antialias: true}
