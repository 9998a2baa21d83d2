"""Matplotlib charts for the report and the comparison page."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from slotseg.core.errors import SlotsegError
from slotseg.core.files import write_atomically
from slotseg.core.progress import escape_unprintable
from slotseg.io.output_guard import require_replaceable

_SIGNATURE = "Drawn by slotseg"
_BLUE = "#3b76c4"
_ORANGE = "#e0702a"
_MAX_MARKED_POINTS = 20
_SAME_OBJECT_LABEL = "one object"
_DIFFERENT_OBJECTS_LABEL = "two objects"


def plot_metric_curves(
    rows: Sequence[Mapping[str, float]], labels: Mapping[str, str], y_label: str
) -> bytes:
    """Plots metrics against the training step.

    Args:
        rows: The logged metrics. Each row has a `step`, and may lack any other key.
        labels: The legend label of each metric to plot, by its key.
        y_label: The label of the vertical axis.

    Returns:
        An SVG image.
    """
    axes = _create_axes("step", y_label)
    for key, label in labels.items():
        steps = [row["step"] for row in rows if key in row]
        values = [row[key] for row in rows if key in row]
        marker = "." if len(steps) < _MAX_MARKED_POINTS else ""
        axes.plot(steps, values, label=label, marker=marker)
    axes.xaxis.set_major_locator(MaxNLocator(nbins=5, integer=True, min_n_ticks=1))
    return _encode_axes(axes)


def plot_score_histogram(counts: Sequence[int], threshold: float) -> bytes:
    """Returns an SVG of the pair-score histogram `counts` over [-1, 1], split at `threshold`."""
    axes = _create_axes("pair score", "fraction of pairs")
    edges = np.linspace(-1, 1, len(counts) + 1)
    centers = (edges[:-1] + edges[1:]) / 2
    fractions = np.divide(counts, sum(counts))
    for is_included, color, label in (
        (centers < threshold, _ORANGE, "negative pairs"),
        (centers >= threshold, _BLUE, "positive pairs"),
    ):
        axes.stairs(fractions * is_included, edges, fill=True, color=color, alpha=0.8, label=label)
    _draw_threshold(axes, threshold)
    axes.set_xlim(min(centers[fractions > 0].min(), threshold) - 0.05, 1)
    return _encode_axes(axes)


def plot_pair_scatter(
    cosine: Sequence[float], prior: Sequence[float], is_same_object: Sequence[float]
) -> bytes:
    """Returns an SVG of each patch pair's `prior` against its `cosine`, by `is_same_object`."""
    axes = _create_axes("cosine similarity", "predictive prior")
    points = np.array([cosine, prior])
    for value, color, label in (
        (0, _ORANGE, _DIFFERENT_OBJECTS_LABEL),
        (1, _BLUE, _SAME_OBJECT_LABEL),
    ):
        x, y = points[:, np.equal(is_same_object, value)]
        axes.scatter(x, y, s=5, color=color, alpha=0.5, linewidths=0, label=label)
    return _encode_axes(axes)


def plot_pair_histogram(
    prior: Sequence[float], is_same_object: Sequence[float], threshold: float
) -> bytes:
    """Returns an SVG histogram of `prior` by `is_same_object`: the first paper's Figure 6."""
    axes = _create_axes("predictive prior", "pairs")
    scores = [np.compress(np.equal(is_same_object, value), prior) for value in (1, 0)]
    labels = [_SAME_OBJECT_LABEL, _DIFFERENT_OBJECTS_LABEL]
    axes.hist(scores, 40, stacked=True, color=[_BLUE, _ORANGE], label=labels)
    _draw_threshold(axes, threshold)
    return _encode_axes(axes)


def plot_threshold_sweep(rows: Sequence[tuple[float, float, float]]) -> bytes:
    """Returns an SVG of scores against the prior's threshold, from (threshold, FG-ARI, mBO)."""
    axes = _create_axes("threshold", "score")
    thresholds, fg_ari, mbo = zip(*rows, strict=True)
    axes.plot(thresholds, fg_ari, "o-", color=_BLUE, label="FG-ARI")
    axes.plot(thresholds, mbo, "o-", color=_ORANGE, label="mBO")
    return _encode_axes(axes)


def plot_prediction_curves(runs: Mapping[str, Mapping[str, Any]]) -> Figure:
    """Plots video prediction scores against the horizon: the second paper's Figure 2.

    Args:
        runs: Each run's evaluation record, by run name. All were scored on the same clips.
    """
    figure = Figure(figsize=(11, 3.3), layout="constrained")
    metrics = [
        metric
        for metric in ("ssim", "psnr", "lpips")
        if all(metric in scores["mean"] for scores in runs.values())
    ]
    for axes, metric in zip(figure.subplots(1, len(metrics)), metrics, strict=True):
        for name, scores in runs.items():
            steps = np.arange(len(scores["mean"][metric])) + 1
            # Matplotlib parses `$` as mathtext, and hides labels that start with `_`.
            label = " " + escape_unprintable(name).replace("$", r"\$")
            (line,) = axes.plot(steps, scores["mean"][metric], ".-", label=label)
            axes.plot(steps, scores["best"][metric], ":", color=line.get_color())
        axes.plot(steps, scores["last_frame"][metric], "--", color="grey", label=" last frame")
        _label_axes(axes, "frames ahead", metric.upper())
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    lines, labels = axes.get_legend_handles_labels()
    figure.legend(lines, labels, loc="outside upper center", ncols=6, frameon=False)
    return figure


def validate_chart_path(path: Path) -> Path:
    """Returns `path` if `save_chart` may write it.

    Raises:
        SlotsegError: The suffix is not .png or .svg, or `path` is not an earlier chart.
    """
    if path.suffix.lower() not in (".png", ".svg"):
        raise SlotsegError(f"The plot path {path} must end in .png or .svg.")
    return require_replaceable(path, _SIGNATURE.encode(), "plot")


def save_chart(path: Path, figure: Figure) -> None:
    """Writes `figure` to `path`, in the format of its suffix."""
    with write_atomically(path) as temporary_path, _configure_rendering():
        figure.savefig(
            temporary_path, format=path.suffix[1:].lower(), metadata={"Title": _SIGNATURE}
        )


def encode_svg(figure: Figure) -> bytes:
    """Returns `figure` as a reproducible SVG image."""
    buffer = io.BytesIO()
    with _configure_rendering():
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


@contextmanager
def _configure_rendering() -> Iterator[None]:
    # SVG element ids are random without a salt. Text stays text, so that the viewer's fonts render
    # the scripts that Matplotlib's font lacks.
    with (
        rc_context({"svg.hashsalt": _SIGNATURE, "svg.fonttype": "none"}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def _create_axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(4.2, 2.8), layout="constrained").add_subplot()
    _label_axes(axes, x_label, y_label)
    return axes


def _label_axes(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_threshold(axes: Axes, threshold: float) -> None:
    axes.axvline(threshold, color="black", linewidth=1, label=f"threshold {threshold:.2f}")


def _encode_axes(axes: Axes) -> bytes:
    axes.legend(frameon=False, fontsize=7, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    figure = axes.get_figure(root=True)
    assert figure is not None
    return encode_svg(figure)
