"""Generated clips."""

from itertools import pairwise

import numpy as np
import pytest

from slotseg.datasets import open_dataset
from slotseg.synthetic.scenes.motion import generate_clip


@pytest.mark.parametrize("index", range(8))
def test_ids_follow_their_objects(index):
    scenes = list(generate_clip(2, index, 48, 30))
    kinds = [scene_object.kind for scene_object in scenes[0].objects]
    for scene in scenes:
        assert [scene_object.kind for scene_object in scene.objects] == kinds
        for label, scene_object in enumerate(scene.objects[:-1], start=1):
            rows, columns = np.nonzero(scene.mask == label)
            distances = np.hypot(columns / 48 - scene_object.x, rows / 48 - scene_object.y)
            assert distances.max(initial=0) < 1.6 * scene_object.radius
    arm_masks = [scene.mask == len(scene.objects) for scene in scenes]
    assert all(mask.any() for mask in arm_masks)
    assert (arm_masks[0] != arm_masks[-1]).any()


@pytest.mark.slow
def test_only_the_arm_moves_objects():
    push_count = 0
    for index in range(8):
        for before, after in pairwise(generate_clip(2, index, 32, 20)):
            *objects, arm = after.objects
            relative_distances = [
                np.hypot(new.x - arm.x, new.y - arm.y) / (new.radius + arm.radius)
                for old, new in zip(before.objects, objects, strict=False)
                if new != old
            ]
            if relative_distances:
                assert min(relative_distances) == pytest.approx(0.7)
                push_count += 1
    assert push_count > 20


@pytest.mark.slow
def test_written_clips_are_lossless_and_split_whole(clips):
    samples, scenes = open_dataset(clips, "val").samples, list(generate_clip(0, 9, 32, 8))
    assert {sample.clip for sample in samples} == {"000009.mp4"}
    for index in 0, 1, 5, 5, 2, 7:
        assert np.array_equal(samples[index].read_image(), scenes[index].image)
        assert np.array_equal(samples[index].read_ground_truth(), scenes[index].mask)
