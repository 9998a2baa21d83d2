"""Find the objects in images and video, with no labels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slotseg import metrics as metrics
    from slotseg import nn as nn
    from slotseg.api.composition import compose as compose
    from slotseg.api.datasets import SegmentationDataset as SegmentationDataset
    from slotseg.api.demonstration import demo as demo
    from slotseg.api.evaluation import eval as eval
    from slotseg.api.exporting import export as export
    from slotseg.api.finetuning import finetune as finetune
    from slotseg.api.generation import scenes as scenes
    from slotseg.api.model import Model as Model
    from slotseg.api.model import load as load
    from slotseg.api.prediction import VideoPredictor as VideoPredictor
    from slotseg.api.prediction import predict as predict
    from slotseg.api.questions import ask as ask
    from slotseg.api.reporting import report as report
    from slotseg.api.reviewing import review as review
    from slotseg.api.segmentation import discover as discover
    from slotseg.api.segmentation import segment as segment
    from slotseg.api.training import train as train
    from slotseg.core.errors import SlotsegError as SlotsegError
    from slotseg.core.segmentation import Segmentation as Segmentation
    from slotseg.methods.slots.components import register_component as register_component
    from slotseg.nn import PerceptualSlotAttention as PerceptualSlotAttention
    from slotseg.pipeline.results import Results as Results
    from slotseg.pretrained import list_models as list_models
    from slotseg.tracking.tracker import TrackState as TrackState

# Public names are imported lazily, so that `slotseg --help` does not import PyTorch.
_MODULE_BY_NAME = {
    "load": "api.model",
    "Model": "api.model",
    "list_models": "pretrained",
    "demo": "api.demonstration",
    "discover": "api.segmentation",
    "segment": "api.segmentation",
    "finetune": "api.finetuning",
    "export": "api.exporting",
    "eval": "api.evaluation",
    "SegmentationDataset": "api.datasets",
    "scenes": "api.generation",
    "train": "api.training",
    "compose": "api.composition",
    "ask": "api.questions",
    "VideoPredictor": "api.prediction",
    "predict": "api.prediction",
    "report": "api.reporting",
    "review": "api.reviewing",
    "register_component": "methods.slots.components",
    "Results": "pipeline.results",
    "SlotsegError": "core.errors",
    "Segmentation": "core.segmentation",
    "TrackState": "tracking.tracker",
    "PerceptualSlotAttention": "nn",
}
# A star import must not shadow the builtin `eval`.
__all__ = [name for name in _MODULE_BY_NAME if name != "eval"]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("slotseg")
    if name not in (*_MODULE_BY_NAME, "metrics", "nn"):
        raise AttributeError(f"module 'slotseg' has no attribute {name!r}")
    module = import_module(f"slotseg.{_MODULE_BY_NAME.get(name, name)}")
    return getattr(module, name) if name in _MODULE_BY_NAME else module


def __dir__() -> list[str]:
    return [*_MODULE_BY_NAME, "metrics", "nn"]
