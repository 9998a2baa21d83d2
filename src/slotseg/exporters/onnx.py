"""Writes a network as an ONNX file, and verifies the file against PyTorch."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slotseg.core.errors import SlotsegError
from slotseg.core.extras import import_extra
from slotseg.core.progress import suppress_library_logs
from slotseg.core.types import to_image_tensor
from slotseg.synthetic.scenes.render import generate_scene

_PRODUCER = "slotseg"
SIGNATURE = bytes([0x12, len(_PRODUCER)]) + _PRODUCER.encode()
"""The serialized `producer_name` field, which identifies a file of `write_onnx`."""
_TEST_IMAGE_COUNT = 3
_MAX_MEAN_ERROR = 1e-3


class ClassifyingNetwork(nn.Module):
    """Appends a run's classifier to its network, as the pipeline applies it.

    Args:
        network: Returns `masks`, `slots` and `confidences`, with the background in slot 0.
        classifier: Maps slot embeddings to class ids, or to 0 for a rejected object.
    """

    def __init__(self, network: nn.Module, classifier: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.classifier = classifier

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Adds `class_ids` of shape (batch, slots), and moves rejected objects to the background.

        Args:
            images: uint8 of shape (batch, 3, size, size).
        """
        outputs = self.network(images)
        masks, confidences = outputs["masks"], outputs["confidences"]
        is_background = torch.arange(masks.shape[1]) == 0
        is_object = (confidences > 0) & ~is_background
        class_ids = self.classifier(outputs["slots"]) * is_object
        is_kept = (class_ids > 0).float()
        object_masks = masks * is_kept[..., None, None]
        # With the maximum, the background wins exactly the pixels that a rejected slot had won.
        background = (masks - object_masks).amax(1, keepdim=True)
        masks = torch.cat([background, object_masks[:, 1:]], 1)
        return outputs | {
            "masks": masks / masks.sum(1, keepdim=True),
            "confidences": torch.where(is_background, confidences, confidences * is_kept),
            "class_ids": class_ids,
        }


def generate_example_images(image_size: int) -> Tensor:
    """Returns uint8 scenes of shape (count, 3, image_size, image_size), for `write_onnx`."""
    scenes = [generate_scene(0, index, image_size) for index in range(_TEST_IMAGE_COUNT)]
    return to_image_tensor(np.stack([scene.image for scene in scenes]))


def write_onnx(
    network: nn.Module, inputs: Mapping[str, Tensor], metadata: Mapping[str, Any], path: Path
) -> None:
    """Exports `network`, and compares its outputs in ONNX Runtime.

    Args:
        network: Takes the tensors of `inputs` in order, and returns its outputs by name.
        inputs: Example inputs by name. Their batch size is dynamic in the file, unless it is 1.
        metadata: Values to store as JSON in the model's `metadata_props`.
        path: The file to write.

    Raises:
        SlotsegError: If the `onnx` extra is missing, the export fails, or the outputs differ.
    """
    runtime = import_extra("onnxruntime", "onnx")
    import_extra("onnxscript", "onnx")
    with torch.no_grad():
        expected = network.eval()(*inputs.values())

    program = _export_program(network, _take_examples(inputs, 2), list(expected))
    program.model.producer_name = _PRODUCER
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    # Node metadata holds the export's stack traces, which reveal the user's paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    content = program.model_proto.SerializeToString()
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    for batch_size in {1, _count_examples(inputs)}:
        _require_same_outputs(session, _take_examples(inputs, batch_size), expected)
    path.write_bytes(content)


def _count_examples(inputs: Mapping[str, Tensor]) -> int:
    return len(next(iter(inputs.values())))


def _take_examples(inputs: Mapping[str, Tensor], count: int) -> dict[str, Tensor]:
    return {name: values[:count].contiguous() for name, values in inputs.items()}


def _export_program(
    network: nn.Module, inputs: Mapping[str, Tensor], output_names: list[str]
) -> Any:
    has_dynamic_batch = _count_examples(inputs) > 1
    try:
        with (
            suppress_library_logs("torch.onnx", "onnx_ir"),
            warnings.catch_warnings(action="ignore"),
            torch.no_grad(),
        ):
            return torch.onnx.export(
                network,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=output_names,
                dynamic_shapes=[{0: "batch"}] * len(inputs) if has_dynamic_batch else None,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        raise SlotsegError(f"PyTorch cannot export this model ({cause}).") from None


def _require_same_outputs(
    session: Any, inputs: Mapping[str, Tensor], expected: Mapping[str, Tensor]
) -> None:
    outputs = session.run(None, {name: values.numpy() for name, values in inputs.items()})
    for (name, reference), actual in zip(expected.items(), outputs, strict=True):
        error = float(np.abs(reference[: _count_examples(inputs)].numpy() - actual).mean())
        if not error <= _MAX_MEAN_ERROR:
            raise SlotsegError(
                f"The exported output {name!r} has a mean error of {error:.2g} against PyTorch, "
                "so no file was written. Upgrade torch, onnxscript and onnxruntime."
            )
