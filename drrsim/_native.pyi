from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Arrays cross as DLPack capsules, and fixed-size tables as any nested sequence.
_Capsule = object
_Table = Sequence[Any] | NDArray[Any]

BORDER_BEFORE: int
BORDER_AFTER: int
LAYOUT: dict[str, int]
BLEND_WORDS: int
POINT_WORDS: int
SURVEY_PLANES: int
MAX_CONTROL_POINTS: int
MAX_NODES: int
MAX_TAPS: int
DERIVATIVES: int
WEIGHT_BITS: int
FULL_WEIGHT: int
CLASS_SLOTS: int
POINT_COLUMNS: int
NODE_FLOATS: int
TAIL_FLOATS: int
TAIL_VOXELS: int
MAX_ELEMENT_PX: int
DIFFUSION_RADIUS: int
MIST_RADIUS: int
SOFTEN_RADIUS: int
SCATTER_CELLS: int
PANEL_BLUR_RADIUS: int

class Field:
    def __init__(self, center_px: tuple[float, float], radius_px: float | None, /) -> None: ...

class Launch:
    kernel: int
    entry_point: str
    arguments: bytes
    blocks: int
    threads: int

class Basis:
    def __init__(self, floats: _Capsule, planes: int, size: _Table, mm_per_node: _Table, /) -> None: ...

class HybridSource:
    def __init__(
        self,
        basis: Basis,
        nodes_per_mm: _Table,
        phases: _Capsule,
        body: _Capsule,
        body_size: _Table,
        mm_from_voxel: _Table,
        /,
    ) -> None: ...

class HybridRules:
    def __init__(
        self,
        fewest_points: int,
        most_points: int,
        of_phases: _Table,
        of_spline: _Table,
        max_shift_mm: float,
        smoothing_mm: float,
        least_jacobian: float,
        most_attempts: int,
        /,
    ) -> None: ...

class Fields:
    def __init__(
        self, nodes: _Capsule, first: _Table, node_from_index: _Table, index_per_mm: _Table, /
    ) -> None: ...

class Derivatives:
    def __init__(self, images: _Capsule, index_per_mm: _Table, pivot: _Table | None, /) -> None: ...

class Adjoint:
    def __init__(self, weights: _Capsule, node_totals: _Capsule, /) -> None: ...

class Values:
    def __init__(self, array: _Capsule, axes: _Table, is_reversed: _Table, /) -> None: ...

class Sheets:
    def __init__(self, sheets: Sequence[tuple[_Table, NDArray[np.bool_]]], /) -> None: ...
    def crossings(
        self, vectors: _Capsule, parallel: bool, offsets_px: _Capsule, reach_px: _Table, shares: _Capsule, /
    ) -> Launch: ...

class Grid:
    def __init__(
        self,
        size: _Table,
        mm_per_index: _Table,
        hull: _Table,
        roughness: _Table,
        value_per_count: float,
        voxels: _Capsule | None,
        texture: int,
        peak_counts: int = ...,
    ) -> None: ...
    def reduce_views(
        self,
        vectors: NDArray[np.float64],
        index_from_table: NDArray[np.float64],
        parallel: bool,
        center_px: tuple[float, float],
        least_taps: int,
        bends: NDArray[np.float64] | None,
        /,
    ) -> NDArray[np.float32]: ...
    def classes(
        self,
        views: _Capsule,
        fields: Fields | None,
        field: Field,
        classes: _Capsule,
        channels: int,
        integrals: _Capsule | None,
        labels: _Capsule | None,
        threshold_mm: float | None,
        /,
    ) -> Launch: ...
    def flow(
        self, views: _Capsule, fields: Fields | None, flow: _Capsule, center_px: tuple[float, float], /
    ) -> Launch: ...
    def specks(
        self,
        views: _Capsule,
        fields: Fields | None,
        specks: _Capsule,
        voxels: _Capsule,
        is_siddon: bool,
        integral: _Capsule,
        center_px: tuple[float, float],
        derivatives: Derivatives | None,
        adjoint: Adjoint | None,
        /,
    ) -> Launch: ...
    def derivatives(
        self, views: _Capsule, center_px: tuple[float, float], integral: _Capsule, derivatives: Derivatives, /
    ) -> Launch: ...
    def cast_values(
        self,
        views: _Capsule,
        fields: Fields | None,
        center_px: tuple[float, float],
        values: Values | None,
        is_siddon: bool,
        integral: _Capsule,
        derivatives: Derivatives | None,
        adjoint: Adjoint | None,
        is_exact: bool,
        /,
    ) -> Launch: ...
    def backproject(
        self,
        views: _Capsule,
        fields: Fields | None,
        center_px: tuple[float, float],
        totals: Values,
        is_siddon: bool,
        weights: _Capsule,
        /,
    ) -> Launch: ...
    def bricks(
        self,
        views: _Capsule,
        center_px: tuple[float, float],
        result: Values,
        is_siddon: bool,
        weights: _Capsule,
        /,
    ) -> Launch: ...
    def locate(self, fields: Fields, locations: _Capsule, draws: _Capsule | None, /) -> Launch: ...
    def trilinear(
        self, views: _Capsule, fields: Fields | None, field: Field, integral: _Capsule, /
    ) -> Launch: ...
    def siddon(
        self, views: _Capsule, fields: Fields | None, field: Field, integral: _Capsule, /
    ) -> Launch: ...
    def target(
        self,
        views: _Capsule,
        fields: Fields | None,
        field: Field,
        thickness: _Capsule,
        label: _Capsule,
        threshold_mm: float | None,
        /,
    ) -> Launch: ...

