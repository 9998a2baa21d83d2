"""Runs that released commits stored must open and give the results that those commits gave.

Each archive in `stored_runs` holds toy runs that one commit trained in fp32, and in
`expected/NAME.npz` that commit's outputs. Large tensors were rounded to eight bits before they
were saved, so that they compress. The archives must never be regenerated with later code.
"""

import tarfile

import numpy as np
import pytest

import slotseg
from tests.helpers.backbone import write_backbone
from tests.helpers.blobs import read_directory
from tests.helpers.paths import STORED_RUNS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fp32_cpu")]

IMAGE = STORED_RUNS / "image.png"
COMMITS = ["29597ac", "8b6ec84"]
IMAGE_DECODER_RUNS = [
    "mae-predictive-prior",
    "modulated-predictor",
    "centred-prior",
    "invariant-slots",
    "diffusion-decoder",
    "vit-transformer-decoder",
    "vqa",
]
SLOT_RUNS = ["adapter-seeded", "adapter-cosine-prior", "feature-decoder", *IMAGE_DECODER_RUNS]
VIDEO_RUNS = ["flow", "svg-lp", "vgg-control", "perceptual-slots"]


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    for commit in COMMITS:
        with tarfile.open(STORED_RUNS.parent / f"{commit}.tar.xz") as archive:
            archive.extractall(directory, filter="data")
    write_backbone(directory / "backbone.safetensors")
    return directory


@pytest.fixture
def stored_run(archives, commit, name):
    """The run's directory and expected outputs. Reading a run must not modify it."""
    directory = archives / commit / name
    files = read_directory(directory)
    yield directory, dict(np.load(archives / commit / "expected" / f"{name}.npz"))
    assert read_directory(directory) == files


def match_segments(result, expected):
    """Asserts equal masks up to relabelling, and returns the segment for each expected id."""
    segments_by_id = {segment.id: segment for segment in result.segments}
    masks = [expected["labels"] == label for label in expected["ids"]]
    segments = [segments_by_id[np.bincount(result.labels[mask]).argmax()] for mask in masks]
    assert sorted(segment.id for segment in segments) == sorted(segments_by_id)
    matching_pixels = sum(
        (result.labels[mask] == segment.id).sum()
        for mask, segment in zip(masks, segments, strict=True)
    )
    assert matching_pixels >= 0.998 * result.labels.size
    return segments


def assert_same_segmentation(result, expected):
    segments = match_segments(result, expected)
    confidences = [segment.confidence for segment in segments]
    np.testing.assert_allclose(confidences, expected["confidences"], atol=2e-3)
    vectors = [segment.vector for segment in segments]
    np.testing.assert_allclose(vectors, expected["vectors"], atol=2e-3)


def assert_same_pixels(actual, expected):
    assert actual.shape == expected.shape
    differences = np.abs(actual.astype(int) - expected)
    assert differences.max() <= 1
    assert differences.mean() < 0.02


@pytest.mark.parametrize("commit", COMMITS)
@pytest.mark.parametrize("name", SLOT_RUNS)
def test_a_slot_run_gives_the_same_segments(stored_run):
    directory, expected = stored_run
    (result,) = slotseg.segment(IMAGE, model=directory)
    assert_same_segmentation(result, expected)


@pytest.mark.parametrize("commit", COMMITS)
@pytest.mark.parametrize("name", IMAGE_DECODER_RUNS)
def test_an_image_decoder_composes_the_same_pixels(stored_run):
    directory, expected = stored_run
    (composed,) = slotseg.compose(directory, IMAGE, count=1)
    assert_same_pixels(composed, expected["composed"])


@pytest.mark.parametrize("commit", COMMITS)
@pytest.mark.parametrize("name", ["vqa"])
def test_a_vqa_run_gives_the_same_answers(stored_run):
    directory, expected = stored_run
    answers = [slotseg.ask(directory, IMAGE, str(question)) for question in expected["questions"]]
    assert answers == expected["answers"].tolist()


@pytest.mark.parametrize("commit", COMMITS)
@pytest.mark.parametrize("name", VIDEO_RUNS)
def test_a_video_run_predicts_the_same_frames(stored_run):
    directory, expected = stored_run
    sample_count = len(expected["frames"])
    frames = slotseg.predict(directory, list(expected["context"]), samples=sample_count)
    assert_same_pixels(frames, expected["frames"])


@pytest.mark.parametrize(
    ("commit", "name"),
    [
        ("29597ac", "instance"),
        ("8b6ec84", "instance"),
        ("8b6ec84", "finetuned-on-labels"),
        ("8b6ec84", "finetuned-on-examples"),
        ("8b6ec84", "motion"),
    ],
)
def test_an_instance_run_gives_the_same_segments(stored_run, archives, name):
    directory, expected = stored_run
    settings = {"teacher.weights": archives / "backbone.safetensors"}
    (result,) = slotseg.segment(expected.get("image", IMAGE), model=directory, settings=settings)
    assert_same_segmentation(result, expected)
    if name.startswith("finetuned"):
        names = [segment.name or "" for segment in match_segments(result, expected)]
        assert names == expected["names"].tolist()
