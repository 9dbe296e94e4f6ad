"""Reading and writing files. SimpleITK and pydicom load only when a file needs them."""

from drrsim.io.fields import read_field, read_fields, write_field
from drrsim.io.inventory import Inventory, IsocenterInfo, SeriesInfo, StructureInfo
from drrsim.io.loading import inspect, load
from drrsim.io.saved import save

__all__ = [
    "Inventory",
    "IsocenterInfo",
    "SeriesInfo",
    "StructureInfo",
    "inspect",
    "load",
    "read_field",
    "read_fields",
    "save",
    "write_field",
]
