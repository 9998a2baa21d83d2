"""Assigns each object one id throughout a shot, keeping only the live tracks in memory.

A constant-velocity Kalman filter predicts each track's position, after compensating for camera
motion. Detections are assigned to tracks by position, size, color and embedding.
"""

from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import scipy

from slotseg.core.regions import find_windows
from slotseg.core.segmentation import BACKGROUND_LABEL, Prediction
from slotseg.core.types import Pixels, resize_labels
from slotseg.tracking import appearance
from slotseg.tracking.propagation import PropagatedMasks
from slotseg.tracking.registration import (
    KeyFrame,
    convert_to_pixel_coordinates,
    estimate_camera_motion,
    make_color_thumbnail,
)
from slotseg.tracking.shots import ShotHistory, measure_difference

MAX_AGE = 30
"""The default number of consecutive frames without a detection after which a track ends."""

# Standard deviations, in units of an object's size and of frames.
_POSITION_NOISE = 0.12
_ACCELERATION_NOISE = 0.04
_INITIAL_VELOCITY_NOISE = 0.5
_LOG_SIZE_NOISE = 0.3
# Gates, outside which a detection never joins a track.
_MAX_MAHALANOBIS_DISTANCE = 6.0
_MIN_COLOR_SIMILARITY = 0.55
_MIN_EMBEDDING_SIMILARITY = 0.65
# An assignment costs its negative log-likelihood, plus these weighted penalties.
_COLOR_WEIGHT = 40.0
_EMBEDDING_WEIGHT = 25.0
_TENTATIVE_PENALTY = 10.0
_MAX_COST = 26.0
# A track whose mask was propagated onto the detection gains this, within the embedding's gate.
_PROPAGATION_BONUS = 3.0
# A track with fewer hits is tentative.
_MIN_HITS = 20
_APPEARANCE_MOMENTUM = 0.93
_SIZE_MOMENTUM = 0.6
# A track has moved once its box has been displaced by this fraction of its size in enough frames.
_MIN_DISPLACEMENT = 0.6
_MIN_DISPLACED_FRAMES = 3
# In pixels: outlines are this inaccurate, however small the object.
_MIN_SCALE = 4
_SCORE_BATCH_SIZE = 256


class TrackState(NamedTuple):
    """One live track after the latest frame.

    Attributes:
        id: The object's id in the label maps.
        box: The filter's estimate of left, top, width and height in pixels. While the object is
            hidden, it is extrapolated.
        velocity: (x, y) in pixels a frame, relative to the scene: camera motion is removed.
        velocity_per_second: The same in pixels a second, or None if the frames have no times.
        age: The number of frames since the track began, which is 0 in its first frame.
        hidden_frames: The number of frames since the object was last detected.
        has_moved: Whether the object has left its first position in the scene.
    """

    id: int
    box: tuple[float, float, float, float]
    velocity: tuple[float, float]
    velocity_per_second: tuple[float, float] | None
    age: int
    hidden_frames: int
    has_moved: bool

    @property
    def is_hidden(self) -> bool:
        """Whether the object was not detected in the latest frame."""
        return self.hidden_frames > 0


class _Detections(NamedTuple):
    """One row for each object of a frame. Lengths are (x, y) in pixels."""

    centers: np.ndarray
    sizes: np.ndarray
    histograms: np.ndarray
    embeddings: np.ndarray


class _Tracks(NamedTuple):
    """One row for each live track. The first four fields are estimates of `_Detections`'."""

    centers: np.ndarray
    sizes: np.ndarray
    histograms: np.ndarray
    embeddings: np.ndarray
    ids: np.ndarray
    velocities: np.ndarray
    covariances: np.ndarray
    """Shape (tracks, 2, 2): of position and velocity, the same along both axes."""
    initial_corners: np.ndarray
    """Shape (tracks, 2, 2): the first box, moved with the camera since."""
    ages: np.ndarray
    hit_counts: np.ndarray
    miss_counts: np.ndarray
    """Consecutive frames without a detection."""
    displaced_counts: np.ndarray
    """Frames in which the box was far from `initial_corners`."""


