"""The comparison page and its CSV export, on runs whose records are written by hand."""

import base64
import csv
import re

import pytest
import torch

import slotseg
from slotseg.api.methods import load_recipe
from slotseg.runs.records import Record
from slotseg.runs.run import Run


def write_video_run(directory, protocol, ssim, baseline_ssim, steps):
    def build_curves(value):
        return {"ssim": [value + 0.125, value - 0.125], "psnr": [40 * value, 30 * value]}

    run = Run(directory)
    run.start(load_recipe("quick-video").apply_overrides({"train.steps": steps}), "data")
    run.finish(torch.nn.Linear(1, 1))
    scores = {"ssim": ssim, "psnr": 35 * ssim, "lpips": None, "samples": 2, "windows": 3}
    scores |= {"mean": build_curves(ssim), "best": build_curves(ssim), "protocol": protocol}
    run.save_record(
        Record("evaluation", dict), scores | {"last_frame": build_curves(baseline_ssim)}
    )
    return directory


def list_charts(page_path):
    """Returns the section heading, title and SVG source of each chart."""
    charts = []
    for section in page_path.read_text("utf-8").split("<h2>")[1:]:
        heading = section.partition("</h2>")[0]
        for content, title in re.findall(r'svg\+xml;base64,(.*?)" alt="Chart: (.*?)"', section):
            charts.append((heading, title, base64.b64decode(content).decode()))
    return charts


def test_csv_rows_have_the_protocol_the_baseline_and_distinct_names(tmp_path):
    first = write_video_run(tmp_path / "a/run", "whole frames", 0.75, 0.625, steps=1)
    second = write_video_run(tmp_path / "b/run", "64 px crops", 0.5, 0.25, steps=2)
    with slotseg.report(first, second, out=tmp_path / "scores.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["metric"] == "SSIM"]
    assert [(row["run"], row["mean"], row["protocol"], row["baseline"]) for row in rows] == [
        ("a/run", "0.75", "3 windows, 2 samples each, whole frames", "0.625"),
        ("b/run", "0.5", "3 windows, 2 samples each, 64 px crops", "0.25"),
    ]


@pytest.mark.slow
def test_runs_with_one_non_latin_name_get_one_labeled_curve_each(tmp_path, recwarn):
    runs = [
        write_video_run(tmp_path / parent / "実験", "whole frames", 0.5, 0.25, steps)
        for steps, parent in enumerate("ab", 1)
    ]
    ((heading, title, svg),) = list_charts(slotseg.report(*runs, out=tmp_path / "page.html"))
    assert (heading, title) == ("Scores by prediction horizon", "a/実験, b/実験")
    assert re.findall(r"> (\w/実験)</text>", svg) == ["a/実験", "b/実験"]
    assert not recwarn.list


@pytest.mark.slow
def test_an_unfinished_run_shows_its_training_curves(tmp_path):
    run = Run(tmp_path / "run")
    run.start(load_recipe("quick"), "data")
    stage = run.get_stage("predictor")
    stage.start(load_recipe("quick"), "data")
    stage.log_metrics({"step": 5, "loss": 2.0})
    stage.finish(torch.nn.Linear(1, 1))
    run.log_metrics({"step": 10, "pair_loss": 0.5, "gradient_norm": 9.0})
    run.log_metrics({"step": 20, "pair_loss": 0.25, "validation/fg_ari": 61.0})

    page_path = slotseg.report(run.directory, out=tmp_path / "page.html")
    headings, titles, svgs = zip(*list_charts(page_path), strict=True)
    assert set(headings) == {"Training of run"}
    assert titles == (
        "Stage predictor, losses",
        "Final stage, losses",
        "Final stage, validation scores",
    )
    assert ">pair loss<" in svgs[1] and "gradient" not in svgs[1] and ">fg ari<" in svgs[2]
    assert "Up to step 20, unfinished." in page_path.read_text("utf-8")
    with pytest.raises(slotseg.SlotsegError, match="has no scores"):
        slotseg.report(run.directory, out=tmp_path / "scores.csv")
