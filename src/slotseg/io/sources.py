"""One ordered stream of named images, from directories, videos, PIL images or arrays."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import groupby
from typing import NamedTuple

from slotseg.core.errors import SlotsegError, TooShortError, UnreadableError
from slotseg.core.progress import log_message, log_skipped
from slotseg.core.segmentation import Segmentation
from slotseg.core.types import Pixels
from slotseg.io.entries import (
    Entry,
    ErrorHandler,
    Inputs,
    group_frames_by_entry,
    list_entries,
    log_ignored_files,
    share_intensity_ranges,
)
from slotseg.io.frames import DEFAULT_FRAME_RATE, format_frame_name, read_frame_rate
from slotseg.io.listing import parse_sequence_name, require_path
from slotseg.io.raw_image import RawImage
from slotseg.io.reader import ReadOptions


def log_unreadable(name: str, error: UnreadableError) -> None:
    """Logs that the input `name` is skipped. This is the default `ErrorHandler`."""
    log_skipped(name, error.cause)


@dataclass(eq=False)
class Clip:
    """Frames that follow one another in time: a video, numbered images or a TIFF's time axis."""

    name: str
    stem: str
    """A relative path without suffix, for the clip's output files."""
    entries: list[Entry]
    frame_indices: range | None = None
    """If the clip is only a part of one entry, its frames within that entry."""

    @property
    def length(self) -> int:
        """The number of frames."""
        if self.frame_indices is not None:
            return len(self.frame_indices)
        return sum(entry.frame_count or 1 for entry in self.entries)

    @property
    def rate(self) -> Fraction:
        """The average number of frames a second in playback."""
        path = self.entries[0].path
        return read_frame_rate(path) if path else DEFAULT_FRAME_RATE

    @property
    def is_time_lapse(self) -> bool:
        """Whether its timestamps are acquisition times, which are unsuited to playback."""
        return any(entry.time_series for entry in self.entries)

    def require_length(self, min_length: int) -> None:
        """Raises TooShortError if the clip has fewer than `min_length` frames."""
        if self.length < min_length:
            raise TooShortError(self.name, self.length, min_length)

    def read(self, indices: Iterable[int]) -> Iterator[Pixels]:
        """Yields frames as uint8 of shape (height, width, 3).

        Args:
            indices: Increasing indices within the clip.

        Raises:
            UnreadableError: If a frame is corrupt or missing.
        """
        start = self.frame_indices.start if self.frame_indices else 0
        groups = group_frames_by_entry(self.entries, (start + index for index in indices))
        for entry, missing_indices in groups:
            for frame in entry.read(set(missing_indices), None):
                missing_indices.remove(frame.frame_index)
                yield frame.pixels
            if missing_indices:
                raise UnreadableError(str(entry.path), "the video is corrupt (frames are missing)")


def group_into_clips(entries: list[Entry], numbered: bool) -> list[Clip | Entry]:
    """Groups entries into clips, in order.

    Args:
        entries: From `list_entries`.
        numbered: Whether to also take numbered still images, and TIFF stacks that declare no time
            axis, for clips.

    Returns:
        The clips, and the entries that belong to none. A TIFF gives one clip for each time series.
    """
    # The frames of two cameras may alternate, as in 1_left, 1_right, 2_left.
    sequences: dict[str, Clip] = {}
    groups: list[Clip | Entry] = []
    for entry in entries:
        if entry.frame_count:
            groups += _split_into_clips(entry, numbered) or [entry]
        elif numbered and (sequence_name := parse_sequence_name(entry.name)):
            if sequence_name not in sequences:
                clip_name = "frames" if sequence_name == "." else sequence_name
                sequences[sequence_name] = Clip(clip_name, clip_name, [])
                groups.append(sequences[sequence_name])
            sequences[sequence_name].entries.append(entry)
        else:
            groups.append(entry)
    for clip in sequences.values():
        clip.entries = share_intensity_ranges(clip.entries)
    return groups


