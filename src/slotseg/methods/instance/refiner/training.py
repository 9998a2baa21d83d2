"""The refiner's recipe. It needs unlabelled photos and a trained head, and no annotation."""

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor

from slotseg.core.config import Config
from slotseg.core.hardware import Hardware
from slotseg.core.progress import track_progress
from slotseg.core.types import Pixels
from slotseg.io.cache import hash_array, hash_value
from slotseg.io.images import compute_bounded_size, resize_image
from slotseg.io.sources import subsample_indices
from slotseg.methods.instance.config import InstanceConfig
from slotseg.methods.instance.model import SHIPPED_RUN, InstanceModel
from slotseg.methods.instance.refiner.augmentation import sample_crop
from slotseg.methods.instance.refiner.crops import split_inputs
from slotseg.methods.instance.refiner.examples import (
    PhotoSampler,
    RefinerExample,
    add_head_masks,
    extract_cutouts,
    list_examples,
)
from slotseg.methods.instance.refiner.network import MaskRefiner, RefinerConfig
from slotseg.methods.training_data import TrainingData
from slotseg.runs.run import Run
from slotseg.training.schedule import TrainConfig
from slotseg.training.task import Task
from slotseg.training.trainer import Trainer

_MAX_PHOTO_PIXELS = 300 * 400
_CROSS_ENTROPY_WEIGHT = 3


class RefinerRecipe(Config):
    """All settings of the refiner's training. The defaults gave the packaged weights."""

    model: RefinerConfig = RefinerConfig()
    """The network."""
    seed: int = 0
    """The seed of the generated images, the initial weights and the augmentation."""
    max_photos: PositiveInt = 1500
    """The number of photos that supply textures and backgrounds."""
    labelled_photos: int = Field(400, ge=0)
    """How many of them the shipped model pseudo-labels, to supply real objects."""
    generated_images: PositiveInt = 9000
    """The number of images with exact masks."""
    segmented_images: int = Field(4000, ge=0)
    """How many of those the shipped model segments. The others get simulated errors only."""
    train: TrainConfig = TrainConfig(
        steps=20_000, batch_size=20, learning_rate=5e-3, weight_decay=0.03, muon=True, warmup=0.02
    )
    """The schedule."""


class RefinerTask(Task):
    """Trains the refiner on augmented crops.

    Args:
        config: The architecture.
        examples: The training objects.
    """

    model: MaskRefiner
    is_slow_to_load = True

    def __init__(self, config: RefinerConfig, examples: list[RefinerExample]) -> None:
        super().__init__()
        self.model = MaskRefiner(config)
        self.example_count = len(examples)
        self._examples = examples

    def load_batch(self, indices: list[int], generator: torch.Generator) -> Tensor:
        """Returns the results of `sample_crop` for the examples at `indices`, stacked."""
        rng = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
        return torch.from_numpy(np.stack([sample_crop(self._examples[i], rng) for i in indices]))

    def forward(self, batch: Tensor, progress: Tensor) -> dict[str, Tensor]:
        """Returns the cross-entropy and the soft IoU loss. They do not depend on `progress`."""
        targets, logits = batch[:, -1:], self.model(split_inputs(batch[:, :-1]))
        cross_entropy = F.binary_cross_entropy_with_logits(logits, targets)
        masks = logits.sigmoid()
        intersections = masks.minimum(targets).sum((1, 2, 3))
        unions = masks.maximum(targets).sum((1, 2, 3))
        return {
            "cross_entropy": _CROSS_ENTROPY_WEIGHT * cross_entropy,
            "iou": 1 - ((intersections + 1) / (unions + 1)).mean(),
        }


def train_refiner(recipe: RefinerRecipe, run: Run, data: TrainingData, hardware: Hardware) -> None:
    """Trains a refiner in `run`. A repeated call generates the same examples, and resumes.

    Args:
        recipe: The settings.
        run: The directory to train in.
        data: Unlabelled photos.
        hardware: The device and precision.

    Raises:
        RunMismatchError: If `run` was started with other settings or photos.
    """
    photos = [
        resize_image(photo, *compute_bounded_size(photo, _MAX_PHOTO_PIXELS))
        for photo in data.iterate_images(recipe.max_photos)
    ]
    run.start(recipe, hash_value([hash_array(photo) for photo in photos]))
    if run.is_finished:
        return
    examples = generate_examples(recipe, photos, hardware)
    trainer = Trainer(hardware, recipe.seed)
    trainer.fit(lambda: RefinerTask(recipe.model, examples), recipe.train, run, "refiner")


def generate_examples(
    recipe: RefinerRecipe, photos: list[Pixels], hardware: Hardware
) -> list[RefinerExample]:
    """Returns the objects of the images that `recipe` generates from `photos`, on `hardware`."""
    model = InstanceModel.from_run(
        SHIPPED_RUN, SHIPPED_RUN.read_config(InstanceConfig).model, hardware
    )
    labelled_photos = [photos[i] for i in subsample_indices(len(photos), recipe.labelled_photos)]
    sampler = PhotoSampler(photos, extract_cutouts(model, labelled_photos))
    examples = []
    image_count = recipe.generated_images
    for index in track_progress(range(image_count), "Generating", image_count):
        rng = np.random.default_rng([recipe.seed, index])
        objects = list_examples(*sampler.generate_image(rng), rng)
        examples += add_head_masks(model, objects) if index < recipe.segmented_images else objects
    return examples
