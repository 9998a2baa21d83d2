"""`images/` or `videos/` beside `masks/`, with one label map for each image, slice or frame.

Splits are directories above such a pair, or directories inside both that are named like splits.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

from slotseg.core.errors import SlotsegError, UnreadableError
from slotseg.core.progress import log_message
from slotseg.core.types import Labels
from slotseg.datasets.base import Dataset, DatasetLoaders, Sample
from slotseg.datasets.binary_masks import is_binary, is_black_and_white, label_components
from slotseg.datasets.splits import group_by_split_directory
from slotseg.io.frames import (
    VIDEO_SUFFIXES,
    FrameCursor,
    count_frames,
    format_frame_name,
    match_frames,
)
from slotseg.io.images import IMAGE_SUFFIXES, read_label_map
from slotseg.io.listing import list_files, list_ground_truth_files
from slotseg.io.sources import subsample_indices

LABEL_MAP_SUFFIXES = frozenset({".bmp", ".gif", ".pgm", ".png", ".tif", ".tiff"})
"""Lossless formats only: JPEG would blend the ids."""
_INSPECTED_MASK_COUNT = 32


def find_splits(path: Path) -> DatasetLoaders:
    """Returns the splits of the image-and-mask or video-and-mask directories in `path`."""
    if not _is_directory_pair(path):
        roots = filter(_is_directory_pair, sorted(path.glob("*/")))
        return {root.name: partial(_load_split, root, None) for root in roots}
    media_directory = _get_media_directory(path)
    splits = group_by_split_directory(_list_media(path), lambda p: p.relative_to(media_directory))
    return {name: partial(_load_split, path, paths) for name, paths in splits.items()}


class _MaskReader:
    """Reads the masks of one split, and splits binary masks into connected components.

    A black-and-white mask is always binary. A mask with another single value may be an instance map
    with one object, so it is binary only if an evenly spaced sample of the split's masks all are.
    """

    def __init__(self, directory: Path, paths: Sequence[Path]) -> None:
        self._directory, self._paths = directory, paths
        self._has_logged = False

    @cached_property
    def is_binary_split(self) -> bool:
        for index in subsample_indices(len(self._paths), _INSPECTED_MASK_COUNT):
            try:
                if not is_binary(read_label_map(self._paths[index])):
                    return False
            except UnreadableError:
                # The sample that owns this mask reports it.
                continue
        return True

    def read_labels(self, path: Path, frame_index: int = 0) -> Labels:
        mask = read_label_map(path, frame_index)
        if not mask.any():
            return mask
        if not (is_black_and_white(mask) or (is_binary(mask) and self.is_binary_split)):
            return mask
        if not self._has_logged:
            self._has_logged = True
            log_message(
                f"{self._directory} has binary masks: each connected component is one object."
            )
        return label_components(mask)

    def has_track_ids(self, paths: Sequence[Path]) -> bool:
        """Components are numbered frame by frame, so only a lone one keeps its id."""
        if not self.is_binary_split:
            return True
        return all(self.read_labels(path).max() <= 1 for path in paths)


def _is_directory_pair(root: Path) -> bool:
    return _get_media_directory(root).is_dir() and any(list_ground_truth_files(root / "masks"))


def _get_media_directory(root: Path) -> Path:
    return root / "images" if (root / "images").is_dir() else root / "videos"


def _list_media(root: Path) -> list[Path]:
    directory = _get_media_directory(root)
    return list_files(directory, IMAGE_SUFFIXES if directory.name == "images" else VIDEO_SUFFIXES)


def _load_split(root: Path, paths: list[Path] | None) -> Dataset:
    load_media = _load_images if _get_media_directory(root).name == "images" else _load_videos
    dataset = load_media(root, _list_media(root) if paths is None else paths)
    questions = root / "questions.json"
    return dataset._replace(questions=questions if questions.is_file() else None)


def _load_images(root: Path, paths: list[Path]) -> Dataset:
    image_directory, mask_directory = root / "images", root / "masks"
    mask_paths = list_files(mask_directory, LABEL_MAP_SUFFIXES)
    masks_by_stem = {mask.relative_to(mask_directory).with_suffix(""): mask for mask in mask_paths}
    reader, cursor = _MaskReader(mask_directory, mask_paths), FrameCursor()
    samples, unlabelled = [], []
    for path in paths:
        name = path.relative_to(image_directory)
        mask_path = masks_by_stem.get(name) or masks_by_stem.get(name.with_suffix(""))
        slice_count = _count_slices(path)
        if mask_path and (mask_slice_count := _count_slices(mask_path)) != slice_count:
            raise SlotsegError(
                f"{path} has {slice_count} slices, and {mask_path} has {mask_slice_count}. Give "
                "each slice one label map."
            )
        mask_indices: Sequence[int] = range(slice_count)
        if mask_path and slice_count > 1:
            mask_indices = match_frames(path, mask_path)
        for index, mask_index in enumerate(mask_indices):
            expected_path = mask_path or mask_directory / name.with_suffix(".png")
            read_labels = partial(reader.read_labels, expected_path, mask_index)
            sample = Sample.from_file(path, image_directory, read_labels)
            if slice_count > 1:
                sample = sample._replace(
                    name=format_frame_name(sample.name, index),
                    read_image=partial(cursor.read, path, index),
                )
            if mask_path:
                samples.append(sample)
            else:
                unlabelled.append(sample._replace(is_annotated=False))
    if not samples:
        raise SlotsegError(
            f"No image in {paths[0].parent if paths else image_directory} has a mask in "
            f"{mask_directory}. Give each a PNG of the same name."
        )
    return Dataset(samples, unlabelled=unlabelled)


def _count_slices(path: Path) -> int:
    try:
        return count_frames(path) or 1
    except UnreadableError:
        # Training skips a corrupt file, and scoring reports it when it is decoded.
        return 1


def _load_videos(root: Path, paths: list[Path]) -> Dataset:
    masks_by_video = {}
    for path in paths:
        directory = root / "masks" / path.relative_to(root / "videos").with_suffix("")
        mask_paths = list_files(directory, LABEL_MAP_SUFFIXES) if directory.is_dir() else []
        if (frame_count := count_frames(path)) != len(mask_paths):
            raise SlotsegError(
                f"{path} has {frame_count} frames, and {directory} has {len(mask_paths)} masks. "
                "Give each frame one."
            )
        masks_by_video[path] = mask_paths
    all_masks = [mask_path for mask_paths in masks_by_video.values() for mask_path in mask_paths]
    reader, cursor, samples = _MaskReader(root / "masks", all_masks), FrameCursor(), []
    for path, mask_paths in masks_by_video.items():
        clip = path.relative_to(root / "videos").as_posix()
        for index, mask_path in enumerate(mask_paths):
            read_frame = partial(cursor.read, path, index)
            read_labels = partial(reader.read_labels, mask_path)
            name = format_frame_name(clip, index)
            samples.append(Sample(name, read_frame, read_labels, path, clip))
    return Dataset(samples, has_track_ids=reader.has_track_ids(all_masks))
