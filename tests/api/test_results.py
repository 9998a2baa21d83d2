"""The `Results` that a call returns."""

import gc
import pickle
import shutil
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import slotseg
from slotseg.pipeline import job
from slotseg.pipeline import results as results_module
from slotseg.postprocess import class_assignment
from slotseg.reporting import sampling
from tests.helpers.blobs import generate_blobs, write_blobs


def describe_result(result):
    return result.name, result.table(), result.plot().tobytes(), result.labels.tobytes()


def test_model_and_segment_give_identical_results(segment, blob_run, tmp_path):
    path = write_blobs(tmp_path / "in", range(1)) / "0.png"
    model = slotseg.load(blob_run)
    results = [model(path), model([path])[0], segment(path)[0], segment(path, tmp_path / "out")[0]]
    for result in results:
        assert describe_result(result) == describe_result(results[0])
        assert result.labels.dtype == np.uint8
        assert np.array_equal(result.objects[0].vector, results[0].objects[0].vector)


def test_in_memory_calls_encode_no_image(segment, blob_run, monkeypatch):
    saved_images = []
    monkeypatch.setattr(Image.Image, "save", lambda *arguments, **_: saved_images.append(arguments))
    images = [generate_blobs(seed) for seed in range(2)]
    model = slotseg.load(blob_run)
    results = [model(images[0]), *model(images), *segment(images, track=True)]
    assert [len(result.objects) for result in results] == [3] * 5
    assert saved_images == []


def test_results_are_independent_of_later_calls_and_of_their_files(segment, tmp_path):
    images = [Image.fromarray(generate_blobs(seed)) for seed in (0, 1)]
    results = [segment(image, tmp_path / "out", overwrite=True) for image in images]
    shutil.rmtree(tmp_path / "out")
    actual = [describe_result(result) for (result,) in results]
    assert actual == [describe_result(segment(image)[0]) for image in images]
    assert actual[0] != actual[1]


def test_plot_refuses_a_changed_input_file(segment, tmp_path):
    results = segment(write_blobs(tmp_path, [0]))
    write_blobs(tmp_path, [0], seed=1)
    with pytest.raises(slotseg.SlotsegError, match="has changed since"):
        results[0].plot()


def test_spooled_results_pickle_and_leak_no_file(segment, tmp_path, monkeypatch):
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    monkeypatch.setattr(results_module, "MAX_BYTES_IN_MEMORY", 1000)
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    photos = write_blobs(tmp_path / "in", range(3))
    descriptor_count = len(list(Path("/dev/fd").iterdir()))
    results = segment([photos, generate_blobs(5)], tmp_path / "out")
    copy = pickle.loads(pickle.dumps(results))
    assert len(list(Path("/dev/fd").iterdir())) == descriptor_count
    assert len(list(temporary_directory.iterdir())) == 2

    expected = list(map(describe_result, results))
    del results
    gc.collect()
    assert len(list(temporary_directory.iterdir())) == 1
    assert list(map(describe_result, copy)) == expected
    assert repr(copy) == "<Results of 4 images: 12 objects, 0 files skipped>"


def test_pickled_frame_excludes_the_rest_of_its_clip(segment):
    clip = np.stack([generate_blobs(0, shift) for shift in range(20)])
    result = segment([clip])[7]
    assert len(pickle.dumps(result)) < 2 * clip[0].nbytes
    assert describe_result(pickle.loads(pickle.dumps(result))) == describe_result(result)


@pytest.mark.slow
@pytest.mark.parametrize("writes_files", [False, True])
def test_memory_use_is_independent_of_the_image_count(segment, tmp_path, monkeypatch, writes_files):
    """Each label map exceeds 3 kB in any encoding, and the fixed-size buffers are scaled down."""
    for module in results_module, job:
        monkeypatch.setattr(module, "MAX_BYTES_IN_MEMORY", 1000)
    monkeypatch.setattr(class_assignment, "_SAMPLE_SIZE", 10)
    monkeypatch.setattr(sampling, "_MAX_IMAGES_WITHOUT_SAMPLING", 1)
    for name in "_UNIFORM_SAMPLE_SIZE", "_LOW_CONFIDENCE_SAMPLE_SIZE", "_CLASS_SAMPLE_SIZE":
        monkeypatch.setattr(sampling, name, 1)
    mask = np.random.default_rng(0).random((200, 200)) < 0.5
    mask[::2] = mask[:, 0] = True
    peak_bytes = []
    for image_count in 1, 10, 100:
        photos = tmp_path / str(image_count)
        photos.mkdir()
        for index in range(image_count):
            Image.fromarray(mask).save(photos / f"{index}.png")
        tracemalloc.start()
        segment(photos, tmp_path / f"out-{image_count}" if writes_files else None)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (peak_bytes[2] - peak_bytes[1]) / 90 < 3000
