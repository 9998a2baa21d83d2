"""Lists what an input holds: still images and files of frames, each under a unique name."""

import os
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, count, groupby
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from slotseg.core.errors import SlotsegError, UnreadableError
from slotseg.core.progress import log_skipped
from slotseg.core.types import Pixels
from slotseg.io.bit_depth import select_calibration_frames
from slotseg.io.cache import hash_array, hash_value
from slotseg.io.decoding import guard_decoding
from slotseg.io.frames import VIDEO_SUFFIXES, create_file_reader, probe_file
from slotseg.io.images import IMAGE_SUFFIXES, create_image_reader
from slotseg.io.listing import (
    compute_unique_prefixes,
    normalize_name,
    parse_sequence_name,
    require_path,
    scan_directory,
)
from slotseg.io.packed import hash_file_stats
from slotseg.io.pillow_decoder import load_raw_image
from slotseg.io.raw_image import RawImage, wrap_array
from slotseg.io.reader import (
    CorruptFrameHandler,
    Frame,
    FrameReader,
    LazyFrame,
    ReadOptions,
    SharedRanges,
)
from slotseg.io.tiff import TimeSeries

SingleInput = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor | bytes
Inputs = SingleInput | Iterable[Any] | torch.utils.data.Dataset[Any]
ErrorHandler = Callable[[str, UnreadableError], None]
"""Is called with the name of each unreadable input, and its error."""

_MAX_FILE_NAME_BYTES = 255
# Enough for a duplicate's number and a suffix.
_RESERVED_NAME_BYTES = 16


class Entry(NamedTuple):
    """One still image, or one file or array of frames."""

    name: str
    """The path below the input directory."""
    read: Callable[[Collection[int], CorruptFrameHandler | None], Iterator[Frame]]
    """Yields the frames with the given indices. A corrupt one raises unless there is a handler."""
    path: Path | None = None
    frame_count: int | None = None
    """None for a still image."""
    stem: str = ""
    """A relative path without suffix that no other entry of the input has."""
    time_series: tuple[TimeSeries, ...] | None = None
    """For a TIFF stack, the runs of frames along a time axis. The frames of other files all are."""
    notice: str | None = None
    """What the user should know about how it is read."""

    @classmethod
    def from_reader(
        cls, name: str, read_pixels: Callable[[], Pixels], path: Path | None = None
    ) -> "Entry":
        """Returns a still image that `read_pixels` decodes to uint8 of shape (height, width, 3)."""
        return cls(name, partial(_yield_single_frame, read_pixels), path)

    @property
    def options(self) -> ReadOptions:
        """The channels and the pixel size with which it is read."""
        return self.read.options if isinstance(self.read, FrameReader) else ReadOptions()

    def read_pixels(self, frame_index: int = 0) -> Pixels:
        """Returns one frame, as uint8 of shape (height, width, 3).

        Raises:
            UnreadableError: If that frame is corrupt or missing.
        """
        for frame in self.read({frame_index}, lambda _: None):
            return frame.pixels
        raise UnreadableError(self.name, f"it has no frame {frame_index}")

    def compute_digest(self) -> str:
        """Returns a digest that changes whenever the content does. A file is not read for it."""
        if self.path:
            is_shared = isinstance(self.read, FrameReader) and self.read.shared_ranges is not None
            return hash_file_stats([self.path], self.name, is_shared, self.options.channels)
        digests = []
        for frame in self.read(range(self.frame_count or 1), None):
            digests.append(hash_array(frame.pixels))
            # Different values can give the same pixels, and are measured differently.
            if frame.raw_image and frame.raw_image.values is not frame.pixels:
                digests.append(hash_value(frame.raw_image.values))
        return hash_value(digests)

    def apply_options(self, options: ReadOptions) -> "Entry":
        """Returns the entry with a user's choice of channels and pixel size."""
        if not isinstance(self.read, FrameReader):
            return self
        return self._replace(read=replace(self.read, options=options))


FileReaders = Mapping[str, Callable[[str, Path], list[Entry]]]
"""For each further suffix, a function from a file's name and path to its entries."""


class _InputFile(NamedTuple):
    name: str
    path: Path
    directory: Path
    """What `name` is relative to."""
    ignore_reason: str | None = None


def log_ignored_files(reasons: dict[str, str]) -> None:
    """Logs one line for each distinct reason in a mapping from file names to reasons."""
    names_by_reason = defaultdict(list)
    for name, reason in reasons.items():
        names_by_reason[reason].append(name)
    for reason, (first_name, *other_names) in names_by_reason.items():
        if other_names:
            log_skipped(f"{first_name} (and {len(other_names):,} more like it)", reason)
        else:
            log_skipped(first_name, reason)


