"""`eval`, `compose` and `report` on slot runs."""

import csv
import json
import shutil
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import slotseg
from slotseg.api.methods import open_method
from slotseg.core.errors import SlotsegError
from slotseg.core.hardware import select_hardware
from slotseg.methods.slots import generation_scores
from slotseg.methods.slots.composer import Composer
from slotseg.methods.slots.decoders.mixture import MixtureDecoder
from slotseg.runs.run import Run
from tests.helpers.settings import build_toy_settings, format_set_options

pytestmark = pytest.mark.slow

RECIPE = "scenes/predictive-prior"


def read_json_record(run, name):
    return json.loads((run / "records" / f"{name}.json").read_text("utf-8"))


@pytest.fixture(scope="module", autouse=True)
def shrink_frechet_extractor():
    extractor = generation_scores._EXTRACTOR.replace(patches=16)
    with mock.patch.object(generation_scores, "_EXTRACTOR", extractor):
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return slotseg.scenes(tmp_path_factory.mktemp("data"), count=30, size=32)


@pytest.fixture(scope="module")
def runs(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    variants = {"<i>first": {}, "second": {"seed": 1}, "low": {"prior.threshold": 0.1}}
    for name, overrides in variants.items():
        slotseg.train(
            RECIPE, data, directory / name, settings=build_toy_settings(RECIPE) | overrides
        )
    slotseg.train(
        "scenes/vqa",
        data,
        directory / "vqa",
        steps=30,
        slots_from=directory / "second",
        settings={"model.width": 32, "train.batch_size": 32},
    )
    return directory


def test_eval_scores_only_unseen_images(runs, data, scenes):
    scores = slotseg.eval(runs / "second", data)
    stored = read_json_record(runs / "second", "evaluation")
    assert (scores.mbo, scores.generation) == (stored["mbo"], stored["generation"])
    assert (scores.images, set(scores.by_mask)) == (3, {"attention", "decoder", "branch"})
    assert slotseg.eval(runs / "second", scenes).images == 10


def test_mse_is_that_of_the_reconstructions(runs, data, tmp_path):
    path = data / "images/000029.png"
    (reconstruction,) = slotseg.compose(runs / "second", path, count=1)
    for name in "images", "masks":
        (tmp_path / name).mkdir()
        shutil.copy(data / name / path.name, tmp_path / name)
    expected = np.square(reconstruction.astype(float) - np.array(Image.open(path))).mean()
    assert slotseg.eval(runs / "second", tmp_path).generation["mse"] == pytest.approx(expected)


def test_eval_gives_mask_scores_when_lpips_cannot_be_downloaded(runs, data, monkeypatch):
    expected = slotseg.eval(runs / "second", data).mbo
    offline = mock.Mock(side_effect=SlotsegError("The weights could not be downloaded."))
    monkeypatch.setattr(generation_scores, "Lpips", offline)
    scores = slotseg.eval(runs / "second", data)
    assert (scores.mbo, scores.generation) == (expected, None)


def test_compose_mixes_removes_and_swaps(run_command, runs, data, tmp_path):
    run, image = runs / "second", data / "images/000000.png"
    assert run_command("compose", run, data, "--out", tmp_path, "--count", 4)[0] == 0
    mixtures = [Image.open(tmp_path / f"images/{index}.png") for index in range(4)]
    assert np.array_equal(mixtures, slotseg.compose(run, data, count=4))
    assert not np.array_equal(mixtures, slotseg.compose(run, data, count=4, seed=1))
    expected_labels = slotseg.segment(image, model=run)[0].labels
    assert np.array_equal(Image.open(tmp_path / "masks/0.png"), expected_labels)

    (reconstruction,) = slotseg.compose(run, image, count=1)
    (swapped_with_itself,) = slotseg.compose(run, image, count=1, swap=(0, 0))
    (removed,) = slotseg.compose(run, image, count=1, remove=0)
    assert np.abs(swapped_with_itself.astype(int) - reconstruction).max() <= 1
    assert (removed != reconstruction).any()
    with pytest.raises(SlotsegError, match="has no segment 40"):
        slotseg.compose(run, image, remove=40)
    with pytest.raises(SlotsegError, match="earlier compositions"):
        slotseg.compose(run, image, tmp_path)


def test_edits_render_exactly_the_selected_slots(runs, data, monkeypatch):
    rendered, render = [], MixtureDecoder.render_slots

    def record_slots(decoder, slots):
        rendered.append(slots.vectors)
        return render(decoder, slots)

    monkeypatch.setattr(MixtureDecoder, "render_slots", record_slots)
    images = np.stack([Image.open(data / f"images/00000{index}.png") for index in range(2)])
    composer = Composer(open_method(Run(runs / "second"), select_hardware("cpu")).load({}), images)
    composer.render_reconstructions()
    composer.render_edit(0, 3, None)
    composer.render_edit(0, 3, (1, 5))
    (first, second), (removed,), (swapped,) = rendered
    remaining = [*first[:3].tolist(), *first[4:].tolist()]
    assert removed.tolist() == remaining
    assert swapped.tolist() == [*remaining, second[5].tolist()]


def test_runs_refuse_what_they_cannot_do(runs, trained_run, data):
    with pytest.raises(SlotsegError, match="no decoder that generates images"):
        slotseg.compose(trained_run[0], data)
    with pytest.raises(SlotsegError, match="cannot change their number"):
        slotseg.segment(data, model=runs / "second", slots=3)
    with pytest.raises(SlotsegError, match="does not answer questions"):
        slotseg.ask(runs / "second", data / "images/000000.png", "Why?")


def test_report_compares_runs(run_command, runs, tmp_path):
    paths = [runs / name for name in ("<i>first", "second", "low", "vqa")]
    assert run_command("report", *paths, "--out", tmp_path / "page.html")[0] == 0
    page = (tmp_path / "page.html").read_text("utf-8")
    first, second = (read_json_record(run, "evaluation")["mbo"] for run in paths[:2])
    mean, deviation = (first + second) / 2, abs(first - second) / 2**0.5
    assert f"{mean:.1f} ± {deviation:.1f}" in page
    headings = "Question answering", "Priors", "threshold sweep", "cosine against prior"
    for heading in *headings, "Compositions":
        assert heading in page
    assert "<i>" not in page and "&lt;i&gt;first" in page

    with slotseg.report(*paths, out=tmp_path / "tables.csv").open() as file:
        row = next(row for row in csv.DictReader(file) if row["metric"] == "mBO")
    assert (row["table"], row["run"], row["seeds"]) == ("Object discovery", "<i>first", "2")
    assert [float(row["mean"]), float(row["deviation"])] == pytest.approx([mean, deviation])

    (tmp_path / "mine.html").write_text("mine")
    errors = run_command("report", paths[0], "--out", tmp_path / "mine.html")[2]
    assert "not an earlier comparison" in errors


def test_a_run_with_a_fixed_threshold_has_a_row_unless_it_is_a_sweep_point(runs, tmp_path):
    def list_row_names(*names):
        path = tmp_path / f"{len(names)}.csv"
        with slotseg.report(*(runs / name for name in names), out=path).open() as file:
            return {row["run"] for row in csv.DictReader(file)}

    assert list_row_names("low") == {"low"}
    assert list_row_names("low", "second") == {"second"}


def test_train_prints_its_scores(run_command, data, tmp_path):
    settings = build_toy_settings("scenes/lsd")
    options = format_set_options({key: json.dumps(value) for key, value in settings.items()})
    status, output, _ = run_command("train", "scenes/lsd", data, "--out", tmp_path, *options)
    assert status == 0 and "FG-ARI" in output and "Frechet (DINOv2)" in output
