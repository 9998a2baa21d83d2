"""Turns the scores of video_runs.py into tables, and the second paper's Figure 2.

python benchmarks/video_tables.py DIRECTORY

DIRECTORY holds the JSON files of runs named DATA-ROW-SEED, such as scenes-svg-lp-0.json. It
receives tables.md and video-curves.png.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import sem

from slotseg.methods.video_prediction.recipes import ROWS
from slotseg.reporting.plots import save_chart
from slotseg.reporting.tables import Table

DATA_SETS = ("scenes", "robot")
# Each column's sampling protocol and metric.
COLUMNS = {
    "SSIM, one sample": ("single", "ssim"),
    "SSIM, best": ("best", "ssim"),
    "SVG's SSIM, best": ("best", "svg_ssim"),
    "LPIPS, best": ("best", "lpips"),
}
PROTOCOL_TITLES = {"single": "one sample", "best": "the best sample"}
# The paper claims a lead from t+3 on.
CLAIMED_STEPS = slice(2, None)
COMPARISONS = (
    ("perceptual-slots", "svg-lp"),
    ("perceptual-slots", "vgg-control"),
    ("object-slots", "svg-lp"),
    ("object-slots", "vgg-control"),
)

Results = dict[str, list[dict[str, Any]]]
"""The scores of each seed, by row."""


def read_results(directory: Path, data: str) -> Results:
    """Reads the rows that have been run on the data set `data`."""
    paths = {row: sorted(directory.glob(f"{data}-{row}-*.json")) for row in ROWS}
    return {
        row: [json.loads(path.read_text()) for path in row_paths]
        for row, row_paths in paths.items()
        if row_paths
    }


def stack_scores(
    seeds: list[dict[str, Any]], protocol: str, metric: str, predictor: str = "model"
) -> np.ndarray:
    """Returns the test scores of "model" or "last_frame", as (seeds, windows, steps)."""
    return np.array([result[protocol][metric][predictor] for result in seeds])


def format_range(values: np.ndarray, digits: int = 4) -> str:
    """Formats the mean over the seeds, with half of their range if there are several."""
    spread = f" ± {np.ptp(values) / 2:.{digits}f}" if len(values) > 1 else ""
    return f"{np.mean(values):.{digits}f}{spread}"


def build_score_table(data: str, results: Results) -> Table:
    """Tabulates each row's means over the windows and steps, beside the last-frame baseline."""
    rows = []
    for name, seeds in results.items():
        scores = (stack_scores(seeds, *key).mean((1, 2)) for key in COLUMNS.values())
        rows.append([name, str(len(seeds)), *map(format_range, scores)])
    seeds = next(iter(results.values()))
    baseline = (stack_scores(seeds, *key, "last_frame").mean() for key in COLUMNS.values())
    rows.append(["last frame", "", *(f"{score:.4f}" for score in baseline)])
    return Table(data, ["Row", "Seeds", *COLUMNS], rows)


def build_difference_table(data: str, results: Results) -> Table:
    """Tabulates paired differences in SSIM, with their standard error over the windows."""
    rows = []
    for first, second in COMPARISONS:
        if first not in results or second not in results:
            continue
        cells = []
        for protocol in PROTOCOL_TITLES:
            first_scores, second_scores = (
                stack_scores(results[name], protocol, "ssim")[..., CLAIMED_STEPS].mean((0, 2))
                for name in (first, second)
            )
            difference = first_scores - second_scores
            cells.append(f"{difference.mean():+.4f} ± {sem(difference):.4f}")
        rows.append([f"{first} - {second}", *cells])
    return Table(f"{data}, SSIM from t+3 on", ["Rows", *PROTOCOL_TITLES.values()], rows)


def build_slot_table(results: Results) -> Table:
    """Tabulates each layer's FG-ARI and mBO, for the rows that have slots."""
    rows = []
    for name, seeds in results.items():
        for layer in seeds[0]["slots"]:
            scores = np.array(
                [
                    [seed["slots"][layer][key] for seed in seeds]
                    for key in ("fg_ari", "mbo", "segments")
                ]
            )
            rows.append([name, layer, *(format_range(values, digits=1) for values in scores)])
    return Table("slots", ["Row", "Layer", "FG-ARI", "mBO", "Segments"], rows)


def plot_curves(data_sets: dict[str, Results]) -> Figure:
    """Plots best-sample SSIM against the horizon, and below it the difference from SVG-LP."""
    figure = Figure(figsize=(5 * len(data_sets), 6), layout="constrained")
    grid = figure.subplots(2, len(data_sets), sharex=True, squeeze=False)
    for (upper, lower), (data, results) in zip(grid.T, data_sets.items(), strict=True):
        reference = stack_scores(results["svg-lp"], "best", "ssim").mean((0, 1))
        steps = 1 + np.arange(len(reference))
        for name, seeds in results.items():
            curves = stack_scores(seeds, "best", "ssim").mean(1)
            for axes, values in (upper, curves), (lower, curves - reference):
                axes.plot(steps, values.mean(0), ".-", label=name)
                axes.fill_between(steps, values.min(0), values.max(0), alpha=0.2)
        baseline = stack_scores(results["svg-lp"], "best", "ssim", "last_frame").mean((0, 1))
        upper.plot(steps, baseline, "--", color="grey", label="last frame")
        upper.set(title=data, ylabel="SSIM of the best sample")
        upper.legend(frameon=False, loc="upper right")
        lower.set(xlabel="frames ahead", ylabel="minus svg-lp; bands span the seeds")
    return figure


def main() -> None:
    """Writes the tables and the figure."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    data_sets = {data: results for data in DATA_SETS if (results := read_results(directory, data))}
    tables = []
    for data, results in data_sets.items():
        tables += [build_score_table(data, results), build_difference_table(data, results)]
    if "scenes" in data_sets:
        tables.append(build_slot_table(data_sets["scenes"]))
    text = "".join(f"### {table.title}\n\n{table.to_markdown()}\n\n" for table in tables)
    (directory / "tables.md").write_text(text, "utf-8")
    save_chart(directory / "video-curves.png", plot_curves(data_sets))


if __name__ == "__main__":
    main()