class Tracker:
    """Tracks the objects of one clip. Ids count from 1, and are never reused."""

    def __init__(self, max_age: int = MAX_AGE) -> None:
        """Starts a clip. A track ends after `max_age` consecutive frames without a detection."""
        self._max_age = max_age
        self._last_id = 0
        self._tracks: _Tracks | None = None
        self._key_frame: KeyFrame | None = None
        self._history: ShotHistory | None = None

    @property
    def moved_ids(self) -> set[int]:
        """The ids of the live tracks that have left their first position in the scene."""
        if self._tracks is None:
            return set()
        has_moved = self._tracks.displaced_counts >= _MIN_DISPLACED_FRAMES
        return set(self._tracks.ids[has_moved].tolist())

    def list_tracks(self) -> list[TrackState]:
        """Returns the state of each live track, hidden ones included, in id order."""
        if self._tracks is None or self._history is None:
            return []
        tracks, interval, moved_ids = self._tracks, self._history.frame_interval, self.moved_ids
        boxes = np.hstack([tracks.centers - tracks.sizes / 2, tracks.sizes])
        states = []
        for row, track_id in enumerate(tracks.ids.tolist()):
            left, top, width, height = boxes[row].tolist()
            x_speed, y_speed = tracks.velocities[row].tolist()
            state = TrackState(
                id=track_id,
                box=(left, top, width, height),
                velocity=(x_speed, y_speed),
                velocity_per_second=(x_speed / interval, y_speed / interval) if interval else None,
                age=int(tracks.ages[row]),
                hidden_frames=int(tracks.miss_counts[row]),
                has_moved=track_id in moved_ids,
            )
            states.append(state)
        return states

    def state_dict(self) -> dict[str, np.ndarray]:
        """Returns the arrays from which `from_state_dict` continues the clip."""
        state = {"last_id": np.array([self._last_id]), "max_age": np.array([self._max_age])}
        tables = {"tracks": self._tracks, "key_frame": self._key_frame, "history": self._history}
        for prefix, table in tables.items():
            if table is not None:
                state |= {f"{prefix}.{name}": array for name, array in table._asdict().items()}
        return state

    @classmethod
    def from_state_dict(cls, state: dict[str, np.ndarray]) -> Self:
        """Returns a tracker that continues from a copy of `state`."""

        def restore_table(prefix: str, table_type: Any) -> Any:
            keys = [f"{prefix}.{name}" for name in table_type._fields]
            return table_type(*(state[key].copy() for key in keys)) if keys[0] in state else None

        tracker = cls(int(state["max_age"][0]))
        tracker._last_id = int(state["last_id"][0])
        tracker._tracks = restore_table("tracks", _Tracks)
        tracker._key_frame = restore_table("key_frame", KeyFrame)
        tracker._history = restore_table("history", ShotHistory)
        return tracker

    def update_tracks(
        self,
        prediction: Prediction,
        pixels: Pixels,
        time: float | None = None,
        masks: PropagatedMasks | None = None,
    ) -> dict[int, int]:
        """Assigns the objects of the next frame to tracks.

        All tracks end at a scene cut, at a change of frame size, and at a gap in time of
        `max_age` frames.

        Args:
            prediction: The frame's slots.
            pixels: The frame, as uint8 of shape (height, width, 3).
            time: Its timestamp in seconds.
            masks: The same slots with their motion and earlier ids, if masks are propagated.

        Returns:
            The id of each non-empty slot. The background has 0, and new ids go to the largest
            objects first.
        """
        slots = prediction.sort_slots_by_area()
        object_slots = slots[slots != prediction.background]
        detections = _describe_objects(prediction, pixels, object_slots)
        camera_motion = self._observe_frame(prediction, pixels, time, masks)
        if self._tracks is None or camera_motion is None:
            tracks = _start_tracks(_select_rows(detections, slice(0)), np.zeros(0, np.int64))
        else:
            tracks = self._tracks
            _predict_tracks(tracks, camera_motion)
        expected_ids = masks.track_ids[object_slots] if masks else np.zeros_like(object_slots)
        detection_rows, track_rows = _match_detections(detections, tracks, expected_ids)
        _correct_tracks(tracks, track_rows, _select_rows(detections, detection_rows))
        ids = np.zeros(len(object_slots), np.int64)
        ids[detection_rows] = tracks.ids[track_rows]
        is_new = ids == 0
        ids[is_new] = self._last_id + 1 + np.arange(is_new.sum())
        self._last_id += int(is_new.sum())

        frame_size = pixels.shape[1::-1]
        is_inside = (np.abs(2 * tracks.centers - frame_size) - tracks.sizes < frame_size).all(1)
        surviving_tracks = _select_rows(tracks, is_inside & (tracks.miss_counts < self._max_age))
        new_tracks = _start_tracks(_select_rows(detections, is_new), ids[is_new])
        self._tracks = _Tracks(*map(np.concatenate, zip(surviving_tracks, new_tracks, strict=True)))
        slot_ids = dict.fromkeys(slots.tolist(), BACKGROUND_LABEL)
        return slot_ids | dict(zip(object_slots.tolist(), ids.tolist(), strict=True))

    def _observe_frame(
        self,
        prediction: Prediction,
        pixels: Pixels,
        time: float | None,
        masks: PropagatedMasks | None,
    ) -> np.ndarray | None:
        """Returns the camera's 3 x 3 transform in pixels, or None if the frame starts a shot."""
        height, width = frame_shape = pixels.shape[:2]
        thumbnail = make_color_thumbnail(pixels)
        get_object_mask = partial(_compute_object_mask, prediction)
        history = self._history
        if history is None or tuple(history.frame_shape) != frame_shape:
            self._history = ShotHistory.from_first_frame(frame_shape, thumbnail, time)
        else:
            shift = 2 * masks.velocities[0] / (width, height) if masks else None
            motion, key_frame = estimate_camera_motion(
                self._key_frame, thumbnail, get_object_mask, shift
            )
            difference = measure_difference(history.thumbnail, thumbnail, motion)
            self._history = history.append_frame(thumbnail, difference, motion, time)
            is_gap = history.count_dropped_frames(time) >= self._max_age
            if not is_gap and not history.is_cut(difference):
                self._key_frame = key_frame
                return convert_to_pixel_coordinates(motion, height, width)
        _, self._key_frame = estimate_camera_motion(None, thumbnail, get_object_mask)
        return None


