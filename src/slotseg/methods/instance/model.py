"""The instance model, from pixels to slots: one forward pass for training, inference and export."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

from torch import Tensor, nn

from slotseg.backbones.vit import VitBackbone
from slotseg.core.hardware import Hardware, pin_for_device
from slotseg.core.randomness import SkipInitialization
from slotseg.core.types import Images
from slotseg.methods.instance.config import ModelConfig
from slotseg.methods.instance.head import InstanceHead, PatchProposals
from slotseg.methods.instance.nms import (
    GroupingConfig,
    SizeQuery,
    SlotMasks,
    ViewProposals,
    select_objects,
)
from slotseg.methods.instance.refiner.inference import REFINER_RUN, load_refiner
from slotseg.methods.instance.refiner.network import MaskRefiner
from slotseg.methods.model_digest import REFINER_STAGE
from slotseg.pretrained import DEFAULT_MODEL, PRETRAINED_DIRECTORY
from slotseg.runs.run import Run

SHIPPED_RUN = Run(PRETRAINED_DIRECTORY / DEFAULT_MODEL)
"""The run of the default model."""
_TARGET_CONTRAST = 200


class InstanceModel(nn.Module):
    """A frozen ViT backbone and a randomly initialised head.

    Args:
        config: The architecture.
        hardware: The device and precision.
    """

    def __init__(self, config: ModelConfig, hardware: Hardware) -> None:
        super().__init__()
        self.config = config
        vit = config.teacher.load_vit()
        self.head = InstanceHead(config.head, vit).to(hardware.device)
        self.backbone = VitBackbone(vit, config.teacher, hardware)
        self._refiner_run = REFINER_RUN

    @cached_property
    def refiner(self) -> MaskRefiner:
        """The run's own mask refiner, or else the packaged one. It is not a submodule."""
        return load_refiner(self._refiner_run, self.backbone.device)

    @classmethod
    def from_weights(
        cls, weights: dict[str, Tensor], config: ModelConfig, hardware: Hardware
    ) -> Self:
        """Builds a model for inference from the `state_dict` of a head."""
        with SkipInitialization():
            model = cls(config, hardware)
        model.head.load_state_dict(weights)
        model.backbone.optimize_head(model.head, model.head.blocks)
        return model

    @classmethod
    def from_run(
        cls, run: Run, config: ModelConfig, hardware: Hardware, *, optimize: bool = True
    ) -> Self:
        """Loads the weights of a run.

        Args:
            run: The trained run.
            config: Its architecture.
            hardware: The device and precision.
            optimize: Whether the head is frozen and converted to the backbone's precision.

        Raises:
            SlotsegError: If the weights do not fit `config` or the backbone.
        """
        with SkipInitialization():
            model = cls(config, hardware)
        run.require_backbone(model.backbone)
        run.load_weights_into(model.head)
        if (stage := run.get_stage(REFINER_STAGE)).is_finished:
            model._refiner_run = stage
        if optimize:
            model.backbone.optimize_head(model.head, model.head.blocks)
        return model

    def prepare_images(self, images: Images) -> Tensor:
        """Moves `images` (batch, 3, height, width) to the device, as contrast-stretched floats."""
        device = self.backbone.device
        images = pin_for_device(images, device).to(device, non_blocking=True).float()
        return _stretch_contrast(images, self.config.max_contrast_gain)

    def propose_masks(self, images: Images) -> PatchProposals:
        """Runs the backbone and the head on `images` of shape (batch, 3, height, width)."""
        images = self.prepare_images(images)
        hidden_states = self.backbone.compute_hidden_states(images, self.head.depths)
        return self.head(images, hidden_states, self.backbone.compute_grid_size(images))

    def forward(
        self,
        views: Sequence[Images],
        mirror_flags: Sequence[bool],
        grouping: GroupingConfig,
        slot_count: int | None = None,
        query: SizeQuery | None = None,
        affinity_offset: float = 0,
    ) -> SlotMasks:
        """Segments a batch of images.

        Args:
            views: The same images at one or more sizes, the largest last. Each has the shape
                (batch, 3, height, width), with sides that are multiples of the patch size.
            mirror_flags: Whether each view is mirrored before the pass.
            grouping: The NMS thresholds.
            slot_count: Pads the output to this many slots.
            query: Restricts the output to matching objects.
            affinity_offset: Added to the affinity logits. Below 0, masks split more readily.
        """
        view_proposals = []
        for images, is_mirrored in zip(views, mirror_flags, strict=True):
            proposals = self.propose_masks(images.flip(3) if is_mirrored else images)
            if affinity_offset:
                affinity = proposals.affinity
                affinity = affinity.replace(bias=affinity.bias + affinity_offset)
                proposals = proposals._replace(affinity=affinity)
            view_proposals.append(ViewProposals(proposals, is_mirrored))
        return select_objects(view_proposals, grouping, slot_count, query)


def _stretch_contrast(images: Tensor, max_gain: float) -> Tensor:
    """Widens a narrow intensity range, so that a dark image stays dark and a light one light."""
    low, high = images.amin((1, 2, 3), True), images.amax((1, 2, 3), True)
    gain = (_TARGET_CONTRAST / (high - low + 1)).clamp(1.0, float(max_gain))
    return images + (gain - 1) * (images - 255 * low / (255 - high + low).clamp_min(1))
