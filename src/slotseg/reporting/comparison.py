"""The page that compares runs."""

from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from slotseg.methods.slots.method import PAIRS
from slotseg.methods.slots.training.stages import PRIOR
from slotseg.reporting import plots
from slotseg.reporting.rendering import write_page
from slotseg.reporting.tables import (
    RunGroup,
    assign_run_names,
    build_paper_tables,
    drop_sweep_points,
    get_sweep_key,
    group_by_method,
)
from slotseg.reporting.training_charts import Chart, build_training_charts
from slotseg.runs.records import EVALUATION
from slotseg.runs.run import Run

ImageGrid = list[tuple[str, Image.Image]]
"""The caption and image of each row."""


class _GridSpec(NamedTuple):
    title: str
    reference_names: list[str]
    """The run's images that show the inputs or the ground truth."""


_GRID_SPECS = {
    "masks": _GridSpec("Masks", ["images", "truth"]),
    "reconstructions": _GridSpec("Reconstructions", ["images"]),
    "mixtures": _GridSpec("Compositions: each slot comes from one of the images above", ["images"]),
    "prior-maps": _GridSpec("The prior between the red patch and every other patch", ["images"]),
    "predicted-future": _GridSpec("Future frames, from t+1", ["true-future"]),
    "slots-of-": _GridSpec("The slots of video models", ["frames"]),
}


def write_comparison(path: Path, runs: list[Run]) -> None:
    """Writes the page for `runs` to `path`. A run without scores shows its training curves only."""
    groups = group_by_method(runs)
    named_runs = dict(zip(assign_run_names(runs), runs, strict=True))
    grids = {spec.title: build_image_grid(groups, prefix) for prefix, spec in _GRID_SPECS.items()}
    write_page(
        path,
        "comparison.html",
        unscored_runs={
            name: "it had no validation split" if run.is_finished else "it is unfinished"
            for name, run in named_runs.items()
            if run.read_record(EVALUATION) is None
        },
        tables=build_paper_tables(groups),
        video_charts=_build_video_charts(groups),
        grids={title: grid for title, grid in grids.items() if grid},
        prior_charts=build_prior_charts(groups),
        training_charts={name: build_training_charts(run) for name, run in named_runs.items()},
    )


def build_image_grid(groups: list[RunGroup], prefix: str) -> ImageGrid:
    """Returns each group's stored images whose name starts with `prefix`, below their inputs."""
    grid: ImageGrid = []
    previous_references = None
    for group in drop_sweep_points(groups):
        run = group.runs[0]
        for image_name, image in _read_images(run, run.list_image_names(prefix)):
            references = _read_images(run, _GRID_SPECS[prefix].reference_names)
            if references != previous_references:
                previous_references = references
                grid += [(name.replace("-", " "), reference) for name, reference in references]
            grid.append((f"{group.name} {image_name.removeprefix(prefix)}".strip(), image))
    return grid


def build_prior_charts(groups: list[RunGroup]) -> list[Chart]:
    """Returns the first paper's figures on the prior, for each of `groups` that has one."""
    charts = []
    for group in drop_sweep_points(groups):
        pairs = group.runs[0].read_record(PAIRS)
        if pairs is None:
            continue
        areas = [f"{area:.3f} for {name}" for name, area in pairs.auc.items() if area]
        area_text = " and ".join(areas) or "undefined"
        caption = f"Pairs of patches on objects. Area under the ROC curve: {area_text}."
        points = pairs.points
        scatter = plots.plot_pair_scatter(points["cosine"], points["prior"], points["same"])
        charts.append(Chart(f"{group.name}: cosine against prior", caption, scatter))
        histogram = plots.plot_pair_histogram(
            points["prior"], points["same"], _read_threshold(group)
        )
        charts.append(Chart(f"{group.name}: the prior by ground truth", caption, histogram))
        sweep = sorted(
            (
                _read_threshold(other),
                mean(other.list_scores("fg_ari")),
                mean(other.list_scores("mbo")),
            )
            for other in groups
            if get_sweep_key(other) == get_sweep_key(group)
        )
        if len(sweep) > 1:
            caption = "Runs that differ only in their threshold."
            svg = plots.plot_threshold_sweep(sweep)
            charts.append(Chart(f"{group.name}: threshold sweep", caption, svg))
    return charts


def _read_images(run: Run, names: list[str]) -> ImageGrid:
    return [(name, image) for name in names if (image := run.read_image(name))]


def _build_video_charts(groups: list[RunGroup]) -> list[Chart]:
    """Returns one chart for each set of groups that were scored on the same clips."""
    scores_by_clips: dict[str, dict[str, Any]] = defaultdict(dict)
    for group in groups:
        if group.settings["task"] == "video":
            # The last-frame baseline depends only on the clips and the protocol.
            clips_key = str(np.round(group.scores["last_frame"]["psnr"], 3))
            scores_by_clips[clips_key][group.name] = group.scores
    caption = "Solid lines are the mean over the samples, and dotted lines the best sample."
    return [
        Chart(", ".join(scores), caption, plots.encode_svg(plots.plot_prediction_curves(scores)))
        for scores in scores_by_clips.values()
    ]


def _read_threshold(group: RunGroup) -> float:
    return group.runs[0].require_record(PRIOR).threshold