def _compute_object_mask(prediction: Prediction, shape: tuple[int, ...]) -> np.ndarray:
    if prediction.background is None:
        return np.zeros(shape, bool)
    return resize_labels(prediction.slot_map, *shape) != prediction.background


def _describe_objects(prediction: Prediction, pixels: Pixels, slots: np.ndarray) -> _Detections:
    windows = find_windows(prediction.slot_map)
    corners = np.empty((len(slots), 2, 2))
    histograms = np.empty((len(slots), appearance.HISTOGRAM_SIZE), np.float32)
    for row, slot in enumerate(slots.tolist()):
        rows, columns = window = windows[slot]
        corners[row] = (columns.start, rows.start), (columns.stop, rows.stop)
        mask = prediction.slot_map[window] == slot
        histograms[row] = appearance.compute_color_histogram(pixels[window], mask)
    return _Detections(
        centers=corners.mean(1),
        sizes=corners[:, 1] - corners[:, 0],
        histograms=histograms,
        embeddings=prediction.vectors[slots].astype(np.float32),
    )


def _start_tracks(detections: _Detections, ids: np.ndarray) -> _Tracks:
    track_count = len(ids)
    covariance = np.diag([_POSITION_NOISE**2, _INITIAL_VELOCITY_NOISE**2])
    return _Tracks(
        *detections,
        ids=ids,
        velocities=np.zeros((track_count, 2)),
        covariances=np.tile(covariance, (track_count, 1, 1)),
        initial_corners=_compute_corners(detections),
        ages=np.zeros(track_count, np.int64),
        hit_counts=np.ones(track_count, np.int64),
        miss_counts=np.zeros(track_count, np.int64),
        displaced_counts=np.zeros(track_count, np.int64),
    )


def _predict_tracks(tracks: _Tracks, camera_motion: np.ndarray) -> None:
    """Advances the Kalman filters by one frame, in place."""
    for points in tracks.centers, tracks.initial_corners:
        points[:] = points @ camera_motion[:2, :2].T + camera_motion[:2, 2]
    tracks.centers[:] += tracks.velocities
    transition = np.array([[1, 1], [0, 1]])
    acceleration = _ACCELERATION_NOISE * np.array([0.5, 1])
    process_noise = np.outer(acceleration, acceleration)
    tracks.covariances[:] = transition @ tracks.covariances @ transition.T + process_noise
    tracks.ages[:] += 1
    tracks.miss_counts[:] += 1


