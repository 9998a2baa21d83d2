"""Packing clips into one array."""

import numpy as np
import pytest
from PIL import Image

from slotseg import SlotsegError
from slotseg.datasets.clips import find_clips, raise_unless_too_short
from slotseg.io.sources import log_unreadable
from slotseg.methods.leakage import hash_image
from slotseg.methods.video_prediction.dataset import pack_clips


def build_frame(grey_level):
    return np.full((16, 20, 3), grey_level, np.uint8)


def write_clips(directory, grey_levels_by_name):
    for name, grey_levels in grey_levels_by_name.items():
        (directory / name).mkdir()
        for level in grey_levels:
            Image.fromarray(build_frame(level)).save(directory / name / f"{level}.png")


def test_short_and_corrupt_clips_are_named_and_windows_stay_within_a_clip(tmp_path, capsys):
    write_clips(tmp_path, {"a": range(4), "b": range(10, 14), "c": [20], "d": range(30, 33)})
    (tmp_path / "b/12.png").write_text("not an image")
    clips = find_clips(tmp_path, log_unreadable)
    for _ in "decoded", "cached":
        packed = pack_clips(clips, 8, 3, log_unreadable).packed
        assert packed.frames[packed.list_window_starts(3, 1), 0, 0, 0].tolist() == [0, 1, 30]
        errors = capsys.readouterr().err
        assert "Skipped b: " in errors and "Skipped c: it has 1 of the 3 frames" in errors
    with pytest.raises(SlotsegError, match="b cannot be read"):
        pack_clips(clips, 8, 3, raise_unless_too_short)
    with pytest.raises(SlotsegError, match="No clip is readable and has 9 frames"):
        pack_clips(clips, 8, 9, log_unreadable)


def test_one_uncropped_frame_in_each_window_length_identifies_a_clip(tmp_path):
    write_clips(tmp_path, {"a": range(9), "b": range(20, 24)})
    dataset = pack_clips(find_clips(tmp_path, log_unreadable), 8, 3, log_unreadable)
    expected = [hash_image(build_frame(level)) for level in (0, 3, 6, 8, 20, 23)]
    assert dataset.list_identifying_digests(3) == sorted(expected)
