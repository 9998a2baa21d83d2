"""Reads the clips of fixed cameras, and pseudo-labels the objects that move in them."""

from itertools import batched
from typing import NamedTuple

import numpy as np

from slotseg.core.concurrency import map_in_threads
from slotseg.core.progress import track_progress
from slotseg.core.regions import find_object_windows
from slotseg.core.types import Labels, Pixels
from slotseg.io.images import compute_bounded_size, resize_image
from slotseg.io.sources import Source, subsample_indices
from slotseg.methods.instance.motion.background import (
    Background,
    Scene,
    estimate_background,
    stabilize_frame,
)
from slotseg.methods.instance.motion.blobs import label_moving_objects
from slotseg.methods.instance.motion.detector import OBJECT_SIZE

_MIN_CLIP_LENGTH = 20
_CHUNK_LENGTH = 600
_MAX_CHUNKS = 12
_MEDIAN_FRAME_COUNT = 25
_MAX_FRAME_PIXELS = 640 * 480
_MAX_TOTAL_PIXELS = 45_000_000
_BURST_LENGTH = 50
# The instance model finds larger objects in its global pass, and segments them better.
_MAX_RELATIVE_OBJECT_SIZE = 0.15
_SAME_SCENE_THRESHOLD = 0.004
_MIN_RELATIVE_AREA = 0.15
_STATIONARY_OCCUPANCY = 0.3


class LabelledFrame(NamedTuple):
    """A stabilised frame at its scene's working size, with its pseudo-labels."""

    scene_index: int
    pixels: Pixels
    labels: Labels


class Observation(NamedTuple):
    """One moving object in one frame."""

    frame_index: int
    label: int
    window: tuple[slice, ...]

    def crop_object(self, frames: list[LabelledFrame]) -> tuple[Pixels, np.ndarray]:
        """Returns the object's pixels and boolean mask within its box in `frames`."""
        frame = frames[self.frame_index]
        return frame.pixels[self.window], frame.labels[self.window] == self.label


class MotionDataset(NamedTuple):
    """The training data of the detector."""

    scenes: list[Scene]
    frames: list[LabelledFrame]
    observations: list[Observation]
    """Without objects that the frame's border truncates."""
    moving_camera_clips: list[str]
    """The names of the clips that were skipped because their camera moves."""