def _correct_tracks(tracks: _Tracks, rows: np.ndarray, detections: _Detections) -> None:
    """Updates the tracks at `rows` with their detections, in place."""
    scales = _compute_scales(tracks.sizes[rows])
    covariances = tracks.covariances[rows]
    # A box whose size changes is truncated or merged, so its center is less reliable.
    size_changes = np.abs(detections.sizes - tracks.sizes[rows]).max(1) / scales
    measurement_noise = _POSITION_NOISE**2 + (size_changes / 2) ** 2
    gains = covariances[:, 0] / (covariances[:, 0, :1] + measurement_noise[:, None])
    innovations = detections.centers - tracks.centers[rows]
    tracks.centers[rows] += gains[:, :1] * innovations
    tracks.velocities[rows] += gains[:, 1:] * innovations
    tracks.covariances[rows] -= gains[:, :, None] * covariances[:, :1]
    tracks.hit_counts[rows] += 1
    tracks.miss_counts[rows] = 0
    for averages, values, momentum in (
        (tracks.sizes, detections.sizes, _SIZE_MOMENTUM),
        (tracks.histograms, detections.histograms, _APPEARANCE_MOMENTUM),
        (tracks.embeddings, detections.embeddings, _APPEARANCE_MOMENTUM),
    ):
        # A young track takes the plain mean of its detections.
        rates = np.maximum(1 / tracks.hit_counts[rows, None], 1 - momentum)
        averages[rows] += rates * (values - averages[rows])
    # An occlusion shifts one edge of a box, whereas motion shifts both.
    shifts = _compute_corners(detections) - tracks.initial_corners[rows]
    displacements = np.maximum(shifts.min(1), -shifts.max(1)).max(1)
    tracks.displaced_counts[rows] += displacements > _MIN_DISPLACEMENT * scales


def _match_detections(
    detections: _Detections, tracks: _Tracks, expected_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows of the matched detections, and those of their tracks."""
    scores = np.empty((len(detections.centers), len(tracks.ids)), np.float32)
    for start in range(0, len(scores), _SCORE_BATCH_SIZE):
        batch = slice(start, start + _SCORE_BATCH_SIZE)
        scores[batch] = _score_pairs(_select_rows(detections, batch), tracks, expected_ids[batch])
    rows, columns = scipy.optimize.linear_sum_assignment(scores, maximize=True)
    is_match = scores[rows, columns] > 0
    return rows[is_match], columns[is_match]


def _score_pairs(detections: _Detections, tracks: _Tracks, expected_ids: np.ndarray) -> np.ndarray:
    """Returns scores of shape (detections, tracks), which are 0 where a pair cannot match."""
    variances = tracks.covariances[:, 0, 0] + _POSITION_NOISE**2
    # A part of an object may lie anywhere within the whole.
    tolerances = np.abs(detections.sizes[:, None] - tracks.sizes) / 2
    offsets = (np.abs(detections.centers[:, None] - tracks.centers) - tolerances).clip(0)
    squared_distances = np.square(offsets).sum(2) / (variances * _compute_scales(tracks.sizes) ** 2)
    size_costs = np.abs(np.log(detections.sizes[:, None] / tracks.sizes)).sum(2) / _LOG_SIZE_NOISE
    color_similarities = appearance.compute_histogram_similarity(
        detections.histograms, tracks.histograms
    )
    embedding_norms = np.linalg.norm(tracks.embeddings, axis=1).clip(1e-8)
    embedding_similarities = detections.embeddings @ tracks.embeddings.T / embedding_norms
    costs = squared_distances / 2 + np.log(variances / _POSITION_NOISE**2) + size_costs
    costs += _COLOR_WEIGHT * (1 - color_similarities)
    costs += _EMBEDDING_WEIGHT * (1 - embedding_similarities)
    costs += _TENTATIVE_PENALTY * (1 - tracks.hit_counts / _MIN_HITS).clip(0)
    is_within_gates = (squared_distances < _MAX_MAHALANOBIS_DISTANCE**2) & (
        color_similarities > _MIN_COLOR_SIMILARITY
    )
    scores = np.where(is_within_gates, _MAX_COST - costs, 0).clip(0)
    scores += _PROPAGATION_BONUS * (expected_ids[:, None] == tracks.ids)
    return scores * (embedding_similarities > _MIN_EMBEDDING_SIMILARITY)


def _compute_corners(detections: _Detections) -> np.ndarray:
    """Returns the top left and bottom right corners, of shape (detections, 2, 2)."""
    half_sizes = detections.sizes / 2
    return np.stack([detections.centers - half_sizes, detections.centers + half_sizes], 1)


def _compute_scales(sizes: np.ndarray) -> np.ndarray:
    """Returns the length that each box's errors are proportional to."""
    return np.sqrt(sizes.prod(1) + _MIN_SCALE**2)


def _select_rows[Table: (_Detections, _Tracks)](table: Table, rows: np.ndarray | slice) -> Table:
    return type(table)(*(column[rows] for column in table))