def is_single_image(inputs: object) -> bool:
    """Returns whether `inputs` is one still image in memory."""
    if isinstance(inputs, np.ndarray | Tensor):
        return inputs.ndim < 4
    return isinstance(inputs, Image.Image | bytes | bytearray | memoryview)


def list_entries(
    inputs: Inputs,
    on_error: ErrorHandler,
    readers: FileReaders,
    numbered: bool = False,
    on_ignored: Callable[[dict[str, str]], None] = log_ignored_files,
) -> list[Entry]:
    """Lists the entries of `inputs` in order. Files are probed, and arrays are copied.

    Args:
        inputs: Paths, images, arrays, tensors, file contents, or an iterable or dataset of them.
        on_error: Is called for each unreadable input, which is left out.
        readers: Open files with further suffixes.
        numbered: Whether numbered still images will be grouped into clips.
        on_ignored: Is called once, with the reason for each file in a directory that is no input.

    Raises:
        SlotsegError: If a path does not exist, or there is no input.
    """
    suffixes = IMAGE_SUFFIXES | VIDEO_SUFFIXES | set(readers)
    items: list[Entry | _InputFile] = []
    for index, item in enumerate(_iterate_inputs(inputs)):
        name = f"{index:06}"
        try:
            if isinstance(item, str | os.PathLike):
                items += _list_input_files(require_path(item), suffixes)
            else:
                items.append(_wrap_in_memory(name, item))
        except UnreadableError as error:
            on_error(name, error)
    prefixes = _compute_prefixes([item for item in items if isinstance(item, _InputFile)], numbered)
    entries = []
    ignore_reasons = {}
    for item in items:
        if isinstance(item, Entry):
            entries.append(item)
            continue
        name = prefixes.get(item.directory, "") + item.name
        if item.ignore_reason:
            ignore_reasons[name] = item.ignore_reason
            continue
        try:
            entries += readers.get(item.path.suffix.lower(), _open_file)(name, item.path)
        except UnreadableError as error:
            on_error(name, error)
    on_ignored(ignore_reasons)
    stems = _assign_unique_stems([entry.name for entry in entries])
    return [entry._replace(stem=stem) for entry, stem in zip(entries, stems, strict=True)]


def share_intensity_ranges(entries: list[Entry]) -> list[Entry]:
    """Returns the entries of one clip with common intensity ranges, so that it does not flicker."""
    frame_count = sum(entry.frame_count or 1 for entry in entries)
    samples = [
        (entry.read, indices)
        for entry, indices in group_frames_by_entry(entries, select_calibration_frames(frame_count))
        if isinstance(entry.read, FrameReader)
    ]
    shared_ranges = SharedRanges(samples)
    return [
        entry._replace(read=replace(entry.read, shared_ranges=shared_ranges))
        if isinstance(entry.read, FrameReader)
        else entry
        for entry in entries
    ]


def group_frames_by_entry(
    entries: list[Entry], indices: Iterable[int]
) -> Iterator[tuple[Entry, set[int]]]:
    """Converts increasing indices into all frames of `entries` to indices within each entry."""
    starts = [0, *accumulate(entry.frame_count or 1 for entry in entries)]
    for entry_index, group in groupby(indices, lambda index: bisect(starts, index) - 1):
        yield entries[entry_index], {index - starts[entry_index] for index in group}


def _iterate_inputs(inputs: Any) -> Iterator[Any]:
    """Yields one input at a time, since a generator may refill the same buffer."""
    items: Iterable[Any] = [inputs]
    if isinstance(inputs, torch.utils.data.IterableDataset):
        items = map(_drop_targets, inputs)
    elif isinstance(inputs, torch.utils.data.DataLoader):
        items = chain.from_iterable(map(_drop_targets, inputs))
    elif isinstance(inputs, torch.utils.data.Dataset):
        items = _iterate_dataset(inputs)
    elif isinstance(inputs, np.ndarray | Tensor) and inputs.ndim == 4:
        items = iter(inputs)
    elif isinstance(inputs, Iterable) and not (isinstance(inputs, str) or is_single_image(inputs)):
        items = inputs
    is_empty = True
    for item in items:
        is_empty = False
        yield item
    if is_empty:
        raise SlotsegError("No images were given. Pass at least one.")


def _iterate_dataset(dataset: Any) -> Iterator[Any]:
    """Yields images as lazy entries. Clips are read at once, since their lengths are needed."""
    indices = range(len(dataset))
    if indices and not is_single_image(_drop_targets(dataset[0])):
        yield from (_drop_targets(dataset[index]) for index in indices)
        return
    for index in indices:
        name = f"{index:06}"
        yield Entry(name, FrameReader(name, partial(_decode_dataset_image, dataset, index)))


def _decode_dataset_image(dataset: Any, index: int) -> Generator[LazyFrame]:
    reader = _wrap_in_memory(f"{index:06}", _drop_targets(dataset[index])).read
    assert isinstance(reader, FrameReader)
    # Not a generator itself, so that the dataset's own exceptions are not taken for corrupt data.
    return reader.decode()


