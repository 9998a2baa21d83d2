"""Applies a trained slot model to images of any size."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from slotseg.core.concurrency import prefetch
from slotseg.core.hardware import Hardware
from slotseg.core.segmentation import Prediction
from slotseg.core.types import Batch, Images, Masks, Pixels, SlotPose, Slots, to_image_tensor
from slotseg.evaluation.collapse import check_collapse
from slotseg.io.images import resize_image
from slotseg.io.sources import SourceImage
from slotseg.methods.clip_state import Memory
from slotseg.methods.segmenter import Predictions, SampleLoader, Segmenter
from slotseg.methods.slots.config import SlotsConfig
from slotseg.methods.slots.model import SlotModel
from slotseg.methods.slots.smoothing import smooth_by_appearance
from slotseg.methods.slots.teacher import (
    FeatureReader,
    TeacherInput,
    load_projection,
    open_feature_reader,
)
from slotseg.methods.slots.temporal_prior import propagate_masks, store_frame
from slotseg.postprocess.refinement import refine_masks, upsample_masks
from slotseg.runs.run import Run

_ENCODING_BATCH_SIZE = 32


class SlotSegmenter(Segmenter):
    """A loaded slot run.

    Args:
        run: Holds the weights.
        config: The run's settings, with any overrides for inference.
        hardware: The device and precision.
        reader: The run's teacher, if it is already loaded.
    """

    config: SlotsConfig

    def __init__(
        self, run: Run, config: SlotsConfig, hardware: Hardware, reader: FeatureReader | None = None
    ) -> None:
        super().__init__()
        self.run = run
        self.config = config
        self.hardware = hardware
        self.mask_type = config.inference.mask
        self.is_recurrent = config.model.encoder.kind == "adapter"
        self.reader = None
        self.projection = None
        self.teacher = None
        self._teacher_size = 0, 0
        if config.model.reads_teacher:
            self.reader = reader or open_feature_reader(config, run, hardware)
            self.projection = load_projection(config, run, self.reader)
            self.teacher = self.reader.teacher
            self._teacher_size = self.teacher.compute_input_size(1, 1)
        self.model = run.load_model(partial(SlotModel, config.model, self.projection))
        self.model.to(hardware.device)
        self.input_size = config.model.image_size or self._teacher_size[0]

    def forward(self, images: Images) -> dict[str, Tensor]:
        """Returns `masks` (batch, slots, size, size) and `slots` (batch, slots, width).

        Args:
            images: Shape (batch, 3, input_size, input_size).
        """
        slots, masks = self.model.segment(self.build_batch(images), self.mask_type)
        masks = F.interpolate(masks, images.shape[2:], mode="bilinear")
        return {"masks": masks, "slots": slots.vectors}

    def build_batch(self, images: Tensor) -> Batch:
        """Adds the teacher's features, if the model reads them, to images (batch, 3, h, w)."""
        if self.teacher is None or self.projection is None:
            return Batch(images, None)
        resized = F.interpolate(images.float(), self._teacher_size, mode="bilinear")
        return Batch(images, self.projection(self.teacher(resized)))

    def predict(self, images: Iterable[SourceImage], memory: Memory | None = None) -> Predictions:
        """Yields each image with its prediction. With `memory`, they are frames of one clip."""
        for image, batch in self.iterate_batches(images):
            yield image, self.predict_batch(image, batch, memory)

    @torch.no_grad()
    def predict_mask_types(
        self, images: Iterable[SourceImage], memory: Memory | None
    ) -> Iterator[tuple[Prediction, dict[str, Prediction]]]:
        """Yields what `predict` gives, and each type of mask of the image segmented on its own."""
        for image, batch in self.iterate_batches(images):
            output = self.model(batch)
            predictions = {
                mask_type: self._build_prediction(image, batch, output.slots, masks)
                for mask_type, masks in output.get_masks().items()
            }
            if memory is not None and self.is_recurrent:
                yield self.predict_batch(image, batch, memory), predictions
            else:
                yield predictions[self.mask_type], predictions

    def iterate_batches(self, images: Iterable[SourceImage]) -> Iterator[tuple[SourceImage, Batch]]:
        """Yields each image with the model's input for it, as a batch of one."""
        device = self.hardware.device
        for image, pixels, teacher_input in prefetch(map(self._prepare_inputs, images)):
            tensor, teacher = None, None
            if self.config.model.image_size:
                tensor = to_image_tensor(pixels[None]).to(device)
            if self.reader and teacher_input and self.projection:
                teacher = self.projection(self.reader.read_layers(teacher_input)[None].to(device))
            yield image, Batch(tensor, teacher)

    @torch.no_grad()
    def predict_batch(
        self, image: SourceImage, batch: Batch, memory: Memory | None = None
    ) -> Prediction:
        """Segments one result of `iterate_batches`, and updates the `memory` of its clip."""
        if memory and batch.teacher:
            temporal_prior = self.config.inference.temporal_prior
            previous_masks = propagate_masks(memory, batch.teacher, temporal_prior)
            batch = batch._replace(previous_masks=previous_masks)
        slots, masks = self.model.segment(batch, self.mask_type)
        if memory is not None and batch.teacher:
            store_frame(memory, batch.teacher, slots.attention)
        return self._build_prediction(image, batch, slots, masks)

    def diagnose_results(self, load_samples: SampleLoader, object_count: int) -> list[str]:
        """Returns a warning for each sign that the slots have collapsed."""
        return check_collapse(load_samples(), self.config.model.grouping.slots)

    def resize_to_input(self, pixels: Pixels) -> Pixels:
        """Resizes an image (height, width, 3) to the model's square, if it has one."""
        size = self.config.model.image_size
        return resize_image(pixels, size, size) if size else pixels

    def encode(self, images: Tensor) -> Slots:
        """Returns the slots of images (batch, 3, input_size, input_size) in [0, 255].

        Gradients flow to the weights and, unless a frozen teacher reads them, to float images.
        """
        return self.model.encode(self.build_batch(images))

    def decode(self, slots: Slots) -> tuple[Tensor, Masks]:
        """Renders `slots` differentiably; see `SlotModel.decode`."""
        return self.model.decode(slots)

    @property
    def slot_width(self) -> int:
        """The width of the vectors that `encode` returns."""
        extra_width = 0 if self.model.decoder is None else self.model.decoder.extra_slot_width
        return self.model.grouping.width + extra_width

    @torch.no_grad()
    def encode_array(self, images: np.ndarray) -> Slots:
        """Returns the slots of many images (count, size, size, 3) at the model's size.

        To save memory, each slot's attention is averaged to shape (count, slots, 1, 1).
        """
        vectors, areas, poses = [], [], []
        for start in range(0, len(images), _ENCODING_BATCH_SIZE):
            batch = to_image_tensor(images[start : start + _ENCODING_BATCH_SIZE])
            slots = self.model.encode(batch.to(self.hardware.device))
            vectors.append(slots.vectors)
            areas.append(slots.attention.mean((2, 3), keepdim=True))
            if slots.pose is not None:
                poses.append(slots.pose)
        pose = SlotPose(*map(torch.cat, zip(*poses, strict=True))) if poses else None
        return Slots(torch.cat(vectors), torch.cat(areas), pose)

    def _build_prediction(
        self, image: SourceImage, batch: Batch, slots: Slots, masks: Masks
    ) -> Prediction:
        """A slot's confidence is its mask's mean over itself."""
        inference = self.config.inference
        if self.config.model.image_size is None and batch.teacher is not None:
            sharpened = F.normalize(masks.square(), p=1, dim=1)
            smoothing = self.config.model.basis.smoothing
            smoothed = smooth_by_appearance(sharpened, batch.teacher, smoothing)
            slot_map = refine_masks(smoothed[0], image.pixels, inference.refinement)
        elif inference.always_refine:
            slot_map = refine_masks(masks[0], image.pixels, inference.refinement)
        else:
            slot_map = upsample_masks(masks[0], image.pixels)
        probabilities = masks[0].float().flatten(1)
        confidences = (F.normalize(probabilities, p=1, dim=1) * probabilities).sum(1)
        embeddings = F.normalize(slots.vectors[0].float(), dim=1)
        return Prediction(slot_map, embeddings.cpu().numpy(), confidences.cpu().numpy())

    def _prepare_inputs(
        self, image: SourceImage
    ) -> tuple[SourceImage, Pixels, TeacherInput | None]:
        pixels = self.resize_to_input(image.pixels)
        teacher_input = self.reader.prepare_input(pixels) if self.reader else None
        return image, pixels, teacher_input
