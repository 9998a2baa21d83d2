"""Tile planning and merging, with a fake model that reads the ground truth."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from skimage import draw

from slotseg.core.types import resize_labels
from slotseg.evaluation.segmentation import ContingencyTable
from slotseg.methods.instance.head import CELLS_PER_PATCH, AuxiliaryOutputs
from slotseg.methods.instance.merging import MergeConfig, collect_candidates, merge_candidates
from slotseg.methods.instance.nms import GroupingConfig, SlotMasks
from slotseg.methods.instance.tile_masks import extract_tile_masks
from slotseg.methods.instance.tiling import ScaleConfig, ScaleEstimate, Tile, TileLevel, TilePlanner
from slotseg.methods.instance.training.losses import SMALL_DIAMETER


class PlanResult(NamedTuple):
    levels: list
    """For each level, a list of pairs of a tile and its slots."""
    pass_count: int


def draw_discs(shape, radius, count, seed=0):
    rng, labels, spacing = np.random.default_rng(seed), np.zeros(shape, np.int32), 3 * radius
    row_count, column_count = shape[0] // spacing, shape[1] // spacing
    for label, cell in enumerate(rng.permutation(row_count * column_count)[:count], 1):
        center = (np.array(divmod(cell, column_count)) + rng.uniform(0.4, 0.6, 2)) * spacing
        labels[draw.disk(center, radius, shape=shape)] = label
    return labels


def run_fake_model(labels, tile):
    """Objects under one patch get no mask, and those under a tenth no scale estimate either."""
    crop, (row_count, column_count) = tile.crop_array(labels), tile.grid_size
    stride = np.sqrt(crop.size / row_count / column_count)
    diameters = 2 * np.sqrt(np.bincount(labels.ravel()) / np.pi) / stride
    diameters[0] = 1e3
    cells = resize_labels(crop, CELLS_PER_PATCH * row_count, CELLS_PER_PATCH * column_count)
    detected = [label for label in np.unique(cells) if label and diameters[label] >= 1]
    masks = np.stack([~np.isin(cells, detected), *(cells == label for label in detected)])
    sizes = -F.adaptive_max_pool2d(-torch.tensor(diameters[crop])[None], tile.grid_size).flatten()
    small_logits = torch.where((sizes < SMALL_DIAMETER) & (sizes > 0.1), 9.0, -9.0)
    return SlotMasks(
        logits=torch.tensor(masks) * 4.0,
        confidences=torch.full((len(masks),), 0.9),
        embeddings=torch.ones(len(masks), 1),
        auxiliary=AuxiliaryOutputs(small_logits, small_logits, sizes.log()),
    )


def run_plan(labels, fixed_levels=(), **scale_settings):
    pixels = np.repeat((255 * (labels > 0)).astype(np.uint8)[..., None], 3, 2)
    planner = TilePlanner(pixels, ScaleConfig(**scale_settings), 14)
    plan = planner.plan_passes((15, 15), fixed_levels, 400, 1)
    tiles, outputs = next(plan), {}
    with pytest.raises(StopIteration):
        while True:
            outputs |= {tile: run_fake_model(labels, tile) for tile in tiles}
            tiles = plan.send([ScaleEstimate.from_slots(tile, outputs[tile], 0) for tile in tiles])
    levels = [
        [(estimate.tile, outputs[estimate.tile]) for estimate in level] for level in planner.levels
    ]
    return PlanResult(levels, len(outputs))


def merge_levels(levels, shape, confidence=0.02, high_confidence_threshold=0):
    grouping = GroupingConfig(
        confidence=confidence, high_confidence_threshold=high_confidence_threshold
    )
    tile_masks = [
        [
            tile_mask
            for tile, slots in level
            for tile_mask in extract_tile_masks(tile, slots, shape, high_confidence_threshold)
        ]
        for level in levels
    ]
    candidates = collect_candidates(tile_masks, 1, MergeConfig())
    return merge_candidates(candidates, levels[0][0][1], shape, MergeConfig(), grouping)


def assert_one_mask_per_object(labels, prediction):
    _, ious, _ = ContingencyTable((labels, prediction.slot_map)).compute_overlaps()
    assert len(prediction.vectors) - 1 == labels.max()
    assert ious.max(1).min() > 0.65


@pytest.mark.parametrize("seed", range(6))
def test_a_crowd_has_no_cut_or_duplicate_masks(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(400, 700, 2))
    labels = draw_discs(shape, int(rng.integers(8, 14)), 400, seed)
    levels = run_plan(labels).levels
    assert len(levels[-1]) > 1
    assert_one_mask_per_object(labels, merge_levels(levels, shape))


def test_a_fibre_is_stitched_across_many_tiles():
    labels = draw_discs((600, 600), 8, 30)
    labels[np.isin(labels, labels[280:310])] = 0
    labels = np.unique(labels, return_inverse=True)[1].reshape(labels.shape)
    labels[290:298, 20:580] = labels.max() + 1
    ((global_tile, _),), tiled_level = run_plan(labels, size=16).levels
    empty_level = [(global_tile, run_fake_model(0 * labels, global_tile))]
    assert_one_mask_per_object(labels, merge_levels([empty_level, tiled_level], labels.shape))


def test_the_pass_count_grows_with_the_area_of_small_objects():
    assert run_plan(draw_discs((600, 600), 70, 4)).pass_count == 1
    assert run_plan(np.zeros((3000, 3000), np.int32)).pass_count == 1
    crowd = draw_discs((900, 900), 12, 500)
    corner = crowd * (np.indices(crowd.shape).max(0) < 200)
    assert 1 < run_plan(corner).pass_count < run_plan(crowd).pass_count / 2


@pytest.mark.slow
def test_probing_finds_objects_that_vanish_in_the_global_pass():
    labels = draw_discs((2400, 2400), 7, 12)
    levels = run_plan(labels).levels
    assert (levels[0][0][1].auxiliary.small_logits < 0).all()
    assert_one_mask_per_object(labels, merge_levels(levels, labels.shape))


def test_a_low_threshold_adds_overlapping_proposals_and_keeps_confident_objects():
    logits = torch.zeros(4, 40, 40)
    logits[1, 4:24, 4:24] = logits[2, 4:12, 4:24] = logits[3, 30:38, 30:38] = 8
    logits[1:] -= 4
    slots = SlotMasks(logits, torch.tensor([1, 0.9, 0.05, 0.02]), torch.eye(4))
    levels = [[(Tile((0, 0, 40, 40), (10, 10)), slots)]]
    default = merge_levels(levels, (40, 40), confidence=0.1, high_confidence_threshold=0.1)
    low = merge_levels(levels, (40, 40), confidence=0.001, high_confidence_threshold=0.1)
    assert not default.proposals
    assert [proposal.box for proposal in low.proposals] == [(4, 4, 20, 8)]
    assert np.bincount(default.slot_map.ravel()).tolist() == [1200, 400]
    assert np.bincount(low.slot_map.ravel()).tolist() == [1136, 400, 64]


def build_fixed_levels(thresholds):
    return [
        TileLevel(scale=scale, min_small_probability=threshold)
        for scale, threshold in zip((2, 3), thresholds, strict=True)
    ]


@pytest.mark.parametrize(
    ("thresholds", "tile_counts"), [((0, 0), [4, 9]), ((0, 0.1), [4, 1]), ((0.1, 0.1), [1, 1])]
)
def test_fixed_levels_skip_tiles_without_small_objects(thresholds, tile_counts):
    labels = np.zeros((600, 600), np.int32)
    labels[draw.disk((400, 400), 150)] = 1
    labels[draw.disk((60, 60), 8)] = 2
    levels = run_plan(labels, build_fixed_levels(thresholds), max_patches=1).levels
    assert [len(level) for level in levels[1:]] == tile_counts
    slot_map = merge_levels(levels, labels.shape).slot_map
    assert 0 != slot_map[60, 60] != slot_map[400, 400] != 0


def test_fixed_levels_add_no_pass_for_large_objects():
    assert run_plan(draw_discs((600, 600), 90, 3), build_fixed_levels((0.1, 0.1))).pass_count == 1


@pytest.mark.parametrize(
    ("size", "scale_settings", "level_count"),
    [
        (900, {"subject_threshold": 0.95}, 2),
        (900, {"subject_threshold": 0.85}, 1),
        (900, {"subject_threshold": 0.95, "max_patches": 1}, 1),
        (600, {"subject_threshold": 0.95}, 1),
    ],
)
def test_only_a_large_image_without_a_confident_object_is_surveyed(
    size, scale_settings, level_count
):
    # The fake model gives its one large object a confidence of 0.9.
    labels = draw_discs((size, size), 150, 1)
    assert len(run_plan(labels, **scale_settings).levels) == level_count
