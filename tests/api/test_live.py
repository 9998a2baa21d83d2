"""`model.tracker()` tracks frames that arrive one at a time."""

import pickle

import numpy as np
import pytest

import slotseg
from tests.helpers.squares import FRAMES


def test_live_frames_get_the_same_ids_as_a_video(blob_run, segment):
    tracker = slotseg.load(blob_run).tracker()
    buffer = np.empty_like(FRAMES[0])
    for index, expected in enumerate(segment([np.stack(FRAMES)])):
        buffer[:] = FRAMES[index]
        result = tracker.update(buffer, time=index / 5)
        assert np.array_equal(result.labels, expected.labels)
    row = result.table()[0]
    assert (row["frame"], row["time"], result.tracked) == (11, 2.2, True)


def test_with_moving_an_object_appears_once_it_has_moved(blob_run):
    tracker = slotseg.load(blob_run, moving=True).tracker()
    object_counts = [len(tracker.update(pixels).objects) for pixels in FRAMES]
    assert object_counts == sorted(object_counts)
    assert (object_counts[3], object_counts[-1]) == (0, 1)
    assert [track.id for track in tracker.tracks] == [1]


def test_tracks_report_velocity_age_and_visibility_until_max_age(blob_run):
    tracker = slotseg.load(blob_run).tracker(max_age=2)
    for index, pixels in enumerate(FRAMES):
        tracker.update(pixels, time=index / 10)
    without_red = FRAMES[0] * np.uint8([0, 1, 1])
    tracker.update(without_red, time=1.2)
    red, green = tracker.tracks
    assert isinstance(red, slotseg.TrackState)
    assert (red.age, red.is_hidden, green.is_hidden) == (12, True, False)
    assert red.velocity_per_second == pytest.approx((30, 0), abs=2)
    assert green.velocity == pytest.approx((0, 0), abs=0.01)
    tracker.update(without_red, time=1.3)
    assert [track.id for track in tracker.tracks] == [green.id]


def test_unpickled_tracker_continues_the_same_tracks(blob_run):
    tracker = slotseg.load(blob_run).tracker()
    for pixels in FRAMES[:6]:
        tracker.update(pixels)
    restored = pickle.loads(pickle.dumps(tracker))
    for pixels in FRAMES[6:]:
        assert restored.update(pixels).table() == tracker.update(pixels).table()
    assert restored.tracks == tracker.tracks


def test_invalid_arguments_are_refused(blob_run):
    model = slotseg.load(blob_run)
    with pytest.raises(slotseg.SlotsegError, match=r"max_age .* not 0"):
        model.tracker(max_age=0)
    with pytest.raises(slotseg.SlotsegError, match="one frame at a time"):
        model.tracker().update(np.stack(FRAMES))
    with pytest.raises(slotseg.SlotsegError, match=r"time .* not nan"):
        model.tracker().update(FRAMES[0], time=float("nan"))


@pytest.mark.slow
def test_supervision_counts_a_line_crossing(blob_run):
    supervision = pytest.importorskip("supervision")
    line = supervision.LineZone(supervision.Point(18, 0), supervision.Point(18, 40))
    tracker = slotseg.load(blob_run).tracker()
    for pixels in FRAMES:
        line.trigger(tracker.update(pixels).to_supervision())
    assert sorted([line.in_count, line.out_count]) == [0, 1]
