"""Masks are propagated between key frames, and reconciled with the detections on them."""

import json
import pickle
from functools import partial

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from skimage import draw

import slotseg
from slotseg.core.segmentation import Prediction
from slotseg.methods.instance.config import InstanceConfig
from slotseg.methods.instance.model import SHIPPED_RUN
from slotseg.runs.run import Run
from slotseg.tracking.group_splitting import split_upright_groups
from slotseg.tracking.key_frames import MaskPropagator
from slotseg.tracking.tracker import Tracker
from tests.helpers.streets import generate_background

BACKGROUND = generate_background(margin=60)
SHAPE = 120, 160
COLORS = [(255, 0, 0), (0, 0, 255)]


def draw_frame(centers, pan=0, radius=12):
    """Returns a frame with a disc at each (row, column) of `centers`, and its ground truth."""
    pixels = BACKGROUND[: SHAPE[0], pan : pan + SHAPE[1]].copy()
    labels = np.zeros(SHAPE, np.uint8)
    for label, center in enumerate(centers, 1):
        disc = draw.disk(center, radius, shape=SHAPE)
        pixels[disc], labels[disc] = COLORS[label - 1], label
    return pixels, labels


def build_prediction(labels):
    return Prediction(labels, np.ones((3, 1)), np.ones(3), 0)


def track_frames(frames, interval):
    """Returns the tracked label maps, the key frame indices and the tracker.

    Each of `frames` is its pixels and the labels that the model would detect.
    """
    propagator, tracker, label_maps, key_indices = MaskPropagator(), Tracker(), [], []
    for index, (pixels, labels) in enumerate(frames):

        def detect(index=index, labels=labels):
            key_indices.append(index)
            return build_prediction(labels)

        detections = None if index % interval else detect()
        masks = propagator.advance_frame(pixels, detections, detect, lambda item: item)
        slot_ids = tracker.update_tracks(masks.to_prediction(), pixels, None, masks)
        propagator.record_track_ids(slot_ids)
        propagator = MaskPropagator.from_state_dict(propagator.state_dict())
        label_maps.append(masks.to_prediction().to_segmentation("", slot_ids).labels)
    return label_maps, key_indices, tracker


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


@pytest.mark.parametrize("seed", range(5))
def test_masks_and_velocities_follow_objects_under_a_panning_camera(seed):
    rng = np.random.default_rng(seed)
    velocities, pan = rng.integers(-3, 4, (2, 2)), int(rng.integers(4))
    starts = np.array([(60, 40), (60, 120)])
    frames = [draw_frame(starts + index * velocities, index * pan) for index in range(8)]
    label_maps, key_indices, tracker = track_frames(frames, interval=8)
    assert key_indices == [0]
    for label in 1, 2:
        assert compute_iou(label_maps[-1] == label, frames[-1][1] == label) > 0.95
    expected = velocities[:, ::-1] + (pan, 0)
    actual = np.array([track.velocity for track in tracker.list_tracks()])
    assert actual == pytest.approx(expected, abs=0.3)


def test_an_object_that_appears_or_vanishes_does_so_in_that_frame():
    frames = [draw_frame([(60, 40), (60, 120)][:count]) for count in (1, 1, 1, 2, *[2] * 12, 1)]
    label_maps, key_indices, _ = track_frames(frames, interval=30)
    assert key_indices == [0, 3, 16]
    for label_map, (_, expected) in zip(label_maps, frames, strict=True):
        assert np.array_equal(label_map, expected)


def test_a_change_of_frame_size_starts_from_new_detections():
    pixels, labels = draw_frame([(60, 40)])
    label_maps, key_indices, _ = track_frames([(pixels, labels), (pixels[9:], labels[9:])], 6)
    assert key_indices == [0, 1]
    assert np.array_equal(label_maps[1], 2 * labels[9:])


@pytest.mark.parametrize(("detected_count", "expected_count"), [(1, 2), (3, 6), (5, 10), (9, 14)])
def test_a_missed_object_survives_as_long_as_it_was_confirmed(detected_count, expected_count):
    frames = [draw_frame([(60, 40 + index)]) for index in range(16)]
    frames[detected_count:] = [(pixels, 0 * labels) for pixels, labels in frames[detected_count:]]
    label_maps, _, _ = track_frames(frames, interval=2)
    expected = [1] * expected_count + [0] * (16 - expected_count)
    assert [label_map.max() for label_map in label_maps] == expected


def test_confirmed_objects_that_the_model_merges_stay_apart():
    frames = [draw_frame([(60, 50 + index), (60, 91 - index)]) for index in range(9)]
    pixels, expected = frames[-1]
    label_maps, _, _ = track_frames([*frames[:-1], (pixels, np.minimum(expected, 1))], interval=4)
    assert np.array_equal(label_maps[-1], expected)


def test_a_fragment_that_the_model_splits_off_stays_with_its_object():
    frames = [draw_frame([(60, 40 + index)]) for index in range(5)]
    pixels, expected = frames[-1]
    detected = expected.copy()
    detected[:54] *= 2
    label_maps, _, _ = track_frames([*frames[:-1], (pixels, detected)], interval=4)
    assert np.array_equal(label_maps[-1], expected)


