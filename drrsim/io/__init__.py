"""Reading and writing files. SimpleITK and pydicom load only when a file needs them."""

from drrsim.io.exports import write_rt_images, write_rtk
from drrsim.io.fields import read_field, read_fields, write_field
from drrsim.io.inventory import BeamInfo, Inventory, IsocenterInfo, PhaseSetInfo, SeriesInfo, StructureInfo
from drrsim.io.loading import inspect, load
from drrsim.io.plans import Beam, Plan, read_plan
from drrsim.io.recordings import Recording, read_frames
from drrsim.io.saving import save
from drrsim.io.traces import read_trace

__all__ = [
    "Beam",
    "BeamInfo",
    "Inventory",
    "IsocenterInfo",
    "PhaseSetInfo",
    "Plan",
    "Recording",
    "SeriesInfo",
    "StructureInfo",
    "inspect",
    "load",
    "read_field",
    "read_fields",
    "read_frames",
    "read_plan",
    "read_trace",
    "save",
    "write_field",
    "write_rt_images",
    "write_rtk",
]
