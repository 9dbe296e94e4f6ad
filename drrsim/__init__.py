"""Radiographs, tumour labels and fluoroscopy from a CT."""

from typing import TYPE_CHECKING

from drrsim.lazy import deferred_imports, lazy_getattr

if TYPE_CHECKING:
    from drrsim import bench as bench
    from drrsim import data as data
    from drrsim import evaluation as evaluation
    from drrsim import fluoro as fluoro
    from drrsim import geometry as geometry
    from drrsim import io as io
    from drrsim import models as models
    from drrsim import motion as motion
    from drrsim import phantoms as phantoms
    from drrsim import recorded as recorded
    from drrsim import registration as registration
    from drrsim import tracking as tracking
    from drrsim import training as training
    from drrsim.anatomy import Patient as Patient
    from drrsim.anatomy import Volume as Volume
    from drrsim.engine import Frames as Frames
    from drrsim.engine import Renderer as Renderer
    from drrsim.errors import BackendError as BackendError
    from drrsim.errors import DrrsimError as DrrsimError
    from drrsim.errors import InputError as InputError
    from drrsim.evaluation import compare as compare
    from drrsim.evaluation import evaluate as evaluate
    from drrsim.evaluation import track_marker as track_marker
    from drrsim.fluoro import Degradation as Degradation
    from drrsim.fluoro import Detector as Detector
    from drrsim.geometry import Imager as Imager
    from drrsim.geometry import Views as Views
    from drrsim.io import load as load
    from drrsim.io import save as save
    from drrsim.io.traces.trajectories import Trajectory as Trajectory
    from drrsim.recorded import calibrate as calibrate
    from drrsim.registration import Registration as Registration
    from drrsim.registration import fit_motion as fit_motion
    from drrsim.registration import register as register
    from drrsim.simulation.chain import RenderSettings as RenderSettings
    from drrsim.simulation.preparation import prepare_motion as prepare_motion
    from drrsim.simulation.radiographs import Frame as Frame
    from drrsim.simulation.radiographs import Radiographs as Radiographs
    from drrsim.simulation.radiographs import render as render
    from drrsim.simulation.sequence import Sequence as Sequence
    from drrsim.simulation.sequence import simulate as simulate
    from drrsim.tracking import Tracker as Tracker
    from drrsim.tracking import TrainedNetwork as TrainedNetwork
    from drrsim.tracking import export as export
    from drrsim.tracking import predict as predict
    from drrsim.tracking import track as track
    from drrsim.training import finetune as finetune
    from drrsim.training import train as train

__version__ = "0.1.0"

# The names above load on first use, so that `drrsim --help` and CPU rendering never pay for torch or ITK.
_HOMES = deferred_imports(__file__)
__getattr__ = lazy_getattr(__name__, _HOMES)


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]
