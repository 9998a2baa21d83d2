"""`slotseg.load`, and the model that it returns."""

import json
import os
from functools import lru_cache
from pathlib import Path
from typing import Any, overload

from PIL import Image
from torch import Tensor, nn

from slotseg.api.live import LiveTracker
from slotseg.api.methods import open_method
from slotseg.api.options import Channels, PathLike, Settings, resolve_overrides, resolve_run
from slotseg.api.prediction import VideoPredictor
from slotseg.api.prompting import Coordinates, Examples, resolve_examples, segment_prompts
from slotseg.api.slots import DecodedSlots, decode_slots, encode_images
from slotseg.core.errors import SlotsegError, UnreadableError, format_option
from slotseg.core.hardware import initialize_thread_pool, select_hardware
from slotseg.core.segmentation import Segmentation
from slotseg.core.types import Slots
from slotseg.io.entries import Inputs, is_single_image
from slotseg.io.sources import Source
from slotseg.pipeline.job import Job, run_in_memory, segment_single_image
from slotseg.pipeline.options import JobOptions, set_moving_filter
from slotseg.pipeline.results import Results
from slotseg.pretrained import DEFAULT_MODEL, format_run_name
from slotseg.runs.run import Run
from slotseg.tracking.tracker import MAX_AGE


class Model:
    """A segmentation model that stays in memory. It prints nothing and writes nothing.

    Create it with `slotseg.load`.

    Args:
        run_directory: The absolute path of a finished run.
        overrides: Changes to the run's settings, by dotted key.
        options: The `kinds`, `channels` and `pixel_size` options.
        device: `auto`, `cpu` or `cuda`.
        moving: The `moving` option.

    Attributes:
        segmenter: The method's predictor.
        options: The options that are not settings of the model.
    """

    def __init__(
        self,
        run_directory: Path,
        overrides: dict[str, Any],
        options: dict[str, Any],
        device: str,
        moving: bool | None,
    ) -> None:
        self.options = JobOptions.parse(options)
        self._arguments = run_directory, overrides, self.options.model_dump(), device, moving
        self._hardware = select_hardware(device)
        self.segmenter = open_method(Run(run_directory), self._hardware).load(overrides)
        set_moving_filter(self.segmenter, moving)

    @overload
    def __call__(self, images: Image.Image | bytes) -> Segmentation: ...
    @overload
    def __call__(
        self,
        images: Inputs,
        *,
        track: bool | None = None,
        points: Coordinates | None = None,
        boxes: Coordinates | None = None,
    ) -> Any: ...
    def __call__(
        self,
        images: Inputs,
        *,
        track: bool | None = None,
        points: Coordinates | None = None,
        boxes: Coordinates | None = None,
    ) -> Segmentation | Results:
        """Segments one image or several.

        Args:
            images: A path, a PIL image, the bytes of an image file, a NumPy array of shape
                (height, width, channels), a tensor of shape (channels, height, width), a batch
                of either, or an iterable of these.
            track: Whether to track objects. None tracks videos, and True also treats a list or
                numbered files as the frames of a clip.
            points: The (x, y) of a point on each object to segment, in a single image. With
                prompts, the result has one object for each: `points` first, then `boxes`.
            boxes: The (left, top, width, height) of a tight box around each object to segment.

        Returns:
            A `Segmentation` for a single image, and otherwise `Results`. Unreadable files of a
            directory are listed in its `skipped`.

        Raises:
            SlotsegError: If no input can be read, or if an element of a list cannot be read,
                because the results would then be misaligned with the list. If a prompt is invalid.
        """
        initialize_thread_pool()
        if points is not None or boxes is not None:
            return segment_prompts(self.segmenter, images, points, boxes, self.options)
        is_path = isinstance(images, str | os.PathLike)
        on_error = _ignore_error if is_path else _raise_error
        source = Source(images, track, on_error, self.options.read_options)
        options = self.options.replace(track=track)
        job = Job(self.segmenter, self._hardware, source, options, is_quiet=True)
        has_frames = any(entry.frame_count for entry in source.entries)
        if is_single_image(images) or (is_path and not source.directory and not has_frames):
            return segment_single_image(job)
        return run_in_memory(job)

    def tracker(self, max_age: int = MAX_AGE) -> LiveTracker:
        """Returns a new tracker for the frames of one live stream.

        Args:
            max_age: The number of consecutive frames without a detection after which a track ends.
        """
        return LiveTracker(self, max_age)

    def encode(self, images: Inputs) -> Slots:
        """Returns a slot model's raw slots. It records gradients unless they are disabled.

        Args:
            images: A tensor of shape (batch, 3, height, width), as uint8 or as floats from 0 to 1,
                or anything else that the model takes. Images are resized to the model's square.

        Returns:
            `vectors` of shape (batch, slots, width), `attention` of shape (batch, slots, rows,
            columns), and `pose` if the model has one.

        Raises:
            SlotsegError: If this is no slot model, or `images` has another shape or range.
        """
        return encode_images(self.segmenter, images)

    def decode(self, slots: Slots | Tensor) -> DecodedSlots:
        """Renders any number of slots. It records gradients unless they are disabled.

        Args:
            slots: A result of `encode`, possibly edited. A model without poses also takes vectors
                of shape (batch, slots, width).

        Raises:
            SlotsegError: If the model generates no images, or `slots` has another shape.
        """
        return decode_slots(self.segmenter, slots)

    @property
    def module(self) -> nn.Module:
        """The network, from uint8 images of shape (batch, 3, size, size) to masks and slots."""
        return self.segmenter

    @property
    def names(self) -> list[str]:
        """The run's own class or cluster names, in the order of their ids, which count from 1."""
        class_model = self.segmenter.class_model
        return list(class_model.names) if class_model else []

    def __repr__(self) -> str:
        return f"<slotseg.Model {format_run_name(self.segmenter.run.directory)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the constructor's arguments. Each process loads the weights once."""
        return _load_cached_model, (json.dumps(self._arguments, default=os.fspath),)


