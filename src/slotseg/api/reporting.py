"""Compares runs in a page or a table."""

from functools import cache
from pathlib import Path
from typing import Any

from slotseg.api.methods import get_method_class
from slotseg.api.options import PathLike, expand_output_path, resolve_run
from slotseg.core.errors import SlotsegError, format_command, format_option
from slotseg.core.files import write_atomically
from slotseg.io.output_guard import require_replaceable
from slotseg.methods.base import Method
from slotseg.reporting.comparison import write_comparison
from slotseg.reporting.tables import (
    build_paper_tables,
    format_tables_csv,
    group_by_method,
)
from slotseg.runs.records import EVALUATION, EVALUATION_DATA
from slotseg.runs.run import Run

_HTML_SIGNATURE = "<title>Runs compared · slotseg</title>".encode()
_CSV_SIGNATURE = b"table,run,seeds,metric,mean,deviation"


def report(*runs: PathLike, out: PathLike = "comparison.html") -> Path:
    """Compares the scores, example images and training curves that `train` stored with runs.

    Args:
        *runs: Run directories. A run that is unfinished or has no scores shows only its curves.
        out: The HTML page to write. If it ends in .csv, it gets the scores alone, one in each row.

    Returns:
        The path of the written file.

    Raises:
        SlotsegError: `runs` is empty or has a directory that is not a run, a run's validation data
            has changed, `out` exists and is not an earlier comparison, or `out` is a CSV file and
            a run has no scores.
    """
    opened_runs = list({run.directory.resolve(): run for run in map(resolve_run, runs)}.values())
    path = expand_output_path(out)
    is_csv = path.suffix.lower() == ".csv"
    require_replaceable(path, _CSV_SIGNATURE if is_csv else _HTML_SIGNATURE, "comparison")
    if not opened_runs:
        raise SlotsegError("No runs were given. Pass at least one.")
    for run in opened_runs:
        # This raises for a directory that is not a run.
        run.read_settings()
        if is_csv and run.read_record(EVALUATION) is None:
            raise SlotsegError(
                f"{run.directory} has no scores: {format_command('train')} stores them when it "
                f"finishes on data with a validation split. For its training curves, give an HTML "
                f"file as {format_option('out')}."
            )
    _require_current_scores(opened_runs)
    if is_csv:
        tables = build_paper_tables(group_by_method(opened_runs))
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(format_tables_csv(tables).encode())
    else:
        write_comparison(path, opened_runs)
    return path


def _require_current_scores(runs: list[Run]) -> None:
    """Raises if a run's validation data still exists, and has changed since it was scored."""

    @cache
    def compute_digest(method_class: type[Method[Any]], data_path: Path) -> str | None:
        try:
            return method_class.compute_validation_digest(data_path)
        except SlotsegError:
            return None

    for run in runs:
        record = run.read_record(EVALUATION_DATA)
        if not (record and record.path and (data_path := Path(record.path)).exists()):
            continue
        if compute_digest(get_method_class(run.read_settings()), data_path) != record.digest:
            raise SlotsegError(
                f"The validation data in {data_path} has changed since {run.directory} was scored. "
                f"Repeat its {format_command('train')} command, which scores it again."
            )
