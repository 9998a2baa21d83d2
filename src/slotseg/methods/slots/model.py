"""A slot model: an encoder, a grouping, a decoder and a segmentation branch."""

from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator
from torch import Tensor, nn

from slotseg.backbones.vit import VitConfig
from slotseg.core.config import Config
from slotseg.core.types import Batch, FeatureGrid, Masks, Slots
from slotseg.layers.slot_attention import SlotAttentionConfig
from slotseg.methods.slots.branch import Branch, BranchConfig
from slotseg.methods.slots.components import AnyDecoderConfig, AnyEncoderConfig, AnyGroupingConfig
from slotseg.methods.slots.context import BuildContext
from slotseg.methods.slots.decoders.base import DecoderOutput, ImageDecoder, NoDecoderConfig
from slotseg.methods.slots.decoders.mixture import MixtureDecoderConfig
from slotseg.methods.slots.encoders.adapter import AdapterConfig
from slotseg.methods.slots.projection import PcaProjection, ProjectionConfig
from slotseg.methods.slots.seeded_slots import SeededSlotsConfig

MaskType = Literal["attention", "decoder", "branch"]


class SlotModelConfig(Config):
    """The network of a slot run. The defaults are those of `quick`."""

    image_size: int | None = Field(None, ge=16, le=1024)
    """The height and width to which images are resized. The adapter encoder takes null."""
    encoder: AnyEncoderConfig = AdapterConfig()
    """Turns an image into a feature grid."""
    grouping: AnyGroupingConfig = SeededSlotsConfig()
    """Turns the feature grid into slots."""
    decoder: AnyDecoderConfig = NoDecoderConfig()
    """Reconstructs the image, or the teacher's features, from the slots."""
    branch: BranchConfig | None = None
    """The paper's segmentation branch, or null for none."""
    teacher: VitConfig = VitConfig()
    """The frozen ViT that the prior, the adapter encoder and the feature decoder read."""
    basis: ProjectionConfig = ProjectionConfig()
    """The PCA projection of the teacher's features."""

    @model_validator(mode="after")
    def _validate_components(self) -> Self:
        if (self.encoder.kind == "adapter") != (self.image_size is None):
            raise ValueError("the adapter takes no image_size, and every other encoder needs one")
        if self.image_size is None and (self.branch or self.decoder.generates_images):
            raise ValueError("a branch or an image decoder needs an encoder with an image_size")
        if (self.image_size or 0) % self.decoder.stride:
            raise ValueError(f"this decoder needs an image_size that {self.decoder.stride} divides")
        if self.branch and self.branch.features == "grouping" and not self._has_position_mlp:
            raise ValueError("this grouping has no position MLP; set branch.features=encoder")
        return self

    @model_validator(mode="after")
    def _validate_pose(self) -> Self:
        grouping, decoder = self.grouping, self.decoder
        if isinstance(grouping, SlotAttentionConfig) and grouping.canvas and not self.image_size:
            raise ValueError("grouping.canvas needs an encoder with an image_size")
        if not isinstance(decoder, MixtureDecoderConfig):
            return self
        if decoder.canvas and not grouping.has_pose:
            raise ValueError("decoder.canvas needs grouping.pose=true")
        if grouping.has_pose and not decoder.canvas and decoder.initial_grid == "learned":
            raise ValueError("slots with a pose need decoder.initial_grid=broadcast, or a canvas")
        return self

    @property
    def _has_position_mlp(self) -> bool:
        return isinstance(self.grouping, SlotAttentionConfig)

    @property
    def reads_teacher(self) -> bool:
        """Whether the model itself needs the teacher's features, at inference too."""
        return self.encoder.kind == "adapter" or self.decoder.kind == "features"

    def has_masks(self, mask_type: MaskType) -> bool:
        """Returns whether the model gives masks of `mask_type`."""
        if mask_type == "branch":
            return self.branch is not None
        if mask_type == "decoder":
            return self.decoder.kind != "none"
        return True


