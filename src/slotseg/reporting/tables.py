"""The two papers' result tables, from the scores stored with runs."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import mean, stdev
from typing import Any, NamedTuple

from slotseg.core.config import SECTIONS, flatten_settings
from slotseg.exporters.tables import format_csv
from slotseg.io.listing import compute_unique_prefixes
from slotseg.runs.records import EVALUATION, EVALUATION_DATA
from slotseg.runs.run import Run

_DECIMALS = {"lpips": 3, "ssim": 4}
_SEGMENTATION_COLUMNS = {
    "FG-ARI": ("fg_ari",),
    "mIoU": ("miou",),
    "mBO": ("mbo",),
    "Segments": ("segments",),
}
_GENERATION_COLUMNS = {
    "Frechet (DINOv2)": ("generation", "frechet_dinov2"),
    "MSE": ("generation", "mse"),
    "LPIPS": ("generation", "lpips"),
}
_QUESTION_TYPES = ("count", "attr", "judge", "overall")
_VIDEO_COLUMNS = {"SSIM": ("ssim",), "PSNR": ("psnr",), "LPIPS": ("lpips",)}
_MASK_TYPE_COLUMNS = {
    f"{mask_type} {heading}": ("by_mask", mask_type, *_SEGMENTATION_COLUMNS[heading])
    for mask_type in ("attention", "decoder", "branch")
    for heading in ("FG-ARI", "mBO")
}

Columns = Mapping[str, tuple[str, ...]]
"""For each column heading, the path of its score in an evaluation record."""


class ScoreRow(NamedTuple):
    """One unrounded score, as a row of the CSV export.

    Attributes:
        table: The title of its table.
        run: The name of its `RunGroup`.
        seeds: The number of runs that have the score.
        metric: The column heading.
        mean: The mean over those runs.
        deviation: Their standard deviation, or None for one run.
        protocol: What was scored, and how. Only scores with equal protocols are comparable.
        baseline: The score of the last-frame or question-only baseline, if the metric has one.
    """

    table: str
    run: str
    seeds: int
    metric: str
    mean: float
    deviation: float | None
    protocol: str
    baseline: float | None


class Table(NamedTuple):
    """A table of formatted cells, and the unrounded `scores` behind them."""

    title: str
    header: list[str]
    rows: list[list[str]]
    scores: Sequence[ScoreRow] = ()

    def to_markdown(self) -> str:
        """Returns the header and the rows as a Markdown table."""
        lines = self.header, ["---"] * len(self.header), *self.rows
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


class RunGroup(NamedTuple):
    """Scored runs that differ only in their seed."""

    name: str
    runs: list[Run]

    @property
    def settings(self) -> dict[str, Any]:
        """The first run's settings, as `read_flat_settings` returns them."""
        return read_flat_settings(self.runs[0])

    @property
    def scores(self) -> dict[str, Any]:
        """The first run's evaluation record."""
        return self.runs[0].require_record(EVALUATION)

    def list_scores(self, *keys: str) -> list[Any]:
        """Returns the value at the path `keys` in each run's evaluation record that has one."""
        values: list[Any] = [run.read_record(EVALUATION) for run in self.runs]
        for key in keys:
            values = [value.get(key) for value in values if value is not None]
        return [value for value in values if value is not None]

    def format_score(self, *keys: str) -> str:
        """Returns the mean and standard deviation of the score at the path `keys`."""
        values = self.list_scores(*keys)
        if not values:
            return ""
        decimals = _DECIMALS.get(keys[-1], 1)
        deviation = f" ± {stdev(values):.{decimals}f}" if len(values) > 1 else ""
        return f"{mean(values):.{decimals}f}{deviation}"


def read_flat_settings(run: Run) -> dict[str, Any]:
    """Returns the settings of `run` by dotted key, without the section and without the seed."""
    settings = {}
    for key, value in flatten_settings(run.read_settings()).items():
        section, _, remainder = key.partition(".")
        settings[remainder if section in SECTIONS else key] = value
    settings.pop("seed", None)
    return settings


def assign_run_names(runs: Sequence[Run]) -> list[str]:
    """Returns each run's directory name, with as many parents as make the names distinct."""
    paths = [run.directory.resolve() for run in runs]
    names = []
    for path in paths:
        prefixes = compute_unique_prefixes({other for other in paths if other.name == path.name})
        names.append(prefixes[path].removesuffix("/") or path.name)
    return names


def group_by_method(runs: Sequence[Run]) -> list[RunGroup]:
    """Groups the scored `runs` that have the same settings and data, apart from the seed."""
    groups: dict[str, list[tuple[str, Run]]] = defaultdict(list)
    for name, run in zip(assign_run_names(runs), runs, strict=True):
        if run.read_record(EVALUATION) is not None:
            scored_data = run.read_record(EVALUATION_DATA)
            digests = run.read_data_digest(), scored_data and scored_data.digest
            groups[json.dumps([read_flat_settings(run), digests])].append((name, run))
    return [RunGroup(members[0][0], [run for _, run in members]) for members in groups.values()]


