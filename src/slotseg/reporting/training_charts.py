"""The training curves of a run, finished or not."""

from typing import NamedTuple

from slotseg.runs.run import Run

_VALIDATION_PREFIX = "validation/"
_NON_LOSS_KEYS = ("step", "gradient_norm")


class Chart(NamedTuple):
    """A figure of a page. `svg` is the content of an SVG file."""

    title: str
    caption: str
    svg: bytes


def build_training_charts(run: Run) -> list[Chart]:
    """Returns the charts of `run` and of its stages. A packaged run has none."""
    stages = _list_logged_stages(run)
    if not stages:
        return []
    # These are slow to import, and `segment` with the shipped model plots nothing.
    from slotseg.methods.slots.training.stages import PRIOR
    from slotseg.reporting import plots

    charts = []
    for stage in stages:
        stage_names = stage.directory.relative_to(run.directory).parts[1::2]
        title = f"Stage {'/'.join(stage_names)}" if stage_names else "Final stage"
        rows = stage.read_metrics()
        caption = (
            f"Up to step {rows[-1]['step']:,.0f}{'' if stage.is_finished else ', unfinished'}."
        )
        if prior := stage.read_record(PRIOR):
            svg = plots.plot_score_histogram(prior.histogram, prior.threshold)
            prior_caption = "Two patches that score above the threshold are a positive pair."
            charts.append(Chart(f"{title}, pair scores", prior_caption, svg))
        keys = dict.fromkeys(key for row in rows for key in row if key not in _NON_LOSS_KEYS)
        labels = {key: key.removeprefix(_VALIDATION_PREFIX).replace("_", " ") for key in keys}
        scores = {key: labels.pop(key) for key in keys if key.startswith(_VALIDATION_PREFIX)}
        if labels:
            svg = plots.plot_metric_curves(rows, labels, "loss")
            charts.append(Chart(f"{title}, losses", caption, svg))
        if scores:
            svg = plots.plot_metric_curves(rows, scores, "score")
            charts.append(Chart(f"{title}, validation scores", caption, svg))
    return charts


def _list_logged_stages(run: Run) -> list[Run]:
    """Returns the nested stages of `run` that have metrics, then `run` itself if it has any."""
    stages = [nested for stage in run.list_stages() for nested in _list_logged_stages(stage)]
    return [*stages, run] if run.read_metrics() else stages
