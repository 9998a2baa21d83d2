"""Chooses one scale for a directory of still images, without labels."""

from collections.abc import Sequence

import numpy as np

from slotseg.core.config import Config
from slotseg.core.distributed import processes
from slotseg.core.progress import track_progress
from slotseg.methods.instance.config import InferenceConfig
from slotseg.methods.instance.model import InstanceModel
from slotseg.methods.instance.predictor import InstancePredictor, wrap_arrays
from slotseg.methods.training_data import TrainingData
from slotseg.runs.records import Record

_MIN_IMAGE_COUNT = 3
_MIN_AGREEING_FRACTION = 0.5
_MAX_DIAMETER_RATIO = 1.5


class ScaleChoice(Config):
    """What `discover` chose for a run in which it trained nothing."""

    diameter: float | None = None
    """The run's default of `scale.typical_diameter`. With None, each image has its own scale."""

    def format_summary(self) -> str:
        """Returns a sentence for the terminal and the report."""
        scale = "chooses a scale for each image"
        if self.diameter:
            scale = f"searches every image for objects of about {self.diameter:.0f} px"
        return f"Nothing was trained. The run has the shipped weights, and {scale}."


SCALE_CHOICE = Record("scale", ScaleChoice)


def estimate_shared_diameter(
    model: InstanceModel, config: InferenceConfig, data: TrainingData, max_images: int | None
) -> float | None:
    """Runs a global pass on up to `max_images` images, and returns `select_shared_diameter`.

    Args:
        model: A model that was loaded for inference.
        config: The settings of the passes.
        data: The unlabelled images.
        max_images: The size of the sample, or None for all images.
    """
    predictor = InstancePredictor(model, config)
    images = wrap_arrays(data.iterate_images(max_images))
    results = processes.map_sharded(predictor.estimate_diameters, images)
    results = track_progress(results, "Choosing the scale", data.count_images(max_images))
    return select_shared_diameter([diameter for _, diameter in results])


def select_shared_diameter(diameters: Sequence[float | None]) -> float | None:
    """Returns the median of `diameters` if at least half of all images agree with it, or None.

    Args:
        diameters: That of each image's small objects, or None if it needs no tiled pass.
    """
    known = np.array([diameter for diameter in diameters if diameter])
    if not len(known):
        return None
    median = float(np.median(known))
    agreeing_count = np.count_nonzero(abs(np.log(known / median)) <= np.log(_MAX_DIAMETER_RATIO))
    is_shared = agreeing_count >= max(_MIN_IMAGE_COUNT, _MIN_AGREEING_FRACTION * len(diameters))
    return median if is_shared else None
