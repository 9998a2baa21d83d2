"""Class assignment by clustering."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score, silhouette_score

import slotseg
from slotseg.core.segmentation import Segment
from slotseg.postprocess.class_assignment import ClusterModel, PreviousClasses, assign_classes
from slotseg.postprocess.clustering import compute_silhouette
from tests.helpers.embeddings import sample_embeddings
from tests.helpers.toy_scenes import collect_predicted_names, generate_scenes


def assign_to_embeddings(images, cluster_count=None, track_ids=None, **models):
    """`images` has the embeddings of each image. By default, each object is its own track."""
    objects = [
        [Segment(row + 1, 1, (2 * row, 0, 1, 1), 1, False, vector, None) for row, vector in rows]
        for rows in map(enumerate, images)
    ]
    offsets = np.cumsum([len(embeddings) for embeddings in images])
    track_ids = np.arange(offsets[-1]) if track_ids is None else track_ids
    return assign_classes(
        lambda: objects, np.split(track_ids, offsets[:-1]), cluster_count, **models
    )


@pytest.mark.parametrize("class_count", [1, 2, 5, 9])
def test_cluster_count_is_selected_and_a_track_has_one_class(class_count):
    true_ids = np.random.default_rng(class_count).integers(class_count, size=200)
    embeddings = sample_embeddings(true_ids, seed=class_count)
    images = np.split(embeddings, 4)

    class_ids = assign_to_embeddings(images).class_ids
    assert adjusted_rand_score(true_ids, class_ids) == 1
    assert (np.diff(np.bincount(class_ids)[1:]) <= 0).all()
    assert compute_silhouette(cdist(embeddings, embeddings), true_ids) == pytest.approx(
        silhouette_score(embeddings, true_ids) if class_count > 1 else 0
    )
    track_ids = np.append(true_ids[:-1], (true_ids[-1] + 1) % class_count)
    class_ids = assign_to_embeddings(images, track_ids=track_ids).class_ids
    assert adjusted_rand_score(track_ids, class_ids) == 1


def test_existing_clusters_keep_their_ids_and_new_clusters_follow():
    first = assign_to_embeddings([sample_embeddings([0] * 30 + [1] * 20 + [2] * 10, seed=60)])
    embeddings = sample_embeddings([2] * 40 + [7] * 9 + [0], seed=50)
    second = assign_to_embeddings([embeddings], class_model=first.class_model)
    assert second.class_ids.tolist() == [3] * 40 + [4] * 9 + [1]
    assert second.class_model.names == ["kind-1", "kind-2", "kind-3", "kind-4"]
    assert second.class_model.class_keys[:3] == first.class_model.class_keys


@pytest.mark.parametrize("cluster_count", [None, 4])
@pytest.mark.parametrize("seed", range(5))
def test_previous_objects_keep_their_ids_as_images_are_added(seed, cluster_count):
    rng = np.random.default_rng(seed)
    images, previous, previous_ids = [], None, []
    for class_count, image_count in (1, 1), (2, 4), (4, 10), (4, 0):
        for _ in range(image_count):
            axes = rng.integers(class_count, size=3)
            images.append(sample_embeddings(axes, seed=rng.integers(2**32)))
        assignment = assign_to_embeddings(images, cluster_count, previous=previous)
        assert assignment.class_ids[: len(previous_ids)].tolist() == previous_ids
        previous_ids = assignment.class_ids.tolist()
        previous = PreviousClasses(
            ClusterModel.from_bytes(assignment.class_model.to_bytes()),
            {index: assignment.get_image_class_ids(index) for index in range(len(images))},
        )
    assert 2 <= len(assignment.class_model.names) <= (cluster_count or 30)


@pytest.mark.slow
def test_ducks_of_any_color_are_one_cluster():
    results = slotseg.load()([scene.image for scene in generate_scenes(["duck"], 12)])
    classes = {(segment.kind, segment.name) for result in results for segment in result.objects}
    assert classes == {(1, "object")}


@pytest.mark.slow
def test_a_discover_run_assigns_its_clusters_to_new_images(tmp_path):
    scenes = generate_scenes(["duck", "car", "teapot"], 10)
    new_scenes = generate_scenes(["car"], 3, seed=1)
    settings = {
        "train.steps": 0,
        "labels.inference.quality": "fast",
        "train.select_best_every": None,
        "max_images": 2,
        "views.fast": [[0.87, False]],
    }
    results = slotseg.discover([scene.image for scene in scenes], tmp_path, settings=settings)
    names = collect_predicted_names(scenes, results)
    assert sorted(map(len, names.values())) == [1, 1, 1]
    assert len(set.union(*names.values())) == 3

    model = slotseg.load(tmp_path)
    expected = {"car": names["car"]}
    batch_results = model([scene.image for scene in new_scenes])
    assert collect_predicted_names(new_scenes, batch_results) == expected
    assert collect_predicted_names(new_scenes[:1], [model(new_scenes[0].image)]) == expected