def read_motion_dataset(source: Source) -> MotionDataset:
    """Estimates the backgrounds of a bounded sample of `source`, and labels what moves there."""
    clips = dict(source.locate_clips())
    chunks = [
        (clip, chunk)
        for clip, positions in clips.items()
        if len(positions) >= _MIN_CLIP_LENGTH
        for chunk in np.array_split(positions, max(1, len(positions) // _CHUNK_LENGTH))
    ]
    chunks = [chunks[index] for index in subsample_indices(len(chunks), _MAX_CHUNKS)]
    scenes: list[Scene] = []
    frames: list[LabelledFrame] = []
    moving_camera_clips: dict[str, None] = {}
    for clip, positions in track_progress(chunks, "Labelling motion", len(chunks)):
        indices = subsample_indices(len(positions), _MEDIAN_FRAME_COUNT)
        sample = _read_frames(source, positions[indices].tolist())
        background = estimate_background(sample) if sample else None
        if background is None:
            moving_camera_clips[clip.name] = None
        working_size = _choose_working_size(background, sample) if background else None
        if background is None or working_size is None:
            continue
        scene_index = _find_scene(scenes, background)
        if scene_index == len(scenes):
            scenes.append(Scene(background, working_size))
        scene = scenes[scene_index]
        max_frames = _MAX_TOTAL_PIXELS // len(chunks) // int(np.prod(scene.working_size))
        burst_positions = _sample_bursts(positions.tolist(), max_frames)
        frames += _label_frames(source, burst_positions, scene, scene_index)
    observations = _list_observations(frames)
    return MotionDataset(scenes, frames, observations, list(moving_camera_clips))


def _read_frames(source: Source, positions: list[int]) -> list[Pixels]:
    frames: list[Pixels] = []
    for image in source.read(positions):
        if frames:
            size = frames[0].shape[:2]
        else:
            size = compute_bounded_size(image.pixels, _MAX_FRAME_PIXELS)
        frames.append(resize_image(image.pixels, *size))
    return frames


def _choose_working_size(background: Background, frames: list[Pixels]) -> tuple[int, int] | None:
    """Returns None if nothing moves, or only objects that are too large or too slow."""
    blobs = [
        background.subtract_from(stabilize_frame(frame, background.estimate_alignment(frame)))
        for frame in frames
    ]
    occupancy = np.mean([labels > 0 for labels in blobs], 0, np.float32)
    areas = np.sort(np.concatenate([np.bincount(labels.ravel())[1:] for labels in blobs]))
    if not len(areas) or 2 * occupancy[occupancy > _STATIONARY_OCCUPANCY].sum() > occupancy.sum():
        return None
    # The median is weighted by diameter: fragments dominate by count, and groups by area.
    diameters = np.sqrt(areas)
    typical_area = float(areas[np.searchsorted(diameters.cumsum(), diameters.sum() / 2)])
    pixel_count = background.pixels.size / 3
    if typical_area > _MAX_RELATIVE_OBJECT_SIZE**2 * pixel_count:
        return None
    return compute_bounded_size(background.pixels, int(pixel_count * OBJECT_SIZE**2 / typical_area))


def _find_scene(scenes: list[Scene], background: Background) -> int:
    """Returns the index of the scene that `background` shows, or `len(scenes)`."""
    for index, scene in enumerate(scenes):
        if scene.background.pixels.shape == background.pixels.shape:
            alignment = scene.background.estimate_alignment(background.pixels)
            if alignment.changed_fraction < _SAME_SCENE_THRESHOLD:
                return index
    return len(scenes)


def _sample_bursts(positions: list[int], max_frames: int) -> list[int]:
    """Returns evenly spaced runs of consecutive `positions`, about `max_frames` in all."""
    bursts = list(batched(positions, min(_BURST_LENGTH, max(max_frames, _MIN_CLIP_LENGTH))))
    indices = subsample_indices(len(bursts), max(1, max_frames // _BURST_LENGTH))
    return [position for index in indices for position in bursts[index]]


def _label_frames(
    source: Source, positions: list[int], scene: Scene, scene_index: int
) -> list[LabelledFrame]:
    def subtract_background(pixels: Pixels) -> LabelledFrame | None:
        if (match := scene.match_frame(pixels)) is None:
            return None
        frame = stabilize_frame(*match)
        return LabelledFrame(scene_index, frame, scene.working_background.subtract_from(frame))

    images = (image.pixels for image in source.read(positions))
    results = map_in_threads(subtract_background, images, lambda pixels: pixels.nbytes)
    frames = [frame for frame in results if frame is not None]
    # Frames are never upscaled, so objects may be smaller than OBJECT_SIZE.
    largest_areas = [np.bincount(frame.labels.ravel())[1:].max(initial=0) for frame in frames]
    min_area = _MIN_RELATIVE_AREA * min(OBJECT_SIZE**2, float(np.median(largest_areas or 0)))
    label_maps = label_moving_objects([frame.labels for frame in frames], min_area)
    return [frame._replace(labels=labels) for frame, labels in zip(frames, label_maps, strict=True)]


def _list_observations(frames: list[LabelledFrame]) -> list[Observation]:
    observations = []
    for index, frame in enumerate(frames):
        height, width = frame.labels.shape
        for label, window in find_object_windows(frame.labels).items():
            rows, columns = window
            if min(rows.start, columns.start) > 0 and rows.stop < height and columns.stop < width:
                observations.append(Observation(index, label, window))
    return observations
