"""The default model's masks as a prior for slot models, and the recipes that use it.

That model was trained without human labels, so these slot models are too.
"""

from typing import Literal

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from slotseg.core.config import WeightsPath
from slotseg.core.hardware import disable_autocast
from slotseg.core.types import MAX_SLOTS, Batch, Images
from slotseg.layers.pair_loss import compare_labels
from slotseg.methods.instance.config import InstanceConfig
from slotseg.methods.instance.model import SHIPPED_RUN, InstanceModel
from slotseg.methods.instance.nms import GroupingConfig
from slotseg.methods.slots.components import register_component
from slotseg.methods.slots.config import SlotsConfig
from slotseg.methods.slots.priors.base import PairScorer, PriorConfig, PriorContext
from slotseg.methods.slots.priors.pairs import Pairs, Scores
from slotseg.methods.slots.recipes import CANVAS_DECODER, build_scenes_recipe

_PATCH_SIZE = 14


@register_component
class InstancePriorConfig(PriorConfig):
    """Scores a pair 1 if the `shipped` model puts both points in one segment, and else -1."""

    kind: Literal["instance"] = "instance"
    """Selects this prior."""
    input_size: int = Field(224, ge=4 * _PATCH_SIZE, le=896, multiple_of=_PATCH_SIZE)
    """The height and width at which the `shipped` model sees each image."""
    max_segments: int = Field(14, ge=2, le=MAX_SLOTS)
    """The largest number of segments in an image, the background included."""
    dilation: int = Field(1, ge=0, le=16)
    """The pixels by which objects grow into the background. That model's masks are too tight."""
    weights: WeightsPath | None = None
    """A local safetensors file of that model's backbone, which replaces the download."""

    @property
    def needs_teacher(self) -> bool:
        """False: the `shipped` model has its own backbone."""
        return False

    @property
    def needs_images(self) -> bool:
        """True."""
        return True

    def build_scorer(self, context: PriorContext) -> PairScorer:
        """Loads the `shipped` model, and returns a function that compares its labels."""
        config = SHIPPED_RUN.read_config(InstanceConfig)
        teacher = config.model.teacher.replace(weights=self.weights)
        model_config = config.model.replace(teacher=teacher)
        model = InstanceModel.from_run(SHIPPED_RUN, model_config, context.hardware)

        def score_pairs(batch: Batch, pairs: Pairs) -> Scores:
            assert batch.images is not None
            labels = self._predict_labels(model, config.inference.grouping, batch.images)
            labels = dilate_objects(labels, self.dilation)
            return compare_labels(labels, pairs.to_positions())[..., None]

        return score_pairs

    def _predict_labels(
        self, model: InstanceModel, grouping: GroupingConfig, images: Images
    ) -> Tensor:
        # The model chooses its own precision.
        with disable_autocast(images):
            view = F.interpolate(images.float(), self.input_size, mode="bilinear")
            logits = model([view], [False], grouping, self.max_segments).logits
            return F.interpolate(logits.softmax(1), images.shape[2:], mode="bilinear").argmax(1)


def dilate_objects(labels: Tensor, pixel_count: int) -> Tensor:
    """Grows the objects of label maps (batch, height, width) into the background, label 0.

    Args:
        labels: The label maps.
        pixel_count: The city-block distance by which objects grow.
    """
    maps = labels[:, None].float()
    for _ in range(pixel_count):
        vertical = F.max_pool2d(maps, (3, 1), stride=1, padding=(1, 0))
        horizontal = F.max_pool2d(maps, (1, 3), stride=1, padding=(0, 1))
        maps = maps.where(maps > 0, vertical.maximum(horizontal))
    return maps[:, 0].long()


def build_instance_prior_recipe() -> SlotsConfig:
    """The small scenes model with our canvas decoder, and `shipped`'s masks as its prior."""
    return build_scenes_recipe().apply_overrides(
        CANVAS_DECODER
        | {
            "branch": None,
            "prior": {"kind": "instance"},
            "pair_loss.masks": "decoder",
            "pair_loss.weight": 0.15,
            "pair_loss.pairs": {"count": 2048, "near_fraction": 0.6},
            "pair_loss.stored_count": 8192,
            "train.steps": 2500,
        }
    )


def build_slots_scenes_recipe() -> SlotsConfig:
    """The packaged slot model: `scenes/instance-prior` at 96 px, wider and trained for longer."""
    return build_instance_prior_recipe().apply_overrides(
        {
            "image_size": 96,
            "encoder.widths": [48, 96, 128],
            "decoder.widths": [128, 128, 64, 32],
            "decoder.canvas": 4,
            "mirror": True,
            "always_refine": True,
            "refinement": {"dilations": [1, 2, 4], "rounds": 3},
            "train.steps": 10_000,
            "train.weight_decay": 0.05,
        }
    )


RECIPES = {
    "scenes/instance-prior": build_instance_prior_recipe,
    "slots-scenes": build_slots_scenes_recipe,
}
