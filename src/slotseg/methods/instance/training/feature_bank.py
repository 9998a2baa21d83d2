"""Supervised training on a bank of augmented crops, whose transformer features are computed once.

All transformer blocks stay frozen, so a step runs only the neck and the prediction layers.
"""

import math
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from slotseg.core.concurrency import get_thread_count, map_in_threads
from slotseg.core.hardware import Hardware, disable_autocast
from slotseg.core.progress import track_progress
from slotseg.core.randomness import derive_seed
from slotseg.core.types import Labels, Pixels, to_image_tensor
from slotseg.datasets.base import Sample
from slotseg.methods.instance.config import InstanceConfig
from slotseg.methods.instance.head import InstanceHead
from slotseg.methods.instance.model import InstanceModel
from slotseg.methods.instance.training.crops import CropSampler
from slotseg.methods.instance.training.losses import Targets, build_targets, compute_proposal_losses
from slotseg.methods.instance.training.object_scale import compute_global_stride, list_diameters
from slotseg.methods.instance.training.supervision import AnnotatedImage
from slotseg.runs.run import Run
from slotseg.synthetic.instances.render import generate_instances
from slotseg.training.task import Task

_TIMED_CROPS_PER_THREAD = 3
# Added to each image's object count, so that a negative example gets crops too.
_BASE_OBJECT_COUNT = 2


class EncodedCrops(NamedTuple):
    """One crop, or a batch of them with a leading axis."""

    images: Tensor
    """Contrast-stretched bytes of shape (3, size, size)."""
    layers: Tensor
    """The neck's inputs in half precision, of shape (layers, patches, channels)."""
    targets: Targets


class BankBuilder:
    """Draws augmented crops, and runs the frozen layers on them.

    Args:
        model: A model that was loaded for inference. Its blocks are those of the trained run.
        config: The settings of that run.
    """

    def __init__(self, model: InstanceModel, config: InstanceConfig) -> None:
        self._model = model
        self._config = config
        self._size = min(model.backbone.compute_input_size(1, 1, max(config.training.image_scales)))
        self._grid_size = self._size // model.backbone.patch_size

    def measure_crop_seconds(self) -> float:
        """Returns the time that `build_bank` needs for each crop."""
        shape = self._size, self._size
        blank_crop = np.zeros((*shape, 3), np.uint8), np.zeros(shape, np.int32)
        crop_count = _TIMED_CROPS_PER_THREAD * get_thread_count()
        self._encode_crop(blank_crop)
        start_time = time.perf_counter()
        list(self.encode_crops(iter([blank_crop] * crop_count)))
        return (time.perf_counter() - start_time) / crop_count

    def build_bank(self, samples: Sequence[Sample], crop_count: int) -> list[EncodedCrops]:
        """Returns `crop_count` crops of `samples`, whose objects all have masks.

        An image's fraction of the crops grows with the square root of its object count.
        """
        crops = self.encode_crops(self._sample_crops(samples, crop_count))
        return list(track_progress(crops, "Encoding crops", crop_count))

    def _sample_crops(
        self, samples: Sequence[Sample], crop_count: int
    ) -> Iterator[tuple[Pixels, Labels]]:
        config, patch_size = self._config, self._model.backbone.patch_size
        rng = np.random.default_rng(derive_seed(config.training.seed, "crops"))
        diameters = [list_diameters(sample.list_objects()) for sample in samples]
        typical_diameters = np.concatenate(diameters)
        weights = np.cumsum([math.sqrt(len(row) + _BASE_OBJECT_COUNT) for row in diameters])
        counts = np.diff(np.rint(crop_count * weights / weights[-1]), prepend=0).astype(int)
        for sample, count in zip(samples, counts.tolist(), strict=True):
            if count == 0:
                continue
            image = AnnotatedImage(sample.read_image(), sample.list_objects())
            scale = config.inference.scale
            strides = patch_size / scale.max_upscale, compute_global_stride(image.pixels, config)
            sampler = CropSampler(
                image.pixels,
                image.render_labels(),
                strides,
                scale.target_diameter,
                typical_diameters,
            )
            sample_texture = partial(self._sample_texture, sampler)
            for _ in range(count):
                if rng.random() < config.training.synthetic_fraction:
                    yield generate_instances(rng, self._size, sample_texture)
                else:
                    yield sampler.sample_crop(self._grid_size, patch_size, rng)

    def _sample_texture(
        self, sampler: CropSampler, size: int, rng: np.random.Generator
    ) -> Image.Image:
        pixels, _ = sampler.sample_crop(self._grid_size, self._model.backbone.patch_size, rng)
        return Image.fromarray(pixels).resize((size, size))

    def encode_crops(self, crops: Iterator[tuple[Pixels, Labels]]) -> Iterator[EncodedCrops]:
        """Runs the frozen layers on `crops`, which are square, at the largest `image_scales`."""
        return map_in_threads(self._encode_crop, crops, lambda crop: crop[0].nbytes)

    @torch.no_grad()
    def _encode_crop(self, crop: tuple[Pixels, Labels]) -> EncodedCrops:
        (pixels, labels), model = crop, self._model
        images = model.prepare_images(to_image_tensor(pixels[None]))
        hidden_states = model.backbone.compute_hidden_states(images, model.head.depths)
        layers = model.head.compute_layers(hidden_states, (self._grid_size, self._grid_size))
        return EncodedCrops(
            images[0].round().clamp(0, 255).byte().cpu(),
            torch.cat(layers).half().cpu(),
            Targets(*map(torch.from_numpy, build_targets(labels, self._grid_size))),
        )


class FeatureBankTask(Task):
    """Trains the layers of the head that follow its transformer blocks.

    Args:
        config: The settings of the run.
        bank: From `BankBuilder.build_bank`.
        parent_run: The run whose weights training starts from.
        hardware: The device and precision.
    """

    model: InstanceHead

    def __init__(
        self, config: InstanceConfig, bank: list[EncodedCrops], parent_run: Run, hardware: Hardware
    ) -> None:
        super().__init__()
        self._bank = bank
        self.example_count = len(bank)
        self.model = InstanceModel.from_run(parent_run, config.model, hardware, optimize=False).head
        self.model.blocks.requires_grad_(False)

    def load_batch(self, indices: list[int], generator: torch.Generator) -> EncodedCrops:
        """Stacks the crops at `indices`. They are already augmented, so `generator` is unused."""
        images, layers, targets = zip(*(self._bank[index] for index in indices), strict=True)
        stacked_targets = Targets(*map(torch.stack, zip(*targets, strict=True)))
        return EncodedCrops(torch.stack(images), torch.stack(layers), stacked_targets)

    def forward(self, batch: EncodedCrops, progress: Tensor) -> dict[str, Tensor]:
        """Returns the losses of `batch`. They do not depend on `progress`."""
        grid_size = math.isqrt(batch.layers.shape[2])
        layers = list(batch.layers.float().unbind(1))
        proposals = self.model.decode_layers(batch.images.float(), layers, (grid_size, grid_size))
        with disable_autocast(batch.images):
            return compute_proposal_losses(proposals, batch.targets)