def load(
    model: PathLike = DEFAULT_MODEL,
    *,
    slots: int | None = None,
    quality: str | None = None,
    conf: float | None = None,
    size: float | None = None,
    examples: Examples = None,
    kinds: int | None = None,
    channels: Channels = None,
    pixel_size: float | None = None,
    moving: bool | None = None,
    settings: Settings = None,
    device: str = "auto",
) -> Model | VideoPredictor:
    """Loads a model into memory. An option of None keeps the run's own value.

    Args:
        model: A run directory, or the name of a packaged model.
        slots: A fixed number of segments, including the background.
        quality: `fast` or `best`.
        conf: The confidence threshold, from 0 to 1.
        size: Selects objects of about this diameter in pixels.
        examples: Pairs of an image and a tight box (left, top, width, height) around an object in
            it. Only objects of similar appearance and size are then found.
        kinds: The number of clusters to fit in place of the run's classes.
        channels: The channel or channels that the model sees, numbered from 1. By default all.
        pixel_size: The size of a pixel in micrometers. By default it is read from each file.
        moving: Whether to keep only the objects of a clip that move at some time.
        settings: Overrides of the run's settings, by dotted key.
        device: `auto`, `cpu` or `cuda`.

    Returns:
        A `VideoPredictor` for a video run, and otherwise a `Model`.

    Raises:
        SlotsegError: If the run is missing or corrupt, or an option does not apply to it.
    """
    run = resolve_run(model)
    method = open_method(run, select_hardware(device))
    if method.task == "video":
        options = {
            "slots": slots,
            "quality": quality,
            "conf": conf,
            "size": size,
            "examples": examples or None,
            "kinds": kinds,
            "moving": moving,
            "channels": channels,
            "pixel_size": pixel_size,
        }
        for name, value in options.items():
            if value is not None:
                raise SlotsegError(f"{format_option(name)} does not apply to a video run.")
        return VideoPredictor(run.directory, settings, device)
    overrides = resolve_overrides(
        method.config, settings, slots=slots, quality=quality, conf=conf, size=size
    )
    options = {"kinds": kinds, "channels": channels, "pixel_size": pixel_size}
    overrides = resolve_examples(method, overrides, examples, JobOptions.parse(options))
    return Model(run.directory.absolute(), overrides, options, device, moving)


@lru_cache(maxsize=2)
def _load_cached_model(serialized_arguments: str) -> Model:
    run_directory, *arguments = json.loads(serialized_arguments)
    return Model(Path(run_directory), *arguments)


def _ignore_error(name: str, error: UnreadableError) -> None:
    """Prints nothing. The source records the file in `skipped`."""


def _raise_error(name: str, error: UnreadableError) -> None:
    raise UnreadableError(name, error.cause)
