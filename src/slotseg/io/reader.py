"""The one path from a decoder's raw frames to the 8-bit RGB that a model sees."""

from collections import defaultdict
from collections.abc import Callable, Container, Generator, Hashable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import islice
from typing import NamedTuple

from slotseg.core.errors import SlotsegError, UnreadableError
from slotseg.core.measurements import PixelSize
from slotseg.core.types import Pixels
from slotseg.io.bit_depth import IntensityRange, compute_intensity_range, select_calibration_frames
from slotseg.io.decoding import guard_decoding, guard_generator
from slotseg.io.raw_image import RawImage

CorruptFrameHandler = Callable[[int], None]
"""Is called with the index of each corrupt frame."""


class ReadOptions(NamedTuple):
    """A user's overrides of what the files declare."""

    channels: tuple[int, ...] | None = None
    """The channels that the model sees, numbered from 1. By default it sees all."""
    pixel_size: PixelSize | None = None
    """Replaces the pixel size in the files."""


class Frame(NamedTuple):
    """One decoded frame. A still image is frame 0."""

    frame_index: int
    pixels: Pixels
    time: Fraction | None
    """Seconds since the first frame, if the file has timestamps."""
    raw_image: RawImage | None = None
    """The original values of all channels."""


class LazyFrame(NamedTuple):
    """What a decoder yields: a frame that is converted only if it was requested."""

    load: Callable[[], RawImage] | None
    """None for a corrupt frame. It is valid until the decoder advances."""
    time: Fraction | None = None
    get_stack: Callable[[], range] | None = None
    """Returns the indices of the frames that share intensity ranges with this one."""


Decoder = Callable[[], Generator[LazyFrame]]
"""Opens an input, and yields all its frames in order."""


class SharedRanges:
    """The intensity ranges of a clip, which are measured when they are first needed."""

    def __init__(self, samples: Sequence[tuple["FrameReader", AbstractSet[int]]]) -> None:
        """Takes the calibration frames, as pairs of a reader and frame indices."""
        self._samples = samples
        self._ranges: dict[Hashable, list[IntensityRange]] | None = None

    def get_ranges(self, image: RawImage) -> list[IntensityRange] | None:
        """Returns the ranges for `image`, or None if no calibration frame has its layout."""
        if self._ranges is None:
            self._ranges = self._measure_ranges()
        return self._ranges.get(image.layout)

    def _measure_ranges(self) -> dict[Hashable, list[IntensityRange]]:
        extents = defaultdict(list)
        for reader, frame_indices in self._samples:
            # A corrupt frame is reported when it is read for its own sake.
            with suppress(SlotsegError):
                for image in reader.read_selected_channels(frame_indices):
                    extents[image.layout].append(image.measure_extents())
        return {
            layout: [compute_intensity_range(group) for group in zip(*rows, strict=True)]
            for layout, rows in extents.items()
        }


@dataclass(eq=False)
class FrameReader:
    """Reads the frames of one file or array."""

    name: str
    """What error messages call the input."""
    decode: Decoder
    options: ReadOptions = field(default_factory=ReadOptions)
    shared_ranges: SharedRanges | None = None
    """Replaces the ranges of the input's own stacks, for frames of a longer clip."""
    _stack_ranges: dict[range, SharedRanges] = field(default_factory=dict, init=False)

    def __call__(
        self, frame_indices: Container[int], on_corrupt: CorruptFrameHandler | None = None
    ) -> Iterator[Frame]:
        """Yields the requested frames in order.

        Args:
            frame_indices: Decoding stops after the last index of a range, set or list.
            on_corrupt: If given, corrupt frames are passed to it and skipped.

        Raises:
            UnreadableError: If the input cannot be decoded, or if a frame is corrupt and there is
                no `on_corrupt`.
        """
        for frame_index, frame, image in self._load_frames(frame_indices, on_corrupt):
            with guard_decoding(self.name):
                selected = self._select_channels(image)
                pixels = selected.render_rgb(self._get_ranges(selected, frame))
            pixel_size = self.options.pixel_size or image.pixel_size
            if selected is image and image.is_plain_rgb:
                # Keeps one copy of the values in memory.
                image = RawImage(pixels)
            yield Frame(frame_index, pixels, frame.time, replace(image, pixel_size=pixel_size))

    def read_pixels(self) -> Pixels:
        """Returns the first frame, as uint8 of shape (height, width, 3)."""
        (frame,) = self({0})
        return frame.pixels

    def read_selected_channels(self, frame_indices: Container[int]) -> Iterator[RawImage]:
        """Yields the unscaled channels that the model sees, skipping corrupt frames."""
        for _, _, image in self._load_frames(frame_indices, lambda _: None):
            with guard_decoding(self.name):
                selected = self._select_channels(image)
            yield selected

    def _load_frames(
        self, frame_indices: Container[int], on_corrupt: CorruptFrameHandler | None
    ) -> Iterator[tuple[int, LazyFrame, RawImage]]:
        frames = guard_generator(self.name, self.decode())
        for frame_index, frame in enumerate(islice(frames, _find_stop_index(frame_indices))):
            if frame.load is None:
                if on_corrupt is None:
                    raise UnreadableError(self.name, f"the video is corrupt at frame {frame_index}")
                on_corrupt(frame_index)
            elif frame_index in frame_indices:
                with guard_decoding(self.name):
                    image = frame.load()
                yield frame_index, frame, image

    def _select_channels(self, image: RawImage) -> RawImage:
        return image.select_channels(self.options.channels) if self.options.channels else image

    def _get_ranges(self, image: RawImage, frame: LazyFrame) -> list[IntensityRange] | None:
        if not image.needs_scaling:
            return None
        if self.shared_ranges is not None:
            return self.shared_ranges.get_ranges(image)
        if frame.get_stack is None or len(stack := frame.get_stack()) == 1:
            return None
        if stack not in self._stack_ranges:
            indices = {stack[index] for index in select_calibration_frames(len(stack))}
            self._stack_ranges[stack] = SharedRanges([(self, indices)])
        return self._stack_ranges[stack].get_ranges(image)


def _find_stop_index(frame_indices: Container[int]) -> int | None:
    """Returns the index after the last requested frame, or None if that is unknown."""
    if isinstance(frame_indices, range):
        return max(frame_indices[0], frame_indices[-1]) + 1 if frame_indices else 0
    if isinstance(frame_indices, AbstractSet | list):
        return int(max(frame_indices, default=-1)) + 1
    return None
