"""A run of the instance model, as the pipeline sees it."""

from collections.abc import Iterable, Sequence

import torch.nn.functional as F
from torch import Tensor

from slotseg.core.errors import format_option
from slotseg.core.hardware import Hardware
from slotseg.core.segmentation import Prediction
from slotseg.core.types import Images, Pixels
from slotseg.io.sources import SourceImage
from slotseg.methods.class_models import load_classifier
from slotseg.methods.clip_state import Memory
from slotseg.methods.instance.config import ExampleObject, InstanceConfig
from slotseg.methods.instance.model import InstanceModel
from slotseg.methods.instance.predictor import InstancePredictor, wrap_arrays
from slotseg.methods.instance.prompts import EncodedImage
from slotseg.methods.instance.refiner.inference import refine_prediction
from slotseg.methods.instance.refiner.static_masks import refine_slot_logits
from slotseg.methods.segmenter import Predictions, SampleLoader, Segmenter
from slotseg.runs.run import Run

_EXPORTED_SLOT_COUNT = 24


class InstanceSegmenter(Segmenter):
    """Segments images with a run's weights, and drops objects of none of the run's classes.

    Args:
        run: The trained run.
        config: Its settings, with any changes to the inference.
        hardware: The device and precision.
    """

    mask_type = "instance"

    def __init__(self, run: Run, config: InstanceConfig, hardware: Hardware) -> None:
        super().__init__()
        self.run = run
        self.config = config
        self.classifier = load_classifier(run)
        self.model = InstanceModel.from_run(run, config.model, hardware)
        self.predictor = InstancePredictor(self.model, config.inference)
        self.input_size = self.predictor.compute_view_sizes(1, 1)[-1][0]
        grouping = config.inference.grouping
        # Propagation would give neither a fixed count of objects nor overlapping proposals.
        if not (grouping.slots or grouping.outputs_alternatives):
            self.key_frame_interval = config.inference.key_frame_interval

    def forward(self, images: Images) -> dict[str, Tensor]:
        """Runs the global pass and the refiner with static shapes, for export.

        Args:
            images: Square images of shape (batch, 3, size, size).

        Returns:
            `masks` (batch, slots, size, size), which sum to 1 over the slots; the embeddings as
            `slots` (batch, slots, channels); and `confidences` (batch, slots). Without a fixed
            slot count, also what decides on tiles, for each patch (batch, rows, columns):
            `small_probabilities`, and those objects' `diameters` in patches.
        """
        grouping = self.config.inference.grouping
        views = [
            F.interpolate(images.float(), size, mode="bilinear")
            for size in self.predictor.compute_view_sizes(1, 1)
        ]
        mirror_flags = [view.is_mirrored for view in self.predictor.views]
        slots = self.model(views, mirror_flags, grouping, grouping.slots or _EXPORTED_SLOT_COUNT)
        logits = F.interpolate(slots.logits, images.shape[2:], mode="bilinear")
        if self.config.inference.use_refiner and not grouping.slots:
            logits = refine_slot_logits(self.model.refiner, images.float(), logits)
        masks = logits.softmax(1)
        outputs = {"masks": masks, "slots": slots.embeddings, "confidences": slots.confidences}
        if slots.auxiliary and not grouping.slots:
            grid_size = self.model.backbone.compute_grid_size(views[-1])
            small_logits = slots.auxiliary.small_logits.unflatten(1, grid_size)
            outputs["small_probabilities"] = small_logits.sigmoid()
            outputs["diameters"] = slots.auxiliary.log_diameters.unflatten(1, grid_size).exp()
        return outputs

    def predict(self, images: Iterable[SourceImage], memory: Memory | None = None) -> Predictions:
        """Yields each image with its prediction. The model is not recurrent: `memory` is unused."""
        for image, prediction in self.predictor.predict_images(images):
            yield image, self._drop_unclassified(prediction)

    def refine_propagated_masks(self, pixels: Pixels, prediction: Prediction) -> Prediction:
        """Redraws each mask of `prediction` on `pixels` with the refiner, if the run uses it."""
        if not self.config.inference.use_refiner:
            return prediction
        return refine_prediction(self.model.refiner, pixels, prediction, confidence_threshold=0)[0]

    def encode_image(self, pixels: Pixels) -> EncodedImage:
        """Returns the object that answers prompts on `pixels`, of shape (height, width, 3)."""
        return EncodedImage(self.model, self.config.inference, pixels)

    def find_similar(self, pixels: Pixels, examples: Sequence[ExampleObject]) -> Prediction:
        """Segments the objects that resemble one of `examples`, whatever their class.

        Args:
            pixels: The image, of shape (height, width, 3).
            examples: Results of `EncodedImage.describe_example`, on any images.
        """
        inference = self.config.inference.replace(examples=tuple(examples))
        predictor = InstancePredictor(self.model, inference)
        ((_, prediction),) = predictor.predict_images(wrap_arrays([pixels]))
        return prediction

    def diagnose_results(self, load_samples: SampleLoader, object_count: int) -> list[str]:
        """Returns a warning if `object_count` is 0."""
        if object_count:
            return []
        return [
            f"No objects were found. If they are small, give their diameter with "
            f"{format_option('size')}; if they are faint, lower {format_option('conf')}."
        ]

    def _drop_unclassified(self, prediction: Prediction) -> Prediction:
        return self.classifier.drop_unclassified(prediction) if self.classifier else prediction