def test_a_mask_grows_with_an_object_that_approaches():
    texture = np.random.default_rng(0).integers(0, 256, (6, 6, 3), np.uint8)
    frames = []
    for size in 50, 54, 58, 62:
        pixels, labels = draw_frame([])
        window = np.s_[60 - size // 2 : 60 + size // 2, 80 - size // 2 : 80 + size // 2]
        pixels[window], labels[window] = Image.fromarray(texture).resize((size, size)), 1
        frames.append((pixels, labels))
    label_maps, key_indices, _ = track_frames(frames, interval=8)
    assert key_indices == [0]
    # A mask of constant size would have 0.65.
    assert compute_iou(label_maps[-1] == 1, frames[-1][1] == 1) > 0.85


def test_an_object_with_another_embedding_does_not_inherit_an_id():
    pixels, labels = draw_frame([(60, 40)])
    propagator, tracker, ids = MaskPropagator(), Tracker(), []
    for vector in (1, 0), (1, 0), (0.5, 0.866):
        detections = Prediction(labels, np.array([vector] * 2), np.ones(2), 0)
        masks = propagator.advance_frame(pixels, detections, None, None)
        slot_ids = tracker.update_tracks(masks.to_prediction(), pixels, None, masks)
        propagator.record_track_ids(slot_ids)
        ids.append(slot_ids[1])
    assert ids == [1, 1, 2]


def test_only_a_mask_that_deforms_is_refined():
    propagator, rng = MaskPropagator(), np.random.default_rng(0)
    for _ in range(4):
        pixels, labels = draw_frame([(60, 40), (60, 120)])
        pixels[labels == 2, 1] = rng.integers(0, 80, (labels == 2).sum())
        detect = partial(build_prediction, labels)
        masks = propagator.advance_frame(
            pixels, None, detect, lambda item: item._replace(slot_map=0 * item.slot_map)
        )
    assert np.array_equal(masks.slot_map, labels == 1)


def draw_ellipses(columns, radii):
    slot_map = np.zeros((100, 200), np.uint8)
    for column in columns:
        slot_map[draw.ellipse(50, column, *radii)] = 1
    return Prediction(slot_map, np.eye(2), np.array([1, 0.7]), 0)


@pytest.mark.parametrize("columns", [(40, 60), (40, 60, 80), (40, 60, 120)])
def test_upright_objects_side_by_side_are_split(columns):
    group = draw_ellipses(columns, (40, 11))
    result = split_upright_groups(group)
    assert np.array_equal(result.slot_map > 0, group.slot_map > 0)
    slots = range(1, len(result.vectors))
    centers = ndimage.center_of_mass(group.slot_map, result.slot_map, slots)
    assert sorted(column for _, column in centers) == pytest.approx(columns, abs=1)
    assert result.confidences[1:].tolist() == [0.7] * len(columns)


@pytest.mark.parametrize(("columns", "radii"), [((50,), (40, 11)), ((50, 88), (20, 20))])
def test_one_upright_object_and_one_of_round_parts_stay_whole(columns, radii):
    assert len(split_upright_groups(draw_ellipses(columns, radii)).vectors) == 2


def test_a_body_on_two_legs_stays_whole():
    body = draw_ellipses((40, 70), (40, 11))
    body.slot_map[10:45, 40:70] = 1
    assert len(split_upright_groups(body).vectors) == 2


@pytest.mark.parametrize("use_refiner", [True, False])
def test_a_run_from_before_key_frames_keeps_its_results(use_refiner, tmp_path):
    assert SHIPPED_RUN.read_config(InstanceConfig).inference.key_frame_interval > 1
    header = json.loads((SHIPPED_RUN.directory / "config.json").read_text())
    del header["settings"]["inference"]["key_frame_interval"]
    header["settings"]["inference"] |= {"use_refiner": use_refiner, "refine_in_clips": True}
    (tmp_path / "config.json").write_text(json.dumps(header))
    inference = Run(tmp_path).read_config(InstanceConfig).inference
    assert (inference.key_frame_interval, inference.refine_in_clips) == (1, not use_refiner)


@pytest.mark.slow
def test_a_video_and_a_pickled_live_tracker_run_the_model_on_the_same_key_frames(monkeypatch):
    frames = [np.full((*SHAPE, 3), 60, np.uint8) for _ in range(9)]
    for index, pixels in enumerate(frames):
        pixels[draw.disk((60, 40 + 4 * index), 22)] = 220, 60, 40
    model, calls = slotseg.load(), []
    network = model.segmenter.model
    propose_masks = network.propose_masks
    monkeypatch.setattr(network, "propose_masks", lambda x: calls.append(x) or propose_masks(x))
    results = model([np.stack(frames)])
    assert len(calls) == 3
    tracker = model.tracker()
    for index, (pixels, expected) in enumerate(zip(frames, results, strict=True)):
        if index == 3:
            tracker = pickle.loads(pickle.dumps(tracker))
        assert np.array_equal(tracker.update(pixels).labels, expected.labels)
        assert compute_iou(expected.labels == 1, pixels[..., 0] > 100) > 0.93
    assert tracker.tracks[0].velocity == pytest.approx((4, 0), abs=0.3)
