"""`export`: a run as an ONNX file."""

from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from slotseg.api.methods import open_method
from slotseg.api.options import (
    PathLike,
    Settings,
    expand_output_path,
    resolve_overrides,
    resolve_run,
)
from slotseg.core.errors import SlotsegError, format_command
from slotseg.core.files import write_atomically
from slotseg.core.hardware import Hardware
from slotseg.datasets.class_names import UNNAMED_CLASS
from slotseg.exporters.onnx import (
    SIGNATURE,
    ClassifyingNetwork,
    generate_example_images,
    write_onnx,
)
from slotseg.io.output_guard import require_replaceable
from slotseg.methods.instance.segmenter import InstanceSegmenter
from slotseg.methods.model_digest import MOTION_STAGE
from slotseg.methods.segmenter import Segmenter
from slotseg.methods.video_prediction.exporting import RolloutNetwork
from slotseg.methods.video_prediction.method import VideoMethod


class _Graph(NamedTuple):
    network: nn.Module
    inputs: dict[str, Tensor]
    properties: dict[str, Any]


def export(
    run: PathLike,
    out: PathLike,
    *,
    slots: int | None = None,
    quality: str | None = None,
    conf: float | None = None,
    settings: Settings = None,
) -> Path:
    """Writes an ONNX file that maps square images to masks and slots, or a clip to its future.

    Args:
        run: A run directory, or the name of a packaged model.
        out: The file to write. It may replace an earlier export.
        slots: The number of output slots, including the background.
        quality: `fast` or `best`.
        conf: The confidence threshold, from 0 to 1.
        settings: Overrides of the run's settings, by dotted key.

    Returns:
        The path of the file.

    Raises:
        SlotsegError: If the file would not give the run's objects, `out` is another file, or the
            `onnx` extra is missing.
    """
    path = require_replaceable(expand_output_path(out), SIGNATURE, "export")
    method = open_method(resolve_run(run), Hardware(torch.device("cpu"), "fp32"))
    overrides = resolve_overrides(method.config, settings, slots=slots, quality=quality, conf=conf)
    properties = {"slotseg_version": metadata.version("slotseg"), "task": method.task}
    if isinstance(method, VideoMethod):
        predictor = method.load_predictor(overrides)
        rollout = RolloutNetwork(predictor.model, predictor.config.model)
        graph = _Graph(rollout, rollout.generate_example_inputs(), {})
    else:
        graph = _build_segmentation_graph(method.load(overrides | {"teacher.precision": "fp32"}))
    with write_atomically(path) as partial_path:
        write_onnx(graph.network, graph.inputs, properties | graph.properties, partial_path)
    return path


def _build_segmentation_graph(segmenter: Segmenter) -> _Graph:
    network: nn.Module = segmenter
    properties: dict[str, Any] = {"class_names": [UNNAMED_CLASS]}
    if isinstance(segmenter, InstanceSegmenter):
        _require_exportable(segmenter)
        properties["inference"] = segmenter.config.inference.model_dump(mode="json")
        properties["patch_size"] = segmenter.model.backbone.patch_size
        if segmenter.classifier:
            network = ClassifyingNetwork(segmenter, segmenter.classifier)
            properties["class_names"] = segmenter.classifier.names
    return _Graph(network, {"images": generate_example_images(segmenter.input_size)}, properties)


def _require_exportable(segmenter: InstanceSegmenter) -> None:
    if segmenter.run.get_stage(MOTION_STAGE).is_finished:
        cause = "a motion detector, which compares each frame with its camera's background"
    elif segmenter.classifier and segmenter.config.inference.roi_crops:
        cause = "a classifier that needs a further forward pass on a crop of each object"
    else:
        return
    raise SlotsegError(
        f"{segmenter.run.directory} cannot be exported: its objects come from {cause}, and an ONNX "
        f"file would lack that. Apply the run with {format_command('segment')}."
    )