def blend_weights(blends: NDArray[np.float32], planes: int, /) -> NDArray[np.float64]: ...
def pack_blends(
    weights: _Table, points: _Table, affine: _Table, shrinkage: _Table, /
) -> NDArray[np.float32]: ...
def compose(
    basis: Basis, blends: _Capsule, first: _Table, nodes: _Capsule, draws: _Capsule | None, /
) -> Launch: ...
def survey(
    nodes: _Capsule, mm_per_node: _Table, ends_in_air: bool, surveys: _Capsule, draws: _Capsule | None, /
) -> Launch: ...
def hybrid(
    source: HybridSource,
    rules: HybridRules,
    seed: int,
    indices: _Capsule,
    blends: _Capsule,
    draws: _Capsule,
    surveys: _Capsule,
    locations: _Capsule,
    /,
) -> list[Launch]: ...
def morphology(
    source: _Capsule, field: Field, result: _Capsule, opens: bool, element_rows: _Table, /
) -> Launch: ...
def tone(
    integral: _Capsule,
    field: Field,
    image: _Capsule,
    windows: _Capsule,
    window: _Table,
    measured_images: int,
    sequence_images: int,
    /,
) -> Launch: ...
def degrade(
    clean: _Capsule,
    field: Field,
    result: _Capsule,
    seed: int,
    indices: _Capsule,
    tables: _Capsule,
    scale: float,
    by_grey: _Table,
    /,
) -> Launch: ...
def noise_maps(
    clean: _Capsule,
    field: Field,
    result: _Capsule,
    seed: int,
    indices: _Capsule,
    tables: _Capsule,
    scale: float,
    by_grey: _Table,
    /,
) -> Launch: ...
def scatter(integral: _Capsule, cells: _Capsule, tables: _Capsule, /) -> Launch: ...
def flat_panel(
    integral: _Capsule,
    cells: _Capsule,
    tables: _Capsule,
    result: _Capsule,
    seed: int,
    indices: _Capsule,
    cell_from_px: _Table,
    gives_integrals: bool,
    /,
) -> Launch: ...
def occlude(integral: _Capsule, occluders: _Capsule, /) -> Launch: ...
def retarget(
    integral: _Capsule, per_mm: _Capsule, thickness: _Capsule, old_thickness: _Capsule | None, /
) -> Launch: ...
def uniform(key: int, numbers: NDArray[np.int64], count: int, /) -> NDArray[np.float64]: ...
def relight(source: _Capsule, lights: _Capsule, result: _Capsule, field: Field, /) -> Launch: ...
def warp(source: _Capsule, warps: _Capsule, result: _Capsule, dtype: str, /) -> Launch: ...
def soften(
    source: _Capsule, softenings: _Capsule, result: _Capsule, seed: int, indices: _Capsule, /
) -> Launch: ...
def carry(
    fields: Fields, field_of_image: _Capsule, points: _Capsule, inverts: bool, moves: _Capsule, /
) -> Launch: ...
def take_specks(
    bordered: _Capsule, voxel_mm: _Table, first_slice: int, last_slice: int, /
) -> tuple[NDArray[np.float32], NDArray[np.float32]]: ...
def instruction_sets() -> list[str]: ...
def run_on_cpu(
    launch: Launch, instruction_set: str, threads: int, meanwhile: Callable[[], object] | None, /
) -> None: ...
