"""The state that the earlier frames of a clip pass on to the next frame."""

import zlib
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from safetensors.numpy import load

from slotseg.core.record_log import pack_arrays
from slotseg.core.segmentation import Prediction, Segmentation
from slotseg.io.sources import SourceImage
from slotseg.tracking.key_frames import MaskPropagator
from slotseg.tracking.propagation import PropagatedMasks
from slotseg.tracking.tracker import Tracker

Memory = dict[str, np.ndarray]
"""The recurrent state that a model carries from one frame of a clip to the next."""


@dataclass
class ClipState:
    """The tracks, the model's recurrent state and the propagated masks of one clip."""

    tracker: Tracker = field(default_factory=Tracker)
    memory: Memory = field(default_factory=dict)
    propagator: MaskPropagator = field(default_factory=MaskPropagator)

    def track_frame(
        self, frame: SourceImage, prediction: Prediction, masks: PropagatedMasks | None = None
    ) -> Segmentation:
        """Assigns the objects of the next frame to tracks, and returns them under those ids.

        Args:
            frame: The frame.
            prediction: Its slots.
            masks: The same slots as `propagator` returned them, if masks are propagated.
        """
        time = None if frame.time is None else float(frame.time)
        track_ids = self.tracker.update_tracks(prediction, frame.pixels, time, masks)
        if masks:
            self.propagator.record_track_ids(track_ids)
        return prediction.to_segmentation(frame.name, track_ids, self.tracker.moved_ids)

    def to_bytes(self) -> bytes:
        """Serialises the state, without pickle."""
        parts = {
            "tracker": pack_arrays(self.tracker.state_dict()),
            "memory": pack_arrays(self.memory),
            "propagator": pack_arrays(self.propagator.state_dict()),
        }
        return zlib.compress(pack_arrays(parts), 1)

    @classmethod
    def from_bytes(cls, record: bytes) -> Self:
        """Restores the state from a `record` that `to_bytes` returned."""
        parts = {name: load(part.tobytes()) for name, part in load(zlib.decompress(record)).items()}
        propagator = MaskPropagator.from_state_dict(parts["propagator"])
        return cls(Tracker.from_state_dict(parts["tracker"]), parts["memory"], propagator)
