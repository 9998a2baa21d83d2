"""The papers' components as ordinary modules on plain tensors, and the bases for new components."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from slotseg.core.errors import SlotsegError
from slotseg.core.types import (
    Batch,
    FeatureGrid,
    Masks,
    SlotPose,
    Slots,
    TeacherGrid,
    compute_grid_positions,
)
from slotseg.layers.pair_loss import compute_cosine, compute_weighted_distance
from slotseg.layers.slot_attention import GroupingConfig, SlotAttentionConfig
from slotseg.methods.slots.context import BuildContext
from slotseg.methods.slots.decoders.base import Decoder, DecoderConfig, DecoderOutput, PixelDecoder
from slotseg.methods.slots.decoders.features import FeatureDecoder as _FeatureDecoder
from slotseg.methods.slots.decoders.features import FeatureDecoderConfig
from slotseg.methods.slots.decoders.mixture import MixtureDecoderConfig
from slotseg.methods.slots.decoders.transformer import TransformerDecoderConfig
from slotseg.methods.slots.encoders.base import EncoderConfig
from slotseg.methods.slots.priors.base import PriorConfig, PriorContext
from slotseg.methods.slots.priors.pairs import Pairs, PairsConfig, Points
from slotseg.methods.slots.priors.predictor import MlpPredictorConfig
from slotseg.methods.slots.priors.threshold import ThresholdPriorConfig
from slotseg.methods.video_prediction import perceptual
from slotseg.methods.video_prediction.perceptual import PerceptualConfig

__all__ = [
    "Batch",
    "BuildContext",
    "Decoder",
    "DecoderConfig",
    "DecoderOutput",
    "EncoderConfig",
    "FeatureDecoder",
    "FeatureGrid",
    "FeaturePredictor",
    "GroupingConfig",
    "MixtureDecoder",
    "Pairs",
    "PerceptualSlotAttention",
    "PixelDecoder",
    "PredictivePriorLoss",
    "PriorConfig",
    "PriorContext",
    "SlotAttention",
    "SlotPose",
    "Slots",
    "TransformerDecoder",
]

# Generated images may leave their range by this fraction of it.
_RANGE_TOLERANCE = 0.5

Features = Float[Tensor, "batch height width channels"]


class SlotAttention(nn.Module):
    """Slot attention on a grid or a set of features.

    Args:
        channels: The width of the features.
        slots: The number of slots.
        width: The width of a slot.
        **settings: Further settings of the grouping. `kind` is bo-qsa, invariant or gaussian,
            which is the original form.

    Raises:
        SlotsegError: If a setting is unknown or invalid.
    """

    def __init__(self, channels: int, slots: int = 7, width: int = 64, **settings: Any) -> None:
        super().__init__()
        config = SlotAttentionConfig.parse({"slots": slots, "width": width} | settings)
        self._channels = channels
        self._slot_shape = slots, width
        self.grouping = config.build(channels)

    def forward(
        self,
        features: Tensor,
        initial_slots: Slots | Tensor | None = None,
        *,
        progress: float | None = None,
    ) -> Slots:
        """Groups features into slots.

        Args:
            features: A grid (batch, height, width, channels), or a set (batch, tokens, channels).
            initial_slots: Slots or vectors (batch, slots, width) to start from, such as those of
                the previous frame.
            progress: The fraction of training that is complete. BO-QSA's queries are noisy early
                in training only if it is given.

        Returns:
            `vectors` (batch, slots, width), and `attention` (batch, slots, height, width) or
            (batch, slots, tokens), which sums to 1 over the slots.

        Raises:
            SlotsegError: If an argument has another shape.
        """
        if features.ndim not in (3, 4) or features.shape[-1] != self._channels:
            raise SlotsegError(
                f"features has shape {tuple(features.shape)}; expected (batch, height, width, "
                f"{self._channels}) or (batch, tokens, {self._channels})."
            )
        initial_vectors = None
        if initial_slots is not None:
            initial_vectors = _get_slot_vectors(
                initial_slots, "initial_slots", (len(features), *self._slot_shape)
            )
        is_set = features.ndim == 3
        grid = features[:, None] if is_set else features
        positions = compute_grid_positions(grid)
        if is_set:
            positions = torch.zeros_like(positions)
        progress_tensor = None if progress is None else features.new_tensor(progress)
        slots = self.grouping(FeatureGrid(grid, positions), progress_tensor, initial_vectors)
        if is_set:
            return slots._replace(attention=slots.attention[:, :, 0])
        return slots


class PerceptualSlotAttention(perceptual.PerceptualSlotAttention):
    """Slot attention on each of four frozen VGG16 layers.

    Args:
        slots: The number of slots in each layer.
        width: The width of a slot.
        weights: A local safetensors file of timm's VGG16, which replaces the download.
    """

    def __init__(self, slots: int = 7, width: int = 64, weights: Path | None = None) -> None:
        grouping = {"kind": "gaussian", "slots": slots, "width": width}
        super().__init__(PerceptualConfig.parse({"grouping": grouping, "weights": weights}))

    def forward(self, images: Tensor) -> dict[str, Slots]:
        """Returns the slots of each layer, by its name.

        Args:
            images: RGB of shape (batch, 3, height, width), as bytes or as floats from 0 to 1.

        Raises:
            SlotsegError: If float values lie far outside their range.
        """
        if images.is_floating_point():
            low, high = map(float, images.detach().aminmax())
            if low < -_RANGE_TOLERANCE or high > 255 * (1 + _RANGE_TOLERANCE):
                raise SlotsegError(f"images run from {low:g} to {high:g}. Give 0 to 1.")
            if high <= 1 + _RANGE_TOLERANCE:
                images = 255 * images
        return super().forward(images)


class _ImageDecoder(nn.Module):
    def __init__(self, config: DecoderConfig, slot_width: int, image_size: int) -> None:
        super().__init__()
        if image_size < 1 or image_size % config.stride:
            raise SlotsegError(f"image_size={image_size} must be a multiple of {config.stride}.")
        self._slot_width = slot_width
        self.decoder: Any = config.build(BuildContext(image_size, slot_width=slot_width))

    def forward(self, slots: Slots | Tensor) -> tuple[Tensor, Masks]:
        """Renders any number of slots.

        Args:
            slots: `Slots`, or vectors of shape (batch, slots, slot_width).

        Returns:
            Pixels (batch, 3, image_size, image_size) on the scale of [-1, 1], and masks
            (batch, slots, height, width) that sum to 1 over the slots.

        Raises:
            SlotsegError: If `slots` has another shape.
        """
        vectors = _get_slot_vectors(slots, "slots", (None, None, self._slot_width))
        return self.decoder.render_slots(_to_slots(slots, vectors))


class MixtureDecoder(_ImageDecoder):
    """Decodes each slot to colour and opacity, and blends the layers.

    Args:
        slot_width: The width of a slot.
        image_size: The height and width of the output, a multiple of 16 by default.
        **settings: Further settings of the `mixture` decoder, such as `widths`.

    Raises:
        SlotsegError: If a setting is unknown or invalid.
    """

    def __init__(self, slot_width: int = 64, image_size: int = 128, **settings: Any) -> None:
        super().__init__(MixtureDecoderConfig.parse(settings), slot_width, image_size)


class TransformerDecoder(_ImageDecoder):
    """A convolutional generator with cross-attention to the slots, which gives the masks.

    Args:
        slot_width: The width of a slot.
        image_size: The height and width of the output, a multiple of 32 by default.
        **settings: Further settings of the `transformer` decoder, such as `widths` and `heads`.

    Raises:
        SlotsegError: If a setting is unknown or invalid.
    """

    def __init__(self, slot_width: int = 64, image_size: int = 224, **settings: Any) -> None:
        super().__init__(TransformerDecoderConfig.parse(settings), slot_width, image_size)


class FeatureDecoder(nn.Module):
    """DINOSAUR's MLP decoder, which reconstructs a grid of features.

    Args:
        slot_width: The width of a slot.
        channels: The width of the features.
        hidden: The width of the hidden layers.
        layers: The number of hidden layers.
    """

    def __init__(self, slot_width: int, channels: int, hidden: int = 1024, layers: int = 3) -> None:
        super().__init__()
        self._slot_width = slot_width
        config = FeatureDecoderConfig.parse({"hidden": hidden, "layers": layers})
        self.decoder = _FeatureDecoder(config, slot_width, channels)

    def forward(self, slots: Slots | Tensor, height: int, width: int) -> tuple[Features, Masks]:
        """Decodes slots on a grid of `height` by `width` patches.

        Args:
            slots: `Slots`, or vectors of shape (batch, slots, slot_width).
            height: The number of rows.
            width: The number of columns.

        Returns:
            Features (batch, height, width, channels), and masks (batch, slots, height, width).

        Raises:
            SlotsegError: If `slots` has another shape.
        """
        vectors = _get_slot_vectors(slots, "slots", (None, None, self._slot_width))
        positions = compute_grid_positions(vectors.new_empty(len(vectors), height, width))
        return self.decoder.reconstruct_features(vectors, positions)


class FeaturePredictor(nn.Module):
    """Predicts the feature at one position from the feature at another.

    Args:
        channels: The width of the features.
        hidden: The width of the hidden layers.
        layers: The number of linear layers.
        kind: `mlp`, the network of the paper's text, or `additive`, that of the authors' code.
        weighted: Weights each pair's loss by max(0, cos(source, target)), as that code does.
    """

    def __init__(
        self,
        channels: int,
        hidden: int = 768,
        layers: int = 6,
        kind: str = "mlp",
        weighted: bool = True,
    ) -> None:
        super().__init__()
        settings = {"kind": kind, "hidden": hidden, "layers": layers, "weighted": weighted}
        self.predictor = MlpPredictorConfig.parse(settings).build(channels)

    def forward(self, features: Tensor, target_positions: Tensor) -> Tensor:
        """Returns the features (..., channels) expected at `target_positions`.

        Args:
            features: Source features of shape (..., channels).
            target_positions: (x, y) of shape (..., 2), from -1 to 1 on a square. The leading axes
                broadcast against those of `features`.
        """
        unit = F.normalize(features, dim=-1)
        return self.predictor(Points(unit, unit, target_positions), target_positions)

    def loss(self, features: Features, pairs: int = 64) -> Tensor:
        """Returns the training loss on `pairs` random pairs of each grid in `features`.

        Args:
            features: Shape (batch, height, width, channels).
            pairs: The number of pairs of continuous positions in each image.

        Raises:
            SlotsegError: If `features` is not a batch of grids.
        """
        teacher = _build_teacher_grid(features)
        sampled_pairs = PairsConfig(count=pairs).sample_pairs(features)
        return self.predictor.compute_loss(*sampled_pairs.sample_points(teacher))


class PredictivePriorLoss(nn.Module):
    """The pair term of the paper's Equation 6. It trains the masks alone.

    Args:
        predictor: Scores the pairs. With None, they score by the cosine of their features.
        threshold: The score above which a pair is joined.
        slope: Multiplies a score's distance from `threshold`, before clipping to [-1, 1].
        pairs: The number of pairs of continuous positions in each image.
    """

    def __init__(
        self,
        predictor: FeaturePredictor | None,
        threshold: float = 0.3,
        slope: float = 10.0,
        pairs: int = 400,
    ) -> None:
        super().__init__()
        self.predictor = predictor
        self._threshold = threshold
        self._prior = ThresholdPriorConfig.parse({"slope": slope})
        self._pairs = PairsConfig.parse({"count": pairs})

    def forward(self, masks: Masks, features: Features) -> Tensor:
        """Returns the scalar loss, which may be negative.

        Args:
            masks: Shape (batch, slots, height, width), summing to 1 over the slots.
            features: Shape (batch, rows, columns, channels), at any resolution.

        Raises:
            SlotsegError: If an argument has another shape.
        """
        teacher = _build_teacher_grid(features)
        if masks.ndim != 4 or len(masks) != len(features):
            raise SlotsegError(
                f"masks has shape {tuple(masks.shape)}; expected ({len(features)}, slots, height, "
                "width)."
            )
        pairs = self._pairs.sample_pairs(features)
        with torch.no_grad():
            first, second = pairs.sample_points(teacher)
            if self.predictor is None:
                scores = compute_cosine(first.features, second.features)
            else:
                scores = self.predictor.predictor.score_pairs(first, second)
        weights = self._prior.compute_weights(scores, self._threshold)
        return compute_weighted_distance(*pairs.sample_grid(masks.permute(0, 2, 3, 1)), weights)


def _get_slot_vectors(slots: object, name: str, shape: tuple[int | None, ...]) -> Tensor:
    """Returns the vectors of the argument `name`. None in `shape` accepts any size."""
    vectors = slots.vectors if isinstance(slots, Slots) else slots
    sizes = zip(("batch", "slots", "width"), shape, strict=True)
    expected = ", ".join(axis if size is None else str(size) for axis, size in sizes)
    if not isinstance(vectors, Tensor):
        raise SlotsegError(f"{name} is {slots!r}; expected Slots or a tensor of ({expected}).")
    pairs = zip(shape, vectors.shape, strict=False)
    if vectors.ndim != 3 or any(size not in (None, actual) for size, actual in pairs):
        raise SlotsegError(f"{name} has shape {tuple(vectors.shape)}; expected ({expected}).")
    return vectors


def _to_slots(slots: Slots | Tensor, vectors: Tensor) -> Slots:
    if isinstance(slots, Slots):
        return slots
    return Slots(vectors, vectors.new_zeros(*vectors.shape[:2], 1, 1))


def _build_teacher_grid(features: Features) -> TeacherGrid:
    if features.ndim != 4:
        raise SlotsegError(
            f"features has shape {tuple(features.shape)}; expected (batch, height, width, "
            "channels)."
        )
    unit = F.normalize(features, dim=-1)
    return TeacherGrid(unit, unit[..., :1], compute_grid_positions(unit))