class SlotModelOutput(NamedTuple):
    """The result of a slot model's forward pass."""

    slots: Slots
    """The slots and their attention."""
    decoded: DecoderOutput | None
    """The decoder's masks, losses and reconstruction."""
    branch: Masks | None
    """The branch's masks."""

    def get_masks(self) -> dict[str, Masks]:
        """Returns the masks (batch, slots, height, width) of each type that the model has."""
        masks = {"attention": self.slots.attention}
        if self.decoded is not None:
            masks["decoder"] = self.decoded.masks
        if self.branch is not None:
            masks["branch"] = self.branch
        return masks


class SlotModel(nn.Module):
    """The network for training, inference and export. The prior acts only in its loss.

    Args:
        config: The components.
        projection: Gives the adapter encoder and the feature decoder their widths.
    """

    def __init__(self, config: SlotModelConfig, projection: PcaProjection | None = None) -> None:
        super().__init__()
        image_size = config.image_size or 0
        encoder: Any = config.encoder.build(BuildContext(image_size, projection))
        grouping: Any = config.grouping.build(encoder.channels)
        self.encoder: Any = encoder
        self.grouping: Any = grouping
        slot_width = grouping.width
        self.decoder = config.decoder.build(BuildContext(image_size, projection, slot_width))
        self.branch = None
        self._branch_reads_grouping = False
        if config.branch is not None:
            self._branch_reads_grouping = config.branch.features == "grouping"
            channels = slot_width if self._branch_reads_grouping else encoder.channels
            self.branch = Branch(config.branch, channels, slot_width, encoder.grid_size, image_size)

    def forward(self, batch: Batch | Tensor, progress: Tensor | None = None) -> SlotModelOutput:
        """Runs every component.

        Args:
            batch: A `Batch`, or images of shape (batch, 3, image_size, image_size) in [0, 255].
            progress: The fraction of training that is complete.
        """
        batch = _to_batch(batch)
        grid = self.encoder(batch)
        slots = self.grouping(grid, progress)
        decoded = None
        if self.decoder is not None:
            decoded = self.decoder(self.decoder.augment_slots(slots, batch), batch)
        return SlotModelOutput(slots, decoded, self._run_branch(grid, slots))

    def encode(self, batch: Batch | Tensor) -> Slots:
        """Returns the slots of a `Batch`, or of images (batch, 3, size, size) in [0, 255].

        Gradients flow to the weights, and to float images.
        """
        batch = _to_batch(batch)
        slots = self.grouping(self.encoder(batch))
        if self.decoder is None:
            return slots
        return self.decoder.augment_slots(slots, batch)

    def decode(self, slots: Slots) -> tuple[Tensor, Masks]:
        """Renders any number of slots. Gradients flow to the weights and to the slots.

        Returns:
            Unclipped float images of shape (batch, 3, image_size, image_size), on the scale of
            [0, 255], and soft masks of shape (batch, slots, height, width).

        Raises:
            TypeError: If the model has no decoder that generates images.
        """
        if not isinstance(self.decoder, ImageDecoder):
            raise TypeError("This model has no decoder that generates images.")
        pixels, masks = self.decoder.render_slots(slots)
        return (pixels.float() + 1) * 127.5, masks

    def segment(self, batch: Batch, mask_type: str) -> tuple[Slots, Masks]:
        """Returns the slots and their masks of `mask_type`. Attention masks skip the decoder."""
        if mask_type == "attention":
            slots = self.encode(batch)
            return slots, slots.attention
        output = self(batch)
        return output.slots, output.get_masks()[mask_type]

    def _run_branch(self, grid: FeatureGrid, slots: Slots) -> Masks | None:
        if self.branch is None:
            return None
        if self._branch_reads_grouping:
            grid = grid._replace(features=self.grouping.embed_features(grid))
        return self.branch(grid, slots)


def _to_batch(batch: Batch | Tensor) -> Batch:
    return Batch(batch, None) if isinstance(batch, Tensor) else batch
