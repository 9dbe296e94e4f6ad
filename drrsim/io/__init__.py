"""Reading and writing files. SimpleITK and pydicom load only when a file needs them."""

from drrsim.io.fields import read_field, read_fields, write_field
from drrsim.io.inventory import Inventory, IsocenterInfo, PhaseSetInfo, SeriesInfo, StructureInfo
from drrsim.io.loading import inspect, load
from drrsim.io.saving import save
from drrsim.io.traces import read_trace

__all__ = [
    "Inventory",
    "IsocenterInfo",
    "PhaseSetInfo",
    "SeriesInfo",
    "StructureInfo",
    "inspect",
    "load",
    "read_field",
    "read_fields",
    "read_trace",
    "save",
    "write_field",
]
