"""Tracks the objects in frames that arrive one at a time."""

import math
from dataclasses import replace
from fractions import Fraction
from functools import partial
from numbers import Integral, Real
from typing import TYPE_CHECKING

import numpy as np

from slotseg.core.errors import SlotsegError, UnreadableError
from slotseg.core.hardware import initialize_thread_pool
from slotseg.core.segmentation import Segmentation, attach_classes
from slotseg.datasets.class_names import UNNAMED_CLASS
from slotseg.io.entries import SingleInput
from slotseg.io.sources import Clip, Source
from slotseg.methods.clip_state import ClipState
from slotseg.tracking.tracker import Tracker, TrackState

if TYPE_CHECKING:
    from slotseg.api.model import Model


class LiveTracker:
    """Tracks one stream in constant memory. Create it with `Model.tracker`.

    It can be pickled, and then continues with the same tracks.

    Args:
        model: Segments each frame.
        max_age: The number of consecutive frames without a detection after which a track ends.

    Raises:
        SlotsegError: If `max_age` is not a positive integer.
    """

    def __init__(self, model: "Model", max_age: int) -> None:
        if not isinstance(max_age, Integral) or max_age < 1:
            raise SlotsegError(f"max_age must be a whole number of frames from 1, not {max_age!r}.")
        self._model: Model = model
        self._state: ClipState = ClipState(Tracker(max_age))
        self._clip: Clip = Clip("live", "live", [])
        self._frame_count: int = 0

    @property
    def tracks(self) -> list[TrackState]:
        """The live tracks after the latest `update`, hidden ones included, in id order.

        With `moving`, only those that have moved are listed.
        """
        tracks = self._state.tracker.list_tracks()
        if self._model.segmenter.moving_only:
            return [track for track in tracks if track.has_moved]
        return tracks

    def update(self, frame: SingleInput, time: float | None = None) -> Segmentation:
        """Segments the next frame, and gives each object the id of its track.

        Args:
            frame: One image, in any form that a `Model` accepts.
            time: Its timestamp in seconds. It goes into the table, gives velocities in pixels a
                second, and ends the tracks at a long gap.

        Returns:
            The frame's objects. With `moving`, an object appears once it has moved.

        Raises:
            SlotsegError: If `frame` is not one readable image, or `time` is not a finite number.
        """
        if time is not None and not (isinstance(time, Real) and math.isfinite(time)):
            raise SlotsegError(f"time must be a finite number of seconds, not {time!r}.")
        initialize_thread_pool()
        source = Source(frame, on_error=_raise_error, options=self._model.options.read_options)
        if len(source) != 1:
            raise SlotsegError(f"frame holds {len(source)} images. Pass one frame at a time.")
        (image,) = source
        image = image._replace(
            clip=self._clip, time=None if time is None else Fraction(float(time))
        )
        segmenter = self._model.segmenter
        ((_, result),) = segmenter.segment([image], lambda _: self._state)
        if segmenter.moving_only:
            result = result.select_objects(self._state.tracker.moved_ids)
        frame_index = self._frame_count
        self._frame_count += 1
        return replace(
            result,
            name=f"{frame_index:06}",
            segments=attach_classes(result.segments, self._predict_classes(result)),
            load_image=partial(np.asarray, image.pixels),
            frame=frame_index,
        )

    def _predict_classes(self, result: Segmentation) -> list[tuple[int, str]]:
        """Uses only the run's stored classes, since fitted clusters would change every frame."""
        class_model = self._model.segmenter.class_model
        if class_model is None or not result.objects:
            return [(1, UNNAMED_CLASS)] * len(result.objects)
        embeddings = np.array([segment.vector for segment in result.objects])
        class_ids = class_model.predict_ids(embeddings).tolist()
        return [(class_id, class_model.names[class_id - 1]) for class_id in class_ids]


def _raise_error(name: str, error: UnreadableError) -> None:
    raise error
