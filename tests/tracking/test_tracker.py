"""The tracker keeps each object's id within a shot, and never reuses one."""

import numpy as np
import pytest

from slotseg.core.palette import decode_labels, encode_labels
from slotseg.core.segmentation import Prediction
from slotseg.tracking.amodal_boxes import interpolate_amodal_boxes
from slotseg.tracking.tracker import Tracker
from tests.helpers.streets import generate_background

BACKGROUND = generate_background(margin=60)
COLORS = {"red": (255, 0, 0), "also red": (255, 0, 0), "blue": (0, 0, 255)}


class Scene:
    """Draws squares and tracks them, restoring the tracker from its state after every frame.

    The slots come in a new order in each frame, and all have the same embedding.
    """

    def __init__(self, tracker=None):
        self.tracker = tracker or Tracker()
        self._rng = np.random.default_rng(0)

    def track_frame(self, squares, background=BACKGROUND[:120, :160], time=None):
        """Returns the id of each square. `squares` maps a name in COLORS to a left edge."""
        background_slot, *slots = self._rng.permutation(4).tolist()
        pixels = background.copy()
        slot_map = np.full(pixels.shape[:2], background_slot)
        for slot, (name, left) in zip(slots, squares.items(), strict=False):
            slot_map[20:28, left : left + 8] = slot
            pixels[20:28, left : left + 8] = COLORS[name]
        prediction = Prediction(slot_map, np.ones((4, 1)), np.ones(4), background_slot)
        slot_ids = self.tracker.update_tracks(prediction, pixels, time)
        assert slot_ids[background_slot] == 0
        self.labels = prediction.to_segmentation("", slot_ids).labels
        self.tracker = Tracker.from_state_dict(self.tracker.state_dict())
        return {name: int(self.labels[24, left + 4]) for name, left in squares.items()}


def track_frames(frames, tracker=None):
    scene = Scene(tracker)
    return [scene.track_frame(squares) for squares in frames]


def test_hidden_object_is_found_at_its_extrapolated_position():
    frames = [{} if 8 <= index < 16 else {"red": 5 * index} for index in range(20)]
    assert {ids["red"] for ids in track_frames(frames) if ids} == {1}


def test_identical_objects_that_cross_keep_their_ids():
    frames = [{"red": 4 * index, "also red": 80 - 4 * index} for index in range(21)]
    frames[9:12] = [{}] * 3
    ids = track_frames(frames)
    assert ids[0] == ids[-1]


def test_object_that_follows_a_panning_camera_has_moved():
    scene = Scene()
    ids = [
        scene.track_frame({"red": 60, "blue": 140 - pan}, BACKGROUND[:120, pan : pan + 160])
        for pan in range(0, 45, 3)
    ]
    assert ids[0] == ids[-1]
    assert scene.tracker.moved_ids == {ids[0]["red"]}
    velocities = {track.id: track.velocity for track in scene.tracker.list_tracks()}
    assert velocities[ids[0]["red"]] == pytest.approx((3, 0), abs=0.2)
    assert velocities[ids[0]["blue"]] == pytest.approx((0, 0), abs=0.2)


def test_ids_survive_motion_and_a_short_absence():
    frames = [{"red": 2 * index, "blue": 40} for index in range(10)]
    frames += [{"blue": 40}] * 5 + [{"red": 28, "blue": 40}]
    ids = track_frames(frames)
    assert {frame_ids.get("red") for frame_ids in ids} == {ids[0]["red"], None}
    assert {frame_ids["blue"] for frame_ids in ids} == {3 - ids[0]["red"]}


@pytest.mark.parametrize(
    "later_frames",
    [[{"blue": 0}], [{"red": 40}], [{}] * 40 + [{"red": 0}]],
    ids=["other color", "distant", "late"],
)
def test_new_objects_get_new_ids(later_frames):
    assert list(track_frames([{"red": 0}, *later_frames])[-1].values()) == [2]


