"""Generated scenes and clips, and the data set that `slotseg.scenes` writes."""

import json

import numpy as np
import pytest
from PIL import Image
from sklearn.cluster import KMeans

import slotseg
from slotseg.evaluation.segmentation import average_scores, score_image
from slotseg.synthetic.scenes.catalogue import CATEGORY_PARTS
from slotseg.synthetic.scenes.flat import generate_flat_scene, generate_turning_clip
from slotseg.synthetic.scenes.render import generate_scene


@pytest.mark.parametrize("index", range(30))
def test_every_object_is_visible_at_its_position(index):
    scene = generate_scene(3, index, 96)
    assert 3 <= len(scene.objects) <= 10
    assert scene.mask.max() == len(scene.objects)
    for label, item in enumerate(scene.objects, start=1):
        rows, columns = np.nonzero(scene.mask == label)
        assert len(rows) > 40
        assert np.hypot(columns / 96 - item.x, rows / 96 - item.y).max() < 1.5 * item.radius


def test_the_layout_depends_on_the_seed_and_not_on_the_size():
    first = generate_scene(1, 2, 64)
    assert np.array_equal(first.image, generate_scene(1, 2, 64).image)
    assert first.objects == generate_scene(1, 2, 128).objects != generate_scene(2, 2, 64).objects


def test_every_category_has_a_variable_colour_and_two_fixed_ones():
    for parts in CATEGORY_PARTS.values():
        colours = {part.colour for part in parts}
        assert None in colours and len(colours) >= 3


@pytest.mark.slow
def test_colour_clustering_scores_poorly():
    def score_clusters(scene):
        clusters = KMeans(11, n_init=1, random_state=0).fit_predict(scene.image.reshape(-1, 3))
        return score_image(scene.mask, clusters.reshape(64, 64))

    scores = average_scores(
        (score_clusters(generate_scene(0, index, 64)) for index in range(10)), ""
    )
    assert scores.fg_ari < 30 and scores.mbo < 35


def test_written_scenes_match_the_generator(scenes):
    scene, index = generate_scene(0, 4, 128), json.loads((scenes / "scenes.json").read_text())
    assert np.array_equal(Image.open(scenes / "images/000004.png"), scene.image)
    assert np.array_equal(Image.open(scenes / "masks/000004.png"), scene.mask)
    assert [item["kind"] for item in index["scenes"][4]["objects"]] == [
        item.kind for item in scene.objects
    ]


def test_other_scenes_are_not_overwritten(scenes):
    with pytest.raises(slotseg.SlotsegError, match="holds other scenes"):
        slotseg.scenes(scenes, count=10, size=128, seed=1)


@pytest.mark.parametrize("index", range(5))
def test_a_flat_scene_has_three_unoccluded_tetrominoes(index):
    image, mask, objects = generate_flat_scene(0, index, 64)
    assert np.bincount(mask.ravel())[1:].tolist() == [4 * 8**2] * len(objects) == [256] * 3
    assert np.array_equal(image.any(2), mask > 0)


def test_the_turn_direction_is_independent_of_the_context_frames():
    displacements = []
    for index in range(60):
        columns = [
            np.nonzero(scene.mask)[1].mean() for scene in generate_turning_clip(0, index, 32, 15)
        ]
        assert np.ptp(columns[:5]) < 0.5
        displacements.append(columns[-1] - columns[4])
    assert np.abs(displacements).min() > 10 and 0.35 < np.mean(np.greater(displacements, 0)) < 0.65


def test_invalid_style_and_frame_combinations_are_rejected(tmp_path):
    for options in {"style": "flat", "frames": 3}, {"style": "turns"}, {"style": "odd"}:
        with pytest.raises(slotseg.SlotsegError):
            slotseg.scenes(tmp_path, **options)
