"""The interface between the pipeline and every model that outputs masks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import groupby
from typing import Any

from torch import Tensor, nn

from slotseg.core.config import flatten_settings
from slotseg.core.distributed import processes
from slotseg.core.segmentation import Prediction, Segmentation
from slotseg.core.types import Images, Labels, Pixels
from slotseg.io.sources import Clip, SourceImage
from slotseg.methods.class_models import load_classifier, load_cluster_model
from slotseg.methods.clip_state import ClipState, Memory
from slotseg.methods.key_frame_schedule import propagate_from_key_frames
from slotseg.methods.model_digest import compute_model_digest
from slotseg.postprocess.class_assignment import ClassModel
from slotseg.runs.run import Run

Predictions = Iterator[tuple[SourceImage, Prediction]]
SampleLoader = Callable[[], list[tuple[Pixels, Labels]]]
"""Returns some of a job's images, each with its label map."""


class Segmenter(nn.Module, ABC):
    """A trained model that is loaded for inference.

    Attributes:
        run: The run that holds its weights.
        config: The run's settings, with the user's overrides.
        mask_type: The name of the mask that `predict` returns.
        input_size: The side of the square images that `forward` takes.
        is_recurrent: Whether the slots of a frame are initialised from the previous frame.
        moving_only: Whether the caller keeps only those objects of a clip that move.
        key_frame_interval: The model runs on every this many frames of a clip, and masks are
            propagated to the others. Above 1, `predict` must return the background as slot 0.
    """

    run: Run
    config: Any
    mask_type: str
    input_size: int
    is_recurrent = False
    moving_only = False
    key_frame_interval = 1

    @abstractmethod
    def forward(self, images: Images) -> dict[str, Tensor]:
        """Maps `images` (batch, 3, input_size, input_size) to masks and slots, traceably."""

    @abstractmethod
    def predict(self, images: Iterable[SourceImage], memory: Memory | None = None) -> Predictions:
        """Yields each image with its prediction, in order.

        Args:
            images: Images of any size.
            memory: If given, `images` are the next frames of one clip, and this is updated.
        """

    @abstractmethod
    def diagnose_results(self, load_samples: SampleLoader, object_count: int) -> list[str]:
        """Returns warnings that the masks may be wrong, each with a remedy.

        Args:
            load_samples: Gives some of the results.
            object_count: The number of objects in all results.
        """

    def predict_mask_types(
        self, images: Iterable[SourceImage], memory: Memory | None
    ) -> Iterator[tuple[Prediction, dict[str, Prediction]]]:
        """Yields the result of `predict`, with the image's own prediction of each mask type."""
        for _, prediction in self.predict(images):
            yield prediction, {self.mask_type: prediction}

    def refine_propagated_masks(self, pixels: Pixels, prediction: Prediction) -> Prediction:
        """Fits the masks of `prediction`, which come from an earlier frame, to `pixels`."""
        return prediction

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Everything that the masks depend on, by dotted key. Paths of weights are left out."""
        settings = flatten_settings(self.config.model_dump(mode="json"))
        settings = {key: value for key, value in settings.items() if not key.endswith(".weights")}
        return settings | {"model": compute_model_digest(self.run), "moving": self.moving_only}

    @cached_property
    def class_model(self) -> ClassModel | None:
        """The run's classifier, or else its clusters."""
        return load_classifier(self.run) or load_cluster_model(self.run)

    def segment(
        self,
        images: Iterable[SourceImage],
        get_clip_state: Callable[[Clip], ClipState] = lambda _: ClipState(),
    ) -> Iterator[tuple[SourceImage, Segmentation]]:
        """Yields each image with its segmentation, and tracks the objects of clips.

        Only the earlier frames of its own clip influence a result.

        Args:
            images: Images of any size. The frames of a clip are consecutive.
            get_clip_state: Returns the state that a clip continues from. That state is updated
                before each frame is yielded.
        """
        for clip, group in groupby(images, lambda image: image.clip):
            if clip:
                results = self._track_clip(clip, group, get_clip_state(clip))
            else:
                results = (
                    (image, prediction.resolve_background().to_segmentation(image.name))
                    for image, prediction in processes.map_sharded(self.predict, group)
                )
            for image, result in results:
                yield image, image.attach_provenance(result)

    def _track_clip(
        self, clip: Clip, frames: Iterable[SourceImage], state: ClipState
    ) -> Iterator[tuple[SourceImage, Segmentation]]:
        interval = 1 if clip.is_time_lapse else self.key_frame_interval
        if interval > 1:
            for frame, masks in propagate_from_key_frames(
                frames, state.propagator, interval, self.predict, self.refine_propagated_masks
            ):
                yield frame, state.track_frame(frame, masks.to_prediction(), masks)
            return
        if self.is_recurrent:
            predictions = self.predict(frames, memory=state.memory)
        else:
            predictions = processes.map_sharded(self.predict, frames)
        for frame, prediction in predictions:
            yield frame, state.track_frame(frame, prediction.resolve_background())