def get_sweep_key(group: RunGroup) -> str:
    """Returns a key that is equal for groups that differ only in the prior's threshold."""
    settings = group.settings | {"prior.threshold": None}
    return json.dumps([settings, group.runs[0].read_data_digest()])


def drop_sweep_points(groups: list[RunGroup]) -> list[RunGroup]:
    """Keeps one threshold of each sweep: the automatic one, or else the first of `groups`."""
    main_thresholds: dict[str, float | None] = {}
    for group in groups:
        threshold = group.settings.get("prior.threshold")
        if threshold is None or get_sweep_key(group) not in main_thresholds:
            main_thresholds[get_sweep_key(group)] = threshold
    return [
        group
        for group in groups
        if group.settings.get("prior.threshold") == main_thresholds[get_sweep_key(group)]
    ]


def build_paper_tables(groups: list[RunGroup]) -> list[Table]:
    """Returns the tables that have a row for at least one of `groups`."""
    by_task = defaultdict(list)
    for group in groups:
        by_task[group.settings["task"]].append(group)
    slot_groups = drop_sweep_points(by_task["slots"])
    compared = [group for group in slot_groups if group.settings["prior.kind"] != "centred"]
    generative = [group for group in compared if group.scores["generation"]]
    prior_ablations = list(filter(_is_prior_ablation, slot_groups))
    tables = [
        _build_table("Object discovery", compared + by_task["instance"], _SEGMENTATION_COLUMNS),
        _build_table("Reconstruction and composition", generative, _GENERATION_COLUMNS),
        _build_vqa_table(by_task["vqa"]),
        _build_video_table(by_task["video"]),
        _build_table("Priors", prior_ablations, _SEGMENTATION_COLUMNS),
        _build_table("Each mask type", slot_groups, _MASK_TYPE_COLUMNS),
    ]
    return [table for table in tables if table.rows]


def format_tables_csv(tables: list[Table]) -> str:
    """Returns the scores of `tables` as CSV, with the fields of `ScoreRow` as the header."""
    return format_csv([ScoreRow._fields, *(row for table in tables for row in table.scores)])


def _is_prior_ablation(group: RunGroup) -> bool:
    settings = group.settings
    if settings["grouping.kind"] == "invariant":
        return False
    return settings["prior.kind"] != "none" or settings["decoder.kind"] in (
        "mixture",
        "transformer",
    )


def _describe_protocol(group: RunGroup) -> str:
    templates = {
        "video": "{windows} windows, {samples} samples each, {protocol}",
        "vqa": "{questions} questions",
    }
    default = "{mask} masks, {images} images, {protocol}"
    return templates.get(group.settings["task"], default).format(**group.scores)


def _build_vqa_table(groups: list[RunGroup]) -> Table:
    def compute_baseline(group: RunGroup, keys: tuple[str, ...]) -> float | None:
        return mean(group.list_scores("question_only", keys[-1]))

    columns = {question_type: ("accuracy", question_type) for question_type in _QUESTION_TYPES}
    columns["Question only, overall"] = "question_only", "overall"
    return _build_table("Question answering", groups, columns, compute_baseline)


def _build_video_table(groups: list[RunGroup]) -> Table:
    def compute_baseline(group: RunGroup, keys: tuple[str, ...]) -> float | None:
        return mean(group.scores["last_frame"][keys[-1]])

    table = _build_table("Future frames", groups, _VIDEO_COLUMNS, compute_baseline)
    table.header[-1:-1] = ["SSIM, best sample", "SSIM, last frame"]
    for row, group in zip(table.rows, groups, strict=True):
        curves = (group.scores[key]["ssim"] for key in ("best", "last_frame"))
        row[-1:-1] = [f"{mean(curve):.4f}" for curve in curves]
    return table


def _build_table(
    title: str,
    groups: list[RunGroup],
    columns: Columns,
    compute_baseline: Callable[[RunGroup, tuple[str, ...]], float | None] | None = None,
) -> Table:
    rows, scores = [], []
    for group in groups:
        protocol = _describe_protocol(group)
        cells = [group.format_score(*keys) for keys in columns.values()]
        rows.append([group.name, str(len(group.runs)), *cells, protocol])
        for heading, keys in columns.items():
            if values := group.list_scores(*keys):
                score = ScoreRow(
                    table=title,
                    run=group.name,
                    seeds=len(values),
                    metric=heading,
                    mean=mean(values),
                    deviation=stdev(values) if len(values) > 1 else None,
                    protocol=protocol,
                    baseline=compute_baseline(group, keys) if compute_baseline else None,
                )
                scores.append(score)
    return Table(title, ["Run", "Seeds", *columns, "Scored on"], rows, scores)
