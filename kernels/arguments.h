// What a launch hands to a kernel. bindings/ fills these structs for all three backends.
// NVRTC has no standard library, so this header and the physics headers include none of it.
#pragma once

namespace drrsim {

using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using int64 = long long;
using uint64 = unsigned long long;

enum Axis : int { kX, kY, kZ };

// Zeros around the data on every axis. Samplers clamp into them, and read one voxel further. Past an extended
// end of the scan they are copies of the end slice, so the same clamp repeats that slice without limit.
constexpr int kBorderBefore = 1;
constexpr int kBorderAfter = 2;
// Spare voxels after the last row, which a SIMD load may run into.
constexpr int kTailVoxels = 64;
// The hull bounds x, y, z, and then the sum and the difference of (x, y), (y, z) and (z, x).
constexpr int kHullSlabs = 9;
constexpr int kMaxTaps = 32;
constexpr int kLeastCellPx = 4, kMostCellPx = 8;

// Beyond it, the interpolated volume is zero.
struct Hull {
  float low[kHullSlabs], high[kHullSlabs];
};

// A volume stored [y][x][z], so that the patient's long axis runs fastest. Coordinates are indices.
struct Grid {
  const uint16* voxels;
  uint64 texture;  // Read in place of `voxels` unless 0.
  int size[3];
  int stride[3];
  int first_plane[3],
      last_plane[3];  // Of those that may hold matter. An extended end's lie outside the array.
  float mm_per_index[3][3];
  Hull hull;
  float value_per_count;
  int peak_counts;  // No voxel has more.
};

// A vector that varies linearly over the panel.
struct PanelVector {
  float center[3];
  float per_column[3];
  float per_row[3];
};

// One view in a grid's coordinates. A pixel's ray is point + t · direction, from source_t to detector_t.
// `point` lies near the grid, not at the source, where float32 would blur it.
struct View {
  PanelVector point;
  PanelVector direction;
  float source_t;
  float detector_t;
  int taps;         // Samples per voxel plane.
  int field;        // For bent rays: which of the launch's fields,
  int slab_planes;  // and how many planes lie between two readings of it; else 0.
  int cell_px;      // Unless it is 0, a CPU may read it for only pixels this far apart.
  Hull hull;        // The grid's, widened by the field's reach.
  // No ray outside these pixels meets the hull.
  int first_row, last_row, first_column, last_column;
};

constexpr int kMaxSide = 16384;

// A batch of images [count][rows][columns], and the circle outside which they are black.
struct Panel {
  int count, rows, columns;
  float center_row, center_column;
  float field_radius_squared;
};

// A node holds a displacement in mm LPS, and a spare float.
constexpr int kNodeFloats = 4;

// Displacement fields [count][z][y][x], which may be only a box of their grid. No side is less than 2.
struct Fields {
  const float* nodes;
  int count;
  int first[3], size[3];
  float node_from_index[3][4];  // From a Grid's indices.
  float index_per_mm[3][3];
};

// A grid of many masks holds a class in each voxel's high bits, and the mask's weight in these low ones.
// Class 0 is empty space.
constexpr int kWeightBits = 9;
constexpr int kClassSlots = 1 << (16 - kWeightBits);
// A mask's 1. It is a power of two, so that its half is exact.
constexpr int kFullWeight = 1 << (kWeightBits - 1);

struct ClassOutput {
  float channel;
  float value_per_weight;
};

constexpr int kDerivatives = 6;

// How each pixel's integral changes as its ray's source and its end move along the LPS axes, per mm. If
// `is_rigid`, it is how it changes as the volume shifts along those axes, and turns about them per degree.
struct Derivatives {
  float* images;  // [count][kDerivatives][rows][columns]
  float index_per_mm[3][3];
  float pivot[3];  // Of the turns, in the grid's indices.
  int is_rigid;
};

// A pass that runs from the pixels back into volumes. Totals are whole numbers, so that the order in which
// threads add to them does not count. The pixels' weights must be scaled to suit.
struct Adjoint {
  const float* weights;
  int64* voxel_totals;  // Laid out as `Values`.
  int64* node_totals;   // [fields][z][y][x][3]
};

// A caller's own attenuation per mm, in place of a grid's voxels. It has no border, and lies in any order.
struct Values {
  const float* voxels;
  int first;  // The offset of the voxel next to the grid's first corner.
  int stride[3];
};

struct ProjectArguments {
  Grid grid;
  Fields fields;  // For the bent kernels only.
  Panel panel;
  const View* views;
  float* integral;
  uint8* label;              // For masks only. The class kernels may go without this or `integral`.
  float label_threshold_mm;  // Negative: the label is where the mask reaches one half.
  // The class kernels write only what they meet, into outputs [count][channels][rows][columns] of zeros.
  int channels;
  const ClassOutput* classes;  // [kClassSlots]
  Derivatives derivatives;     // For the derivatives kernel only.
};

// For the kernels that take any values, or run backwards. Each fills those outputs that it is given.
struct VoxelArguments {
  Panel panel;
  Grid grid;  // It has voxels or a texture only if `values` has none.
  Values values;
  Fields fields;
  const View* views;
  float* integral;
  Derivatives derivatives;
  Adjoint adjoint;
  int is_siddon;
};

// No brick has a longer side. Along x it is a whole number of vectors.
constexpr int kBrickVoxels = 34, kBrickColumns = 32;

struct BrickArguments {
  Panel panel;  // It counts the bricks.
  Panel images;
  Grid grid;
  Values values;  // The layout of `result`.
  const View* views;
  const float* weights;
  float* result;
  int bricks[3];
  int is_siddon;
};

struct SpeckVoxel {
  float center[3];
  float counts;
};

// A few neighbouring voxels that have been taken out of a grid. Numbers are floats, as any library uploads
// those.
struct Speck {
  float low[3], high[3];  // Beyond this box, the interpolated voxels are zero.
  float first_voxel, end_voxel;
  float chord_mm;  // A bent ray crosses the box in straight pieces of at most this length.
};

struct SpeckArguments {
  Grid grid;
  Fields fields;  // None, for straight rays.
  Panel panel;
  const View* views;
  const Speck* specks;
  const SpeckVoxel* voxels;
  float* integral;
  int speck_count, voxel_count, is_siddon;
  Derivatives derivatives;  // These two are for the speck_derivatives kernel only.
  Adjoint adjoint;
};

// Points go in rows of this many.
constexpr int kPointColumns = 64;

struct CarryArguments {
  Panel panel;
  Fields fields;
  const uint64* field_of_image;
  const float* points;  // [3][rows][columns], in the fields' indices.
  float* moves;         // [count][3][rows][columns], likewise.
  int inverts;          // Then a move leads to where the point shows, and not to where it is read from.
};

struct FlowArguments {
  Panel panel;
  Grid grid;  // Coarse, and no texture.
  Fields fields;
  const View* views;
  float* flow;  // [count][2][rows][columns]: right and down, in pixels.
};

constexpr int kMaxTerms = 16;
constexpr int kMaxControlPoints = 64;
// Spare floats after a basis, which a SIMD load may run into.
constexpr int kTailFloats = 16;

// Space is stretched evenly out to inner_mm, and the displacement then falls to nothing at outer_mm.
struct Shrinkage {
  float center_mm[3];
  float inner_mm, outer_mm, stretch;
};

struct ControlPoint {
  float position_mm[3], weight[3];
};

// The makings of one field. Positions are from the grid's first node. Its control points follow it in memory.
struct Blend {
  int term_count, point_count;
  struct {
    int plane;
    float weight[3];
  } terms[kMaxTerms];
  float affine[3][4];
  Shrinkage shrinkage;
};

constexpr int kWordsOfBlend = sizeof(Blend) / 4, kWordsOfPoint = sizeof(ControlPoint) / 4;

// Scalar volumes [plane][z][y][x], which a blend's terms weight with vectors.
struct Basis {
  const float* planes;
  int plane_count;
  int size[3];
  float mm_per_node[3][3];
};

constexpr float kOpen = 0, kAccepted = 1, kAbandoned = -1;

// How far the search for one random deformation has come. Where a launch is given these, it composes and
// surveys only the open ones, and locates only the accepted ones.
struct Draw {
  float verdict, attempts;
};

struct ComposeArguments {
  Panel panel;
  Basis basis;
  float* blends;  // Only read.
  const Draw* draws;
  float* nodes;
  int point_room;  // For each blend.
  int first[3];
  int rows_per_plane;
};

struct Bounds {
  float low[3], high[3];
};

constexpr int kSurveyPlanes = 4;

// Of that many planes of a field's nodes.
struct Survey {
  float jacobian, worst_node;
  float bend_power, bend_peak;  // The sum and the largest of the squared curvatures, per mm².
  Bounds range_mm;
};

struct SurveyArguments {
  Panel panel;
  Fields fields;
  float mm_per_node[3][3];
  const Draw* draws;
  Survey* surveys;
  int surveys_per_field;
  int ends_in_air;  // Then the kink at the grid's edge does not count as curvature.
};

struct Location {
  Bounds range_mm;    // Given for the whole field, and narrowed to the mask.
  float centroid[3];  // In the grid's indices.
};

struct LocateArguments {
  Panel panel;
  Grid grid;  // With no texture.
  Fields fields;
  const Draw* draws;
  Location* locations;
};

struct Interval {
  float low, high;
};

struct HybridArguments {
  Panel panel;
  Basis basis;  // Three planes for each phase.
  const int* phases;
  const int* body;  // The flat indices of the voxels in which control points may lie.
  uint64 seed;
  const uint64* indices;
  float* blends;  // Each has room for the most points.
  Draw* draws;
  const Survey* surveys;
  Location* locations;
  float mm_from_voxel[3][4];  // From the basis's first node.
  float nodes_per_mm[3][3];
  float body_span_mm;  // No two points lie further apart.
  Interval of_phases, of_spline;
  float max_shift_mm, smoothing_mm, least_jacobian;
  int phase_count, body_count, body_columns, body_rows;
  int fewest_points, most_points, most_attempts, surveys_per_field;
  int is_first;  // Then there is no candidate to judge, and `draws` holds nothing yet.
};

// A flat image of marks. Its indices are the column, the row, and the distance from its plane.
struct Sheet {
  float index_from_table[3][4];
  int rows, columns;
  int64 first_mark;
};

constexpr int kMaxSheets = 64;

struct CrossingArguments {
  Panel panel;
  const float (*vectors)[4][3];  // Each view's source, panel centre, and steps to the next column and row.
  const float* offsets_px;       // [2][ray_count]: right and down from the panel's centre.
  const Sheet* sheets;
  const uint8* marks;
  float* shares;
  float reach_px[2][2];  // The least and the greatest offset, right and down.
  int ray_count, sheet_count, parallel;
};

constexpr int kMaxElementPx = 25;

// An opening or a closing. Row i of the element spans columns first[i] … last[i]; its anchor is size / 2.
struct MorphologyArguments {
  Panel panel;
  const uint8* source;
  uint8* result;
  int opens;
  int size;
  int first[kMaxElementPx];
  int last[kMaxElementPx];
};

struct ToneArguments {
  Panel panel;
  const float* integral;
  uint8* image;
  float* windows;       // [count][2], written.
  int measured_images;  // Unless it is 0, image i of a sequence has the window of its i % measured_images.
  int sequence_images;
  float window[2];  // Percentiles as fractions if so, else line integrals.
};

constexpr int kGreyLevels = 256;
constexpr int kDiffusionRadius = 8;
constexpr int kMistRadius = 6;

// Yan et al.'s equation 1 or 2.
struct NoiseMap {
  Interval base;
  float maximum;
  float center_share;  // The rise above the base at the beam, over that in the corner. Negative: the paper's.
};

// A symmetric filter, from the centre outwards.
template <int radius>
struct Filter {
  float weights[radius + 1];
};

struct IntensifierSettings {
  NoiseMap probability;
  NoiseMap amplitude;
  float beam_center_px[2];  // Right and down from the image's centre.
  float beam_offset_sd_px;
  Interval flat_radius_px;
  float diffuse_mean;
  float sharp_mean;
  float sharp_sd;
  float sharp_per_amplitude;
  float mist_share;
};

struct DegradeArguments {
  Panel panel;
  const uint8* clean;
  uint8* degraded;
  float* maps;  // [count][2][rows][columns], for the noise_maps kernel.
  uint64 seed;
  const uint64* indices;          // With the seed, each fixes one image's noise.
  float scale;                    // The size of these images over the size that the beam's lengths refer to.
  float by_grey[2][kGreyLevels];  // Of the probability and the amplitude. Each peaks at 1.
  // Each image has its own of these.
  const IntensifierSettings* settings;
  const Filter<kDiffusionRadius>* diffusion_weights;
  const Filter<kMistRadius>* mist_weights;
};

// Scatter is smooth, so it is worked out on this many cells a side.
constexpr int kScatterCells = 16;
constexpr int kPanelBlurRadius = 6;

struct FlatPanelSettings {
  float hardening;
  float scatter_gain;
  float photons;                            // In a pixel of the open beam.
  float electronic_sd;                      // In photons.
  float scatter_weights[2][kScatterCells];  // Down and across, by the distance in cells.
};

struct FlatPanelArguments {
  Panel panel;
  const float* integral;
  float* scatter;  // [count][kScatterCells][kScatterCells], in shares of the open beam.
  float* result;
  uint64 seed;
  const uint64* indices;
  float cell_from_px[2][2];  // Down and across, a slope and an offset.
  int gives_integrals;       // Or else photons.
  // Each image has its own of these.
  const FlatPanelSettings* settings;
  const Filter<kPanelBlurRadius> (*blur_weights)[2];  // Down and across.
};

// The shadow of an ellipsoid, which adds `peak` to the line integral at its centre.
struct Occluder {
  float column, row, radii_per_column, radii_per_row, peak;
};

struct OccludeArguments {
  Panel panel;
  float* integral;
  const Occluder* occluders;  // [count][occluder_count]
  int occluder_count;
};

// Adds a target to each image: its thickness, less any old one, times that image's attenuation.
struct RetargetArguments {
  Panel panel;
  float* integral;
  const float* thickness;
  const float* old_thickness;  // Or none.
  const float* per_mm;
};

struct Light {
  float brightness, contrast;
};

struct RelightArguments {
  Panel panel;
  const uint8* source;
  uint8* result;
  const Light* lights;
};

struct Warp {
  float source_px[2][3];  // From the result's (column, row, 1) to the source's column and row.
};

struct WarpArguments {
  Panel panel;
  const void* source;
  void* result;
  const Warp* warps;
  int is_float;  // Else the pixels are bytes.
};

constexpr int kSoftenRadius = 8;

struct Softening {
  float weights[kSoftenRadius + 1];
  float noise_sd;
};

struct SoftenArguments {
  Panel panel;
  const uint8* source;
  uint8* result;
  const Softening* softenings;
  const uint64* indices;
  uint64 seed;
};

// Every kernel with its arguments. The launchers expand this list into their tables.
#define DRRSIM_KERNELS(X)              \
  X(trilinear, ProjectArguments)       \
  X(siddon, ProjectArguments)          \
  X(target, ProjectArguments)          \
  X(bent_trilinear, ProjectArguments)  \
  X(bent_siddon, ProjectArguments)     \
  X(bent_target, ProjectArguments)     \
  X(classes, ProjectArguments)         \
  X(bent_classes, ProjectArguments)    \
  X(specks, SpeckArguments)            \
  X(derivatives, ProjectArguments)     \
  X(speck_derivatives, SpeckArguments) \
  X(values, VoxelArguments)            \
  X(backproject, VoxelArguments)       \
  X(trace, VoxelArguments)             \
  X(carry, CarryArguments)             \
  X(flow, FlowArguments)               \
  X(compose, ComposeArguments)         \
  X(survey, SurveyArguments)           \
  X(locate, LocateArguments)           \
  X(hybrid, HybridArguments)           \
  X(morphology, MorphologyArguments)   \
  X(tone, ToneArguments)               \
  X(degrade, DegradeArguments)         \
  X(noise_maps, DegradeArguments)      \
  X(occlude, OccludeArguments)         \
  X(retarget, RetargetArguments)       \
  X(relight, RelightArguments)         \
  X(warp, WarpArguments)               \
  X(soften, SoftenArguments)           \
  X(scatter, FlatPanelArguments)       \
  X(flat_panel, FlatPanelArguments)

// These run only on the host. The first answers its questions whatever the backend.
#define DRRSIM_HOST_KERNELS(X) X(crossings, CrossingArguments) X(bricks, BrickArguments)

#define DRRSIM_ENUMERATE(name, Arguments) name,
enum class Kernel : int { DRRSIM_KERNELS(DRRSIM_ENUMERATE) DRRSIM_HOST_KERNELS(DRRSIM_ENUMERATE) count };
#undef DRRSIM_ENUMERATE

}  // namespace drrsim