def _drop_targets(example: Any) -> Any:
    if isinstance(example, Mapping):
        return example.get("image", example)
    return example[0] if isinstance(example, tuple | list) else example


def _open_file(name: str, path: Path) -> list[Entry]:
    layout = probe_file(path)
    reader = (
        create_file_reader(path) if layout.frame_count else create_image_reader(path, str(path))
    )
    entry = Entry(name, reader, path, layout.frame_count)
    return [entry._replace(time_series=layout.time_series, notice=layout.notice)]


def _wrap_in_memory(name: str, item: Any) -> Entry:
    """Returns an entry that later changes to `item` do not affect."""
    if isinstance(item, Entry):
        return item
    if isinstance(item, bytes | bytearray | memoryview):
        return Entry(name, create_image_reader(bytes(item), name))
    if isinstance(item, Image.Image):
        with guard_decoding(getattr(item, "filename", "") or "The image"):
            image = load_raw_image(item)
        return Entry(name, FrameReader(name, partial(_decode_raw_image, image)))
    values = _copy_channels_last(item)
    if values.ndim == 4:
        reader = FrameReader(name, partial(_decode_arrays, values))
        return Entry(name, reader, frame_count=len(values))
    return Entry(name, FrameReader(name, partial(_decode_arrays, values[None])))


def _copy_channels_last(item: object) -> np.ndarray:
    if isinstance(item, np.ndarray):
        return item if isinstance(item, np.memmap) else item.copy()
    if not isinstance(item, Tensor):
        raise SlotsegError(
            f"An input of type {type(item).__name__} is not an image. Pass paths, PIL images, "
            "arrays, tensors or the bytes of a file."
        )
    tensor = item.detach().cpu()
    if tensor.is_floating_point():
        tensor = tensor.float()
    if tensor.ndim > 2 and tensor.shape[-3] in (1, 3, 4):
        tensor = tensor.movedim(-3, -1)
    return tensor.numpy().copy()


def _decode_raw_image(image: RawImage) -> Generator[LazyFrame]:
    yield LazyFrame(lambda: image)


def _decode_arrays(frames: np.ndarray) -> Generator[LazyFrame]:
    for frame in frames:
        yield LazyFrame(partial(wrap_array, frame), get_stack=partial(range, len(frames)))


def _yield_single_frame(read_pixels: Callable[[], Pixels], *_: object) -> Iterator[Frame]:
    yield Frame(0, read_pixels(), None)


def _list_input_files(path: Path, suffixes: Container[str]) -> list[_InputFile]:
    if not path.is_dir():
        return [_InputFile(path.name, path, path.parent)]
    files = scan_directory(path, suffixes)
    if all(ignore_reason for _, ignore_reason in files):
        raise SlotsegError(
            f"{path} holds no images or videos. Pass a directory with files such as JPEG, PNG or "
            "MP4."
        )
    return [
        _InputFile(file.relative_to(path).as_posix(), file, path, ignore_reason)
        for file, ignore_reason in files
    ]


def _compute_prefixes(files: list[_InputFile], numbered: bool) -> dict[Path, str]:
    """Returns a name prefix for each input directory, if names from different ones collide."""
    directories_by_name = defaultdict(set)
    for file in files:
        name = file.name
        if not file.ignore_reason:
            sequence_name = parse_sequence_name(name) if numbered else None
            name = sequence_name or str(PurePosixPath(name).with_suffix(""))
        directories_by_name[normalize_name(name)].add(file.directory)
    if all(len(directories) == 1 for directories in directories_by_name.values()):
        return {}
    return compute_unique_prefixes({file.directory for file in files})


def _assign_unique_stems(names: list[str]) -> list[str]:
    """Drops each name's suffix, unless two would then collide on a case-insensitive disk."""
    stems = [str(PurePosixPath(name).with_suffix("")) for name in names]
    use_counts = Counter(map(normalize_name, stems))
    use_counts.update(
        {normalize_name(str(parent)) for stem in stems for parent in PurePosixPath(stem).parents}
    )
    taken_stems = set(use_counts)
    for index, name in enumerate(names):
        if use_counts[normalize_name(stems[index])] == 1:
            continue
        name_bytes = len(os.fsencode(PurePosixPath(name).name))
        has_capacity = name_bytes + _RESERVED_NAME_BYTES <= _MAX_FILE_NAME_BYTES
        base = name if has_capacity else name[:-_RESERVED_NAME_BYTES]
        candidates = chain([base], (f"{base}-{number}" for number in count(2)))
        stems[index] = next(stem for stem in candidates if normalize_name(stem) not in taken_stems)
        taken_stems.add(normalize_name(stems[index]))
    return stems
