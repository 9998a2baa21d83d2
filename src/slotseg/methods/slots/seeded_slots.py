"""Slot attention whose slots are seeded from the image, so that their number can be changed."""

from typing import Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from slotseg.core.config import Config
from slotseg.core.hardware import disable_autocast
from slotseg.core.types import MAX_SLOTS, FeatureGrid, Slots
from slotseg.layers.slot_attention import GroupingConfig

Keys = Float[Tensor, "batch patches channels"]
Penalties = Float[Tensor, "batch patches patches"]
Assignment = Float[Tensor, "batch groups patches"]

# Larger than any similarity: empty regions merge first, and absorbed ones never merge again.
_LARGE_AFFINITY = 1e4


class SeedingConfig(Config):
    """The k-means over-segmentation whose regions are merged into seeds."""

    patches_per_region: PositiveInt = 7
    """The mean number of patches in a region."""
    max_regions: PositiveInt = 64
    """The largest number of regions, unless twice the slot count is larger."""
    iterations: PositiveInt = 3
    """The number of k-means iterations."""
    compactness: float = 0.5
    """The weight of distance against the cosine of features."""


class SeededSlotsConfig(GroupingConfig):
    """Average-linkage seeds, refined by competitive attention. It has no weights."""

    kind: Literal["seeded"] = "seeded"
    """Selects this grouping."""
    slots: int = Field(7, ge=2, le=MAX_SLOTS)
    """The number of slots, which can be changed after training."""
    iterations: int = Field(1, ge=1)
    """The number of attention iterations."""
    temperature: float = Field(0.1, gt=0)
    """Divides the attention logits."""
    distance_weight: float = Field(0.15, ge=0)
    """Is subtracted from a cosine for each unit of distance. It separates similar objects."""
    continuity: float = Field(0.2, ge=0)
    """Is added to the cosine of patches that shared a slot in the previous frame."""
    seeding: SeedingConfig = SeedingConfig()
    """The regions that are merged into seeds."""

    def build(self, channels: int) -> "SeededSlots":
        """Builds the grouping, whose slots have the width `channels`."""
        return SeededSlots(self, channels)


class SeededSlots(nn.Module):
    """Groups features by their cosine and their distance.

    Args:
        config: The settings.
        channels: The number of channels of the features.
    """

    def __init__(self, config: SeededSlotsConfig, channels: int) -> None:
        super().__init__()
        self._config = config
        self.width = channels

    def forward(self, grid: FeatureGrid, progress: Tensor | None = None) -> Slots:
        """Returns the slots of features (batch, height, width, channels), at any `progress`."""
        config = self._config
        _, height, width, _ = grid.features.shape
        with disable_autocast(grid.features):
            keys = F.normalize(grid.features.flatten(1, 2).float(), dim=-1)
            positions = grid.positions.flatten(1, 2)
            with torch.no_grad():
                penalties = config.distance_weight * torch.cdist(positions, positions)
                if grid.previous_masks is not None:
                    previous_masks = grid.previous_masks.flatten(2)
                    penalties -= config.continuity * previous_masks.mT @ previous_masks
                attention = _seed_slots(keys, positions, penalties, (height, width), config)
                empty_slot_penalty = _LARGE_AFFINITY * (attention.sum(2, keepdim=True) == 0)
            for _ in range(config.iterations):
                weights = F.normalize(attention, p=1, dim=2)
                similarity = F.normalize(weights @ keys, dim=2) @ keys.mT - weights @ penalties
                attention = (similarity / config.temperature - empty_slot_penalty).softmax(1)
            vectors = F.normalize(attention, p=1, dim=2) @ keys * self.width**0.5
        return Slots(vectors, attention.unflatten(2, (height, width)))


def _seed_slots(
    keys: Keys,
    positions: Tensor,
    penalties: Penalties,
    grid_shape: tuple[int, int],
    config: SeededSlotsConfig,
) -> Assignment:
    """Assigns each patch to one slot. `penalties` are subtracted from the pairs' cosines."""
    seeding = config.seeding
    region_count = min(keys.shape[1] // seeding.patches_per_region, seeding.max_regions)
    region_count = max(region_count, 2 * config.slots)
    tiles = _build_tiles(*grid_shape, region_count, keys.device)
    regions = _run_k_means(keys, positions, tiles, seeding)
    key_sums = regions @ keys
    affinity_sums = key_sums @ key_sums.mT - regions @ penalties @ regions.mT
    return _run_average_linkage(affinity_sums, regions.sum(2), config.slots) @ regions


def _build_tiles(height: int, width: int, count: int, device: torch.device) -> Tensor:
    """Returns a one-hot assignment (tiles, patches) to at least `count` rectangles."""
    row_count = min(max(1, round((count * height / width) ** 0.5)), height)
    column_count = -(-count // row_count)
    rows = torch.arange(height, device=device) * row_count // height
    columns = torch.arange(width, device=device) * column_count // width
    tile_indices = (rows[:, None] * column_count + columns).flatten()
    return F.one_hot(tile_indices, row_count * column_count).T.float()


def _run_k_means(keys: Keys, positions: Tensor, tiles: Tensor, config: SeedingConfig) -> Assignment:
    regions = tiles.expand(len(keys), -1, -1)
    for _ in range(config.iterations):
        sizes = regions.sum(2, keepdim=True)
        centers = regions @ positions / sizes.clamp_min(1)
        similarity = F.normalize(regions @ keys, dim=2) @ keys.mT
        similarity = similarity - config.compactness * torch.cdist(centers, positions)
        similarity = similarity - _LARGE_AFFINITY * (sizes == 0)
        nearest = similarity.max(1, keepdim=True).indices
        regions = torch.zeros_like(similarity).scatter_(1, nearest, 1.0)
    return regions


def _run_average_linkage(affinity_sums: Tensor, sizes: Tensor, group_count: int) -> Tensor:
    """Returns memberships (batch, groups, regions), given the summed affinities of regions."""
    batch_size, region_count = sizes.shape
    image_indices = torch.arange(batch_size, device=sizes.device)
    members = torch.eye(region_count, device=sizes.device).repeat(batch_size, 1, 1)
    is_excluded = members.bool()
    # Assigning a Python number would copy it to a GPU and synchronise.
    zero = members.new_zeros(())
    true = is_excluded.new_ones(())
    for _ in range(region_count - group_count):
        pair_counts = sizes[:, None] * sizes[:, :, None]
        mean_affinity = torch.where(pair_counts > 0, affinity_sums / pair_counts, _LARGE_AFFINITY)
        best_pair = mean_affinity.masked_fill_(is_excluded, -_LARGE_AFFINITY).flatten(1).argmax(1)
        kept = best_pair // region_count
        absorbed = best_pair % region_count
        for table in affinity_sums, affinity_sums.mT, sizes, members:
            table[image_indices, kept] += table[image_indices, absorbed]
        members[image_indices, absorbed] = zero
        is_excluded[image_indices, absorbed] = true
        is_excluded[image_indices, :, absorbed] = true
    # Ties go to the earlier region, since ONNX has no stable sort.
    ranks = region_count * members.sum(2) - torch.arange(region_count, device=sizes.device)
    return members[image_indices[:, None], ranks.topk(group_count).indices]
