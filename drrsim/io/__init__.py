"""Reading and writing files. SimpleITK and pydicom load only when a file needs them."""

from drrsim.io.inventory import Inventory, IsocenterInfo, SeriesInfo, StructureInfo
from drrsim.io.loading import inspect, load

__all__ = ["Inventory", "IsocenterInfo", "SeriesInfo", "StructureInfo", "inspect", "load"]