class SourceImage(NamedTuple):
    """One decoded image of a `Source`."""

    name: str
    """The path below the input directory. A frame has its index as the last part."""
    stem: str
    """A relative path without suffix that no other image of the source has."""
    pixels: Pixels
    entry: Entry | None = None
    clip: Clip | None = None
    """Set if the image is a frame that is to be tracked."""
    frame: int = 0
    """Its index within its file."""
    time: Fraction | None = None
    """Seconds since the file's first frame, if the file has timestamps."""
    raw_image: RawImage | None = None
    """The original values, for measurements."""

    def attach_provenance(self, result: Segmentation) -> Segmentation:
        """Returns `result` with this image's path, frame index, time and measurements."""
        if self.entry is None:
            return result
        return replace(
            self.attach_measurements(result),
            load_image=partial(self.entry.read_pixels, self.frame),
            path=self.entry.path,
            frame=self.frame if self.entry.frame_count else None,
            time=None if self.time is None else float(self.time),
            tracked=self.clip is not None,
        )

    def attach_measurements(self, result: Segmentation) -> Segmentation:
        """Returns `result` with this image's pixel size, and with each object's intensity."""
        if self.raw_image is None:
            return result
        segments = []
        for segment in result.segments:
            if not segment.background:
                intensity = self.raw_image.measure_intensity(segment.box, result.crop_mask(segment))
                segment = segment._replace(intensity=intensity)
            segments.append(segment)
        return replace(result, segments=segments, pixel_size=self.raw_image.pixel_size)