@pytest.mark.parametrize(("hidden_frame_count", "expected_id"), [(2, 1), (3, 2)])
def test_track_ends_after_max_age_frames(hidden_frame_count, expected_id):
    frames = [{"red": 50}] * 3 + [{}] * hidden_frame_count + [{"red": 50}]
    assert track_frames(frames, Tracker(max_age=3))[-1] == {"red": expected_id}


def test_ids_continue_past_16_bits():
    state = Tracker(max_age=1).state_dict() | {"last_id": np.array([65_533])}
    scene = Scene(Tracker.from_state_dict(state))
    ids = [scene.track_frame({"red": 40 * (index % 2)})["red"] for index in range(5)]
    assert ids == list(range(65_534, 65_539))
    assert np.unique(decode_labels(encode_labels(scene.labels))).tolist() == [0, 65_538]


@pytest.mark.parametrize(
    ("next_background", "expected_id"),
    [
        (255 - BACKGROUND[:120, :160], 2),
        (generate_background(seed=1), 2),
        (BACKGROUND[:120, :160] // np.uint8([2, 1, 1]), 2),
        (BACKGROUND[:100, :160], 2),
        ((BACKGROUND[:120, :160] * 0.75).astype(np.uint8), 1),
    ],
    ids=["inverted", "other texture", "other color", "other size", "exposure step"],
)
def test_tracks_end_at_a_scene_cut(next_background, expected_id):
    scene = Scene()
    assert [scene.track_frame({"red": 50})["red"] for _ in range(3)] == [1] * 3
    ids = [scene.track_frame({"red": 50}, next_background)["red"] for _ in range(3)]
    assert ids == [expected_id] * 3


@pytest.mark.parametrize(
    ("times", "expected_ids"),
    [
        ([0, 0.1, 0.2, 600, 600.1], [1, 1, 1, 2, 2]),
        ([0, 0.1, 0.2, 2.2, 2.3], [1] * 5),
        ([0, 600, 1200, 1800, 2400], [1] * 5),
        ([0, 0.001, 0.002, 0.5, 0.501], [1] * 5),
        ([5, 5, 5, 0, None], [1] * 5),
    ],
    ids=["long gap", "short gap", "time-lapse", "bursts", "unordered"],
)
def test_tracks_end_at_a_gap_of_max_age_frames(times, expected_ids):
    scene = Scene()
    assert [scene.track_frame({"red": 50}, time=time)["red"] for time in times] == expected_ids


def test_track_state_follows_a_hidden_object():
    scene = Scene()
    assert scene.tracker.list_tracks() == []
    for index in range(15):
        scene.track_frame({"red": 4 * index} if index < 12 else {}, time=index / 5)
        (track,) = scene.tracker.list_tracks()
        assert (track.id, track.age, track.is_hidden) == (1, index, index >= 12)
    assert (track.hidden_frames, track.has_moved) == (3, True)
    assert track.box == pytest.approx((56, 20, 8, 8), abs=0.5)
    assert track.velocity == pytest.approx((4, 0), abs=0.1)
    assert track.velocity_per_second == pytest.approx((20, 0), abs=0.5)


def build_rows(widths):
    """Returns one track's rows. A width of 0 leaves its frame out."""
    rows = [(frame, 1, 2 * frame, 5, width, 20, 0.9) for frame, width in enumerate(widths, 1)]
    return np.array([row for row in rows if row[4]])


def test_amodal_boxes_are_interpolated_during_an_occlusion():
    rows = interpolate_amodal_boxes(build_rows([10] * 6 + [3, 0, 0, 3] + [10] * 6))
    assert rows[:, :6].tolist() == [[frame, 1, 2 * frame, 5, 10, 20] for frame in range(1, 17)]
    assert np.flatnonzero(rows[:, 6] == 0).tolist() == [6, 7, 8, 9]


def test_amodal_boxes_follow_an_object_that_shrinks_slowly():
    rows = build_rows([*range(50, 10, -1), *range(10, 50)])
    assert np.array_equal(interpolate_amodal_boxes(rows), rows)
    assert interpolate_amodal_boxes(np.zeros((0, 7))).shape == (0, 7)
