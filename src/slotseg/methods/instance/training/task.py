"""One round of training of the instance head, on augmented examples."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from slotseg.core.hardware import Hardware, disable_autocast
from slotseg.core.randomness import seed_global_generators
from slotseg.core.types import Images, to_image_tensor
from slotseg.methods.instance.config import InstanceConfig
from slotseg.methods.instance.head import InstanceHead
from slotseg.methods.instance.model import InstanceModel
from slotseg.methods.instance.training.copy_paste import CopyPasteSampler
from slotseg.methods.instance.training.examples import TrainingExample
from slotseg.methods.instance.training.losses import Targets, build_targets, compute_proposal_losses
from slotseg.methods.instance.training.validation import (
    measure_inconsistency,
    split_examples,
)
from slotseg.runs.run import Run
from slotseg.training.task import Task

_STATISTICS_IMAGE_COUNT = 64
# The name is hashed into the seed, so another name would give other initial weights.
_INITIALIZATION_STREAM = "finder"


class InstanceBatch(NamedTuple):
    """Square images with their targets."""

    images: Images
    targets: Targets


class InstanceTask(Task):
    """Trains the head with copy-paste augmentation.

    Args:
        config: The model and training settings of this round.
        examples: The labelled images. With `train.select_best_every`, some are held out.
        parent_run: The run whose weights training starts from, or None for random weights.
        hardware: The device and precision.
    """

    model: InstanceHead
    is_slow_to_load = True

    def __init__(
        self,
        config: InstanceConfig,
        examples: list[TrainingExample],
        parent_run: Run | None,
        hardware: Hardware,
    ) -> None:
        super().__init__()
        self._config = config
        self._hardware = hardware
        # Without a held-out part, `train.validate_every` monitors some of the training images.
        training_examples, self._validation_examples = split_examples(examples)
        if config.training.train.select_best_every:
            examples = training_examples
        self._sampler = CopyPasteSampler(examples, config.training.synthetic_fraction)
        self.example_count = len(examples)
        with seed_global_generators(config.training.seed, _INITIALIZATION_STREAM):
            self.instance_model = InstanceModel(config.model, hardware)
        self.backbone = self.instance_model.backbone
        self.model = self.instance_model.head
        if parent_run:
            # A later round may add branches that its parent lacks.
            parent_run.load_weights_into(self.model, strict=False)
        else:
            indices = [index % self.example_count for index in range(_STATISTICS_IMAGE_COUNT)]
            images, _ = self._sample_batch(indices, 1, np.random.default_rng(0))
            hidden_states = self.backbone.compute_hidden_states(images, self.model.depths)
            grid_size = self.backbone.compute_grid_size(images)
            self.model.fit_feature_statistics(hidden_states, grid_size)

    def load_batch(self, indices: list[int], generator: torch.Generator) -> InstanceBatch:
        """Augments the examples at `indices`. A larger random scale uses fewer of them."""
        rng = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
        scale = rng.choice(self._config.training.image_scales)
        return self._sample_batch(indices[: max(1, round(len(indices) / scale**2))], scale, rng)

    def forward(self, batch: InstanceBatch, progress: Tensor) -> dict[str, Tensor]:
        """Returns the losses of `batch`. They do not depend on `progress`."""
        proposals = self.instance_model.propose_masks(batch.images)
        with disable_autocast(batch.images):
            return compute_proposal_losses(proposals, batch.targets)

    def compute_validation_loss(self) -> float:
        """Returns one minus the panoptic quality on corrupted copies of the held-out examples."""
        config = self._config
        with disable_autocast(self.model.feature_mean):
            model = InstanceModel.from_weights(
                self.model.state_dict(), config.model, self._hardware
            )
            return measure_inconsistency(model, config.training.labels, self._validation_examples)

    def get_learning_rate_scale(self, parameter_name: str) -> float:
        """Returns a lower factor if `parameter_name` is in a tuned backbone block."""
        if parameter_name.startswith("blocks."):
            return self._config.training.backbone_learning_rate_scale
        return 1.0

    def _sample_batch(
        self, indices: list[int], scale: float, rng: np.random.Generator
    ) -> InstanceBatch:
        size = min(self.backbone.compute_input_size(1, 1, scale))
        samples = [self._sampler.sample_image(index, size, rng) for index in indices]
        targets = [build_targets(labels, size // self.backbone.patch_size) for _, labels in samples]
        return InstanceBatch(
            to_image_tensor(np.stack([pixels for pixels, _ in samples])),
            Targets(*(torch.from_numpy(np.stack(field)) for field in zip(*targets, strict=True))),
        )
