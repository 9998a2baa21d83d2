"""Formats scores for the terminal."""

from collections.abc import Iterator, Mapping
from statistics import mean
from typing import Any

from slotseg.exporters.tables import format_csv

Scores = dict[str, Any]
"""The fields of a scores tuple, by name."""

_SEPARATOR = "   "
_MASK_TEMPLATE = (
    "FG-ARI {fg_ari:.1f}   mBO {mbo:.1f}   mIoU {miou:.1f}   segments {segments:.1f}   "
    "({images} {unit}, {protocol} protocol)"
)
_TRACKING_TEMPLATE = (
    "HOTA {hota:.1f}   MOTA {mota:.1f}   IDF1 {idf1:.1f}   DetA {detection_accuracy:.1f}   "
    "AssA {association_accuracy:.1f}\n"
    "switches {switches}   false positives {false_positives}   misses {misses}   ({frames} frames)"
)
_DETECTION_TEMPLATES = {
    "ap": "AP {:.1f}",
    "ap50": "AP50 {:.1f}",
    "ap75": "AP75 {:.1f}",
    "ar": "AR {:.1f}",
    "precision": "precision {:.1f}",
    "recall": "recall {:.1f}",
    "count_within_one": "count within one {:.0f}%",
}
_OBJECT_SIZES = "small", "medium", "large"
_AP_BY_SIZE_TEMPLATES = {f"ap_{size}": f"AP {size} {{:.1f}}" for size in _OBJECT_SIZES}
_AR_BY_SIZE_TEMPLATES = {f"ar_{size}": f"AR {size} {{:.1f}}" for size in _OBJECT_SIZES}
_GENERATION_TEMPLATES = {
    "mse": "MSE {:.1f}",
    "lpips": "LPIPS {:.3f}",
    "frechet_dinov2": "Frechet (DINOv2) {:.1f}",
    "images": "({} images)",
}
_FINETUNING_TEMPLATES = _DETECTION_TEMPLATES | {"named_rightly": "class accuracy {:.1f}"}
_VIDEO_DECIMALS = {"ssim": 4, "psnr": 2, "lpips": 4, "svg_ssim": 4}


def format_scores(scores: Scores) -> str:
    """Returns the `scores` of any task as lines of text."""
    if "hota" in scores:
        return _TRACKING_TEMPLATE.format(**scores)
    if "accuracy" in scores:
        return "\n".join(_format_vqa_scores(scores))
    if "ssim" in scores:
        return "\n".join(_format_video_scores(scores))
    return "\n".join(_format_mask_scores(scores))


def format_scores_csv(scores: Scores) -> str:
    """Returns `scores` as CSV with dotted metric names. The steps of a curve count from 1."""
    return format_csv([("metric", "value"), *_flatten_scores("", scores)]).rstrip()


def format_finetuning_scores(before: Scores, after: Scores, scored_on: str) -> str:
    """Returns the scores `before` and `after` fine-tuning, or "" if there are none.

    Args:
        before: The parent model's scores. None marks one that was not computed.
        after: The fine-tuned model's scores.
        scored_on: A phrase that describes the evaluation data.
    """
    lines = [
        f"{label:8}{cells}"
        for label, scores in (("Before", before), ("After", after))
        if (cells := _format_cells(_FINETUNING_TEMPLATES, scores))
    ]
    return "\n".join([*lines, f"(on {scored_on})"]) if lines else ""


def _format_cells(templates: Mapping[str, str], scores: Scores) -> str:
    """Formats each of `scores` that has a template and is not None."""
    return _SEPARATOR.join(
        template.format(scores[key])
        for key, template in templates.items()
        if scores.get(key) is not None
    )


def _flatten_scores(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else enumerate(value, 1)
        for key, child in children:
            yield from _flatten_scores(f"{prefix}.{key}".lstrip("."), child)
    elif value is not None:
        yield prefix, value


def _format_vqa_scores(scores: Scores) -> list[str]:
    lines = []
    for label, key in ("With slots", "accuracy"), ("Question only", "question_only"):
        cells = (f"{question_type} {value:.1f}" for question_type, value in scores[key].items())
        lines.append(f"{label:14}{_SEPARATOR.join(cells)}")
    return [*lines, f"({scores['questions']} questions)"]


def _format_mask_scores(scores: Scores) -> list[str]:
    clip_scores = scores.get("whole_clip")
    rows = {f"{mask_type} masks": row for mask_type, row in scores.get("by_mask", {}).items()}
    if len(rows) < 2:
        rows = {"each frame" if clip_scores else "": scores}
    lines = [
        (f"{label:17}" if label else "") + _MASK_TEMPLATE.format(**row, unit="images")
        for label, row in rows.items()
    ]
    if clip_scores:
        lines.append(f"{'whole clips':17}" + _MASK_TEMPLATE.format(**clip_scores, unit="clips"))
    for templates in _DETECTION_TEMPLATES, _AP_BY_SIZE_TEMPLATES, _AR_BY_SIZE_TEMPLATES:
        lines.append(_format_cells(templates, scores))
    lines.append(_format_cells(_GENERATION_TEMPLATES, scores.get("generation") or {}))
    return [line for line in lines if line]


def _format_video_scores(scores: Scores) -> list[str]:
    headings = {"mean": "mean", "best": f"best of {scores['samples']}", "last_frame": "last frame"}
    if scores["samples"] == 1:
        headings = {"mean": "model", "last_frame": "last frame"}
    step_count = len(scores["mean"]["ssim"])
    columns = [["", "", *(f"t+{step}" for step in range(1, step_count + 1)), "all"]]
    for metric in scores["mean"]:
        for key, heading in headings.items():
            curve = scores[key][metric]
            cells = (f"{value:.{_VIDEO_DECIMALS[metric]}f}" for value in (*curve, mean(curve)))
            columns.append([metric.upper() if key == "mean" else "", heading, *cells])
    widths = [max(map(len, column)) + 2 for column in columns]
    lines = ["".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)]
    return [*lines, "({windows} windows of {clips} clips; {protocol})".format(**scores)]
