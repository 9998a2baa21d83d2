"""`segment` repeats no work, and writes the same files however often it is interrupted."""

import os
import random
import shutil
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import slotseg
from slotseg.core import distributed
from slotseg.core.hardware import select_hardware
from slotseg.core.record_log import RecordLog
from slotseg.pipeline import infer, job, renderer
from tests.helpers.blobs import BlobsMethod, generate_blobs, read_directory, write_blobs
from tests.helpers.video import write_video


class SimulatedCrash(BaseException):
    pass


class CrashInjector:
    """Counts writes to disk, and fails a chosen one as if the process had been killed."""

    def __init__(self, snapshot_directory):
        self.write_count = 0
        self._snapshot_directory = snapshot_directory
        self._before_write = None

    def wrap_write(self, write):
        def count_write(*arguments, **options):
            self.write_count += 1
            if self._before_write:
                self._before_write()
            return write(*arguments, **options)

        return count_write

    def run_until_crash(self, function, directory, write_number, error_type=SimulatedCrash):
        """Raises `error_type` at that write of `function`. Returns whether it was reached."""
        fatal_count = self.write_count + write_number

        def raise_at_fatal_write():
            if self.write_count == fatal_count:
                shutil.copytree(directory, self._snapshot_directory)
                raise error_type

        self._before_write = raise_at_fatal_write
        try:
            function()
        except SimulatedCrash:
            # A killed process runs no cleanup, so the state before the exception is restored.
            shutil.rmtree(directory)
            self._snapshot_directory.rename(directory)
            return True
        except KeyboardInterrupt:
            shutil.rmtree(self._snapshot_directory)
            return True
        finally:
            self._before_write = None
        return False


@pytest.fixture
def injector(monkeypatch, tmp_path):
    injector = CrashInjector(tmp_path / "snapshot")
    for owner, name in (RecordLog, "__setitem__"), (Path, "replace"), (os, "unlink"):
        monkeypatch.setattr(owner, name, injector.wrap_write(getattr(owner, name)))
    return injector


