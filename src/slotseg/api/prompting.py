"""Point, box and example prompts, from public arguments to results and settings."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from slotseg.core.errors import SlotsegError, UnreadableError, format_option
from slotseg.core.segmentation import Segmentation, attach_classes
from slotseg.io.entries import SingleInput
from slotseg.io.sources import Source, SourceImage
from slotseg.methods.base import Method
from slotseg.methods.instance.config import InstanceConfig
from slotseg.methods.instance.model import InstanceModel
from slotseg.methods.instance.prompts import EncodedImage, combine_prompt_masks
from slotseg.methods.instance.segmenter import InstanceSegmenter
from slotseg.methods.segmenter import Segmenter
from slotseg.pipeline.options import JobOptions
from slotseg.postprocess.class_assignment import assign_classes

Coordinates = Sequence[Sequence[float]]
"""Points as (x, y), or boxes as (left, top, width, height), in pixels."""
Examples = Iterable[tuple[SingleInput, Sequence[float]]] | None
"""Pairs of an image and a tight box (left, top, width, height) around one object in it."""


def segment_prompts(
    segmenter: Segmenter,
    image_input: Any,
    points: Coordinates | None,
    boxes: Coordinates | None,
    options: JobOptions,
) -> Segmentation:
    """Segments one object for each prompt.

    Args:
        segmenter: The loaded model.
        image_input: One image, in any form that a model accepts.
        points: A point on each of the first objects.
        boxes: A tight box around each further object.
        options: How the image is read and the objects are clustered.

    Returns:
        A result whose objects have the ids 1, 2 and so on, in the order of the prompts.

    Raises:
        SlotsegError: If the model takes no prompts, the input is not one readable image, or a
            prompt is invalid.
    """
    option_name = "boxes" if points is None else "points"
    if not isinstance(segmenter, InstanceSegmenter):
        raise _build_unsupported_error(option_name)
    image = _read_single_image(image_input, options, option_name)
    encoded_image = segmenter.encode_image(image.pixels)
    proposals = encoded_image.predict(
        () if points is None else points, () if boxes is None else boxes
    )
    prediction = combine_prompt_masks(
        proposals, encoded_image.embed_background(), image.pixels.shape
    )
    labels = {slot: slot for slot in prediction.sort_slots_by_area().tolist()}
    result = image.attach_provenance(prediction.to_segmentation(image.name, labels))
    objects = result.objects
    assignment = assign_classes(
        lambda: [objects], [np.arange(len(objects))], options.kinds, segmenter.class_model
    )
    return replace(
        result,
        segments=attach_classes(result.segments, assignment.get_image_classes(0)),
        load_image=partial(np.asarray, image.pixels),
    )


def resolve_examples(
    method: Method[Any], overrides: dict[str, Any], examples: Examples, options: JobOptions
) -> dict[str, Any]:
    """Returns `overrides` with the `examples` setting, which describes each boxed object.

    Args:
        method: The run that will search for the objects.
        overrides: The user's other changes to its settings.
        examples: The user's examples. With none, `overrides` is returned unchanged.
        options: How their images are read.

    Raises:
        SlotsegError: If the model takes no examples, or an example is invalid.
    """
    examples = list(examples or ())
    if not examples:
        return overrides
    config = method.config.apply_overrides(overrides)
    if not isinstance(config, InstanceConfig):
        raise _build_unsupported_error("examples")
    model = InstanceModel.from_run(method.run, config.model, method.hardware)
    descriptions = []
    for example in examples:
        if not (isinstance(example, tuple | list) and len(example) == 2):
            raise SlotsegError(
                f"Each item of {format_option('examples')} must be a pair of an image and a box."
            )
        pixels = _read_single_image(example[0], options, "examples").pixels
        description = EncodedImage(model, config.inference, pixels).describe_example(example[1])
        descriptions.append(description.model_dump(mode="json"))
    return overrides | {"examples": descriptions}


def _read_single_image(image_input: Any, options: JobOptions, option_name: str) -> SourceImage:
    def raise_error(name: str, error: UnreadableError) -> None:
        raise UnreadableError(name, error.cause)

    source = Source(image_input, False, raise_error, options.read_options)
    if len(source) != 1:
        raise SlotsegError(
            f"{format_option(option_name)} refers to one image, but the input has {len(source)}."
        )
    (image,) = source
    return image


def _build_unsupported_error(option_name: str) -> SlotsegError:
    return SlotsegError(
        f"{format_option(option_name)} is for the shipped model and runs adapted from it. Leave "
        "it out."
    )