class Source:
    """The images of some inputs, in a fixed order.

    Attributes:
        entries: The still images and files of frames. Those of one clip are adjacent.
        skipped: The reason for every file or frame that yields no image.
        path: The resolved path, if the input is a single file or directory.
        directory: `path`, if that is a directory.
        input_paths: The files and directories that were given, or none if any input is not a path.
    """

    def __init__(
        self,
        inputs: Inputs,
        track: bool | None = None,
        on_error: ErrorHandler = log_unreadable,
        options: ReadOptions | None = None,
    ) -> None:
        """Lists the inputs. Images are decoded when they are read.

        Args:
            inputs: Paths, images, arrays, tensors, file contents, or an iterable of them.
            track: By default videos and time series are tracked. True adds numbered images and
                other stacks, and False tracks nothing.
            on_error: Is called once for each unreadable input. With any but the default handler,
                nothing is logged.
            options: The channels and the pixel size.

        Raises:
            SlotsegError: If a path does not exist, or there is no input.
        """
        self.skipped: dict[str, str] = {}
        self._on_error = on_error
        single = inputs[0] if isinstance(inputs, list) and len(inputs) == 1 else inputs
        is_path = isinstance(single, str | os.PathLike)
        self.path = require_path(single).resolve() if is_path else None  # type: ignore[arg-type]
        self.directory = self.path if self.path and self.path.is_dir() else None
        items = inputs if isinstance(inputs, list | tuple) else [inputs]
        paths = [require_path(item) for item in items if isinstance(item, str | os.PathLike)]
        self.input_paths = paths if len(paths) == len(items) else []
        self._ignored: dict[str, str] = {}
        errors: dict[str, UnreadableError] = {}
        entries = list_entries(inputs, errors.__setitem__, {}, bool(track), self._ignored.update)
        for name, error in errors.items():
            if on_error is log_unreadable and not entries and len(errors) == 1:
                # `build_unreadable_error` names the only input.
                self.skipped[name] = error.cause
            else:
                self.record_skipped(name, error)
        self.skipped |= self._ignored
        if options is not None:
            entries = [entry.apply_options(options) for entry in entries]
        if on_error is log_unreadable:
            log_ignored_files(self._ignored)
            _log_notices(entries)
        ordered_entries: dict[str, Entry] = {}
        self._clips: dict[str, list[Clip]] = defaultdict(list)
        for group in group_into_clips(entries, bool(track)):
            for entry in group.entries if isinstance(group, Clip) else [group]:
                ordered_entries[entry.stem] = entry
                if isinstance(group, Clip) and track is not False:
                    self._clips[entry.stem].append(group)
        self.entries = list(ordered_entries.values())

    def __len__(self) -> int:
        return sum(entry.frame_count or 1 for entry in self.entries)

    def __iter__(self) -> Iterator[SourceImage]:
        return self.subsample(len(self))

    @property
    def has_clips(self) -> bool:
        """Whether any of the images is to be tracked."""
        return bool(self._clips)

    def get_clip(self, entry: Entry, frame_index: int = 0) -> Clip | None:
        """Returns the clip in which a frame of `entry` is tracked, if any."""
        for clip in self._clips.get(entry.stem, ()):
            if clip.frame_indices is None or frame_index in clip.frame_indices:
                return clip
        return None

    def locate_clips(self) -> list[tuple[Clip, range]]:
        """Returns each tracked clip with the indices of its frames in the source."""
        clips = (
            self.get_clip(entry, frame_index)
            for entry in self.entries
            for frame_index in range(entry.frame_count or 1)
        )
        located = []
        start = 0
        for clip, frames in groupby(clips):
            stop = start + sum(1 for _ in frames)
            if clip is not None:
                located.append((clip, range(start, stop)))
            start = stop
        return located

    def subsample(self, max_count: int) -> Iterator[SourceImage]:
        """Yields up to `max_count` evenly spaced images.

        Raises:
            SlotsegError: If none of them is readable.
        """
        has_images = False
        for image in self.read(subsample_indices(len(self), max_count)):
            has_images = True
            yield image
        if not has_images:
            raise self.build_unreadable_error()

    def read(self, indices: Iterable[int]) -> Iterator[SourceImage]:
        """Yields the images at these increasing indices, and records the unreadable ones."""
        for entry, frame_indices in group_frames_by_entry(self.entries, indices):
            try:
                yield from self._read_entry(entry, frame_indices)
            except UnreadableError as error:
                self.record_skipped(entry.name, error)

    def record_skipped(self, name: str, error: UnreadableError) -> None:
        """Adds `name` to `skipped`, and calls the error handler the first time."""
        if name not in self.skipped:
            self.skipped[name] = error.cause
            self._on_error(name, error)

    def build_unreadable_error(self) -> SlotsegError:
        """Returns the error for a source without a readable image. It names the first cause."""
        for name, cause in self.skipped.items():
            if name not in self._ignored:
                return SlotsegError(f"None of the inputs can be read ({name}: {cause}).")
        return SlotsegError("None of the inputs can be read: they hold no image.")

    def _read_entry(self, entry: Entry, frame_indices: set[int]) -> Iterator[SourceImage]:
        def skip_frame(frame_index: int) -> None:
            name = format_frame_name(entry.name, frame_index)
            self.record_skipped(name, UnreadableError(name, "the video is corrupt at this frame"))

        for frame_index, pixels, time, raw_image in entry.read(frame_indices, skip_frame):
            name, stem = entry.name, entry.stem
            if entry.frame_count:
                name = format_frame_name(name, frame_index)
                stem = format_frame_name(stem, frame_index)
            clip = self.get_clip(entry, frame_index)
            yield SourceImage(name, stem, pixels, entry, clip, frame_index, time, raw_image)


def subsample_indices(total_count: int, max_count: int) -> list[int]:
    """Returns up to `max_count` evenly spaced indices below `total_count`, starting at 0."""
    count = min(max_count, total_count)
    return [index * total_count // count for index in range(count)]


def _split_into_clips(entry: Entry, numbered: bool) -> list[Clip]:
    """Returns the clips in one file or array of frames."""
    if entry.time_series is None:
        return [Clip(entry.name, entry.stem, [entry])]
    if not entry.time_series:
        return [Clip(entry.name, entry.stem, share_intensity_ranges([entry]))] if numbered else []
    return [
        Clip(f"{entry.name}/{label}", f"{entry.stem}/{label}", [entry], frame_indices)
        if label
        else Clip(entry.name, entry.stem, [entry])
        for frame_indices, label in entry.time_series
    ]


def _log_notices(entries: list[Entry]) -> None:
    for entry in entries:
        if entry.notice:
            log_message(f"{entry.name}: {entry.notice}.")