@pytest.mark.slow
def test_twenty_crashes_change_no_file_and_repeat_one_image_each(
    segment, injector, tmp_path, monkeypatch
):
    monkeypatch.setattr(infer, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(renderer, "_FRAMES_PER_CHUNK", 4)
    photos, out = write_blobs(tmp_path / "in", range(8)), tmp_path / "out"
    write_video(photos / "4.mp4", [generate_blobs(0, shift) for shift in range(14)])
    (photos / "5-corrupt.jpg").write_text("not an image")
    run_segment = partial(segment, photos, yolo=True, conf=0.01)
    injector.write_count = 0
    expected = run_segment(tmp_path / "expected")
    max_write_number = injector.write_count // 10

    rng = random.Random(0)
    BlobsMethod.segmented.clear()
    for _ in range(20):
        write_number = rng.randint(1, max_write_number)
        assert injector.run_until_crash(partial(run_segment, out), out, write_number)
        if (log := out / ".in-progress/.slotseg-journal").exists():
            log.write_bytes(log.read_bytes() + rng.randbytes(rng.randrange(40)))
    resumed = run_segment(out)
    assert read_directory(out) == read_directory(tmp_path / "expected")
    assert len(expected) == 22 <= len(BlobsMethod.segmented) <= 22 + 20
    assert resumed.skipped == expected.skipped != {}
    assert len(resumed[-1].proposals) == 2


@pytest.mark.slow
@pytest.mark.parametrize("error_type", [SimulatedCrash, KeyboardInterrupt])
def test_interruption_leaves_the_old_or_the_new_results(segment, injector, tmp_path, error_type):
    new_photos = write_blobs(tmp_path / "b", [1, 2], seed=1)
    segment(write_blobs(tmp_path / "a", [0, 1]), tmp_path / "old")
    # Cluster keys carry over, so the reference is an uninterrupted replacement of the old results.
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    segment(new_photos, tmp_path / "new", overwrite=True)
    versions = {name: read_directory(tmp_path / name) for name in ("old", "new")}
    out = tmp_path / "out"
    replace_results = partial(segment, new_photos, out, overwrite=True)
    outcomes = set()
    for write_number in range(9, 1000, 2):
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(tmp_path / "old", out)
        if not injector.run_until_crash(replace_results, out, write_number, error_type):
            break
        if error_type is SimulatedCrash:
            # The next command completes an interrupted swap, even if it is then refused.
            with pytest.raises(slotseg.SlotsegError, match="other images"):
                segment(generate_blobs(9), out)
        files = read_directory(out)
        files = {name: files[name] for name in files if not name.startswith(".in-progress")}
        outcomes.add(next((name for name in versions if versions[name] == files), write_number))
    assert outcomes == {"old", "new"}


def test_only_new_and_changed_files_are_segmented(segment, tmp_path):
    photos, out = write_blobs(tmp_path / "in", range(4)), tmp_path / "out"
    write_video(photos / "clip.mp4", [generate_blobs(0, shift) for shift in range(3)])
    segment(photos, out, kinds=1)
    modification_time = (out / "masks/0.png").stat().st_mtime_ns
    write_blobs(photos, [2, 7], seed=1)
    (photos / "1.png").touch()
    BlobsMethod.segmented.clear()
    segment(photos, out, kinds=1, yolo=True)
    assert BlobsMethod.segmented == ["2.png", "7.png"]
    assert (out / "masks/0.png").stat().st_mtime_ns == modification_time
    segment(photos, tmp_path / "expected", kinds=1, yolo=True)
    assert read_result_files(out) == read_result_files(tmp_path / "expected")


def read_result_files(directory):
    """Omits the files that hold cluster centroids, which an output directory keeps as it grows."""
    files = read_directory(directory)
    return {name: files[name] for name in files if name[0] != "." and name != "report.html"}


@pytest.mark.parametrize("change", ["precision", "package version"])
def test_cached_results_of_other_arithmetic_or_code_are_recomputed(
    segment, tmp_path, monkeypatch, change
):
    photos, out = write_blobs(tmp_path / "in", range(3)), tmp_path / "out"
    hardware = select_hardware("cpu")._replace(precision="fp32")
    monkeypatch.setattr(distributed, "select_hardware", lambda _: hardware)
    segment(photos, out)
    segment(photos, out)
    assert len(BlobsMethod.segmented) == 3
    if change == "precision":
        hardware = hardware._replace(precision="int8")
    else:
        monkeypatch.setattr(job.metadata, "version", lambda _: "99.0")
    segment(photos, out)
    assert len(BlobsMethod.segmented) == 6


@pytest.mark.parametrize("moving", [False, True])
def test_extended_clip_continues_its_tracks(segment, tmp_path, moving):
    frames = tmp_path / "in"
    frames.mkdir()
    run_segment = partial(segment, frames, track=True, kinds=1, moving=moving)
    for index in range(12):
        Image.fromarray(generate_blobs(0, index)).save(frames / f"{index}.png")
        if index in (1, 11):
            results = run_segment(tmp_path / "out")
    assert len(BlobsMethod.segmented) == 12
    assert len(results[0].objects) == 3
    run_segment(tmp_path / "expected")
    assert read_result_files(tmp_path / "out") == read_result_files(tmp_path / "expected")


@pytest.mark.slow
def test_recurrent_slot_model_resumes_within_a_clip(trained_run, clips, tmp_path):
    with av.open(clips / "videos/000000.mp4") as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    for name, frame_count in ("out", 2), ("out", 3), ("expected", 3):
        slotseg.segment(
            frames[:frame_count], tmp_path / name, model=trained_run[0], track=True, kinds=1
        )
    assert read_result_files(tmp_path / "out") == read_result_files(tmp_path / "expected")


def test_resumed_job_reports_a_corrupt_frame_again(segment, tmp_path):
    frames = write_blobs(tmp_path / "in", range(4))
    (frames / "1.png").write_text("not an image")
    first, second = (segment(frames, tmp_path / "out", track=True) for _ in range(2))
    assert list(first.skipped) == list(second.skipped) == ["1.png"]
    assert len(second) == len(BlobsMethod.segmented) == 3


def test_overlay_chunks_preserve_variable_frame_times(segment, tmp_path, monkeypatch):
    monkeypatch.setattr(renderer, "_FRAMES_PER_CHUNK", 3)
    times = [0, 1, 2, 9, 10, 14, 30, 31]
    clip = [generate_blobs(0, shift) for shift in range(8)]
    write_video(tmp_path / "clip.mp4", clip, times=times)
    results = segment(tmp_path / "clip.mp4", tmp_path / "out")
    with av.open(tmp_path / "out/overlays/clip.mp4") as container:
        frames = list(container.decode(video=0))
    assert [Fraction(frame.time).limit_denominator(1000) * 10 for frame in frames] == times
    for frame, result in zip(frames, results, strict=True):
        assert np.abs(frame.to_ndarray(format="rgb24") - np.array(result.plot(), int)).mean() < 6


def test_finished_video_with_moving_filter_is_never_segmented_again(segment, tmp_path):
    write_video(tmp_path / "clip.mp4", [generate_blobs(0, shift) for shift in range(12)])
    for _ in range(3):
        results = segment(tmp_path / "clip.mp4", tmp_path / "out", moving=True)
        assert (len(results[0].objects), results.skipped) == (3, {})
    assert len(BlobsMethod.segmented) == 12
