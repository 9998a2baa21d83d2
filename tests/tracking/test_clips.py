"""Generated clips, tracked with a trained model."""

import json
from itertools import pairwise

import av
import numpy as np
import pytest
from pycocotools.coco import COCO

import slotseg
from slotseg.datasets.clips import find_clips, raise_unless_too_short
from slotseg.synthetic.scenes.motion import generate_clip
from tests.helpers.video import write_video

FRAMES = [scene.image for scene in generate_clip(4, 1, 96, 5)]


def compute_label_persistence(results):
    return np.mean([first.labels == second.labels for first, second in pairwise(results)])


@pytest.mark.slow
def test_segment_tracks_a_video_and_writes_its_overlay(trained_run, tmp_path):
    model, output_directory = trained_run[0], tmp_path / "out"
    frames = [pixels[:95, :93].copy() for pixels in FRAMES]
    write_video(tmp_path / "clip.mp4", frames)
    for _ in range(2):
        results = slotseg.segment(tmp_path, output_directory, model=model)
    assert len(results) == 5
    with av.open(output_directory / "overlays/clip.mp4") as overlay:
        assert [frame.width for frame in overlay.decode(video=0)] == [94] * 5
        assert overlay.streams.video[0].average_rate == 10
    coco, last = COCO(output_directory / "annotations.json"), results[4]
    assert coco.dataset["videos"][0]["overlay_file"] == "overlays/clip.mp4"
    for annotation in coco.imgToAnns[5]:
        assert np.array_equal(coco.annToMask(annotation), last.labels == annotation["label"])
    assert [segment.area for segment in last.segments] == last.masks.sum((1, 2)).tolist()

    tracked = slotseg.segment(frames, model=model, track=True)
    assert np.array_equal(tracked[4].labels, last.labels)
    untracked = slotseg.segment(
        tmp_path, output_directory, model=model, track=False, overwrite=True
    )
    assert np.array_equal(untracked[4].labels, slotseg.segment(frames, model=model)[4].labels)
    assert not (output_directory / "overlays/clip.mp4").exists()
    assert compute_label_persistence(tracked) > max(0.8, compute_label_persistence(untracked) + 0.1)


@pytest.mark.slow
def test_eval_scores_whole_clips(run_command, trained_run, tmp_path):
    data = slotseg.scenes(tmp_path, count=2, size=96, frames=5, seed=4)
    scores = json.loads(run_command("eval", trained_run[0], data, "--json")[1])
    assert (scores["images"], scores["whole_clip"]["images"]) == (10, 2)
    assert scores["whole_clip"]["fg_ari"] > 0.85 * scores["fg_ari"] > 30
    assert slotseg.segment(data, model=trained_run[0], track=False).scores.images == 10


def test_corrupt_frame_is_skipped_by_segment_and_stops_a_clip_reader(segment, tmp_path):
    path = tmp_path / "clip.mp4"
    write_video(path, FRAMES)
    with av.open(path) as video:
        packet = [packet for packet in video.demux() if packet.size][3]
        start, length = packet.pos + packet.size // 2, packet.size // 3
    content = bytearray(path.read_bytes())
    content[start : start + length] = b"\0\0\1".ljust(length, b"\xff")
    path.write_bytes(content)
    results = segment(path)
    assert (len(results), list(results.skipped)) == (4, ["clip.mp4/000003"])
    with pytest.raises(slotseg.SlotsegError, match="corrupt at frame 3"):
        list(find_clips(path, raise_unless_too_short)[0].read(range(5)))
