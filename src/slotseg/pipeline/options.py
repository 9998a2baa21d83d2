"""The options of a job, and the settings that the public model options stand for."""

from numbers import Integral
from typing import Any

from pydantic import Field, PositiveInt, field_validator

from slotseg.core.config import Config
from slotseg.core.errors import SlotsegError, format_option
from slotseg.core.measurements import MICROMETER, PixelSize
from slotseg.datasets.class_names import MAX_CLASSES
from slotseg.io.entries import Inputs
from slotseg.io.reader import ReadOptions
from slotseg.io.sources import Source
from slotseg.methods.segmenter import Segmenter
from slotseg.runs.records import Record

OPTION_KEYS = {
    "quality": "quality",
    "conf": "grouping.confidence",
    "slots": "grouping.slots",
    "size": "scale.size",
}
"""The setting that each model option of `segment` overrides."""
MOVING_RECORD = Record("moving", bool)
"""The record in which a run stores its default for the `moving` option."""


class JobOptions(Config):
    """The options of a job that are not settings of its model."""

    kinds: int | None = Field(None, ge=1, le=MAX_CLASSES)
    """The number of clusters. None uses the run's classes, or selects the number automatically."""
    track: bool | None = None
    """Whether to track objects. None tracks videos, and True also tracks numbered images."""
    polygons: bool = False
    """Whether COCO masks are polygons instead of run lengths."""
    channels: list[PositiveInt] | None = Field(None, min_length=1)
    """The channels that the model sees, numbered from 1. None shows it all of them."""
    pixel_size: float | None = Field(None, gt=0)
    """The size of a pixel in micrometers. None reads it from each file."""

    @field_validator("channels", mode="before")
    @classmethod
    def _split_channels(cls, channels: Any) -> Any:
        if isinstance(channels, str):
            return channels.replace(",", " ").split()
        return [channels] if isinstance(channels, Integral) else channels

    @property
    def read_options(self) -> ReadOptions:
        """`channels` and `pixel_size`, as a `Source` takes them."""
        size = self.pixel_size
        return ReadOptions(
            channels=tuple(self.channels) if self.channels else None,
            pixel_size=PixelSize(size, size, MICROMETER) if size else None,
        )

    def get_identity(self) -> dict[str, Any]:
        """Returns the options that change the results, as opposed to their file format."""
        return self.model_dump(exclude={"polygons"})


def open_source(images: Inputs, options: JobOptions, moving: bool | None) -> Source:
    """Lists the inputs of `segment` or `discover`.

    Raises:
        SlotsegError: If `images` does not exist or holds nothing readable,
            or if `moving` is true and it has no clip.
    """
    source = Source(images, options.track, options=options.read_options)
    if not source.entries:
        raise source.build_unreadable_error()
    if moving and not source.has_clips:
        raise SlotsegError(
            f"{format_option('moving', True)} needs a clip to track. Give a video, or add "
            f"{format_option('track', True)} for numbered frames."
        )
    return source


def set_moving_filter(segmenter: Segmenter, moving: bool | None) -> Segmenter:
    """Sets `segmenter.moving_only` to `moving`, or else to the run's default, and returns it."""
    if moving is None:
        moving = segmenter.run.read_record(MOVING_RECORD)
    segmenter.moving_only = bool(moving)
    return segmenter
