"""The output directory of a job: it detects conflicts before any work, and stores the caches."""

import io
import itertools
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from slotseg.core.record_log import RecordLog
from slotseg.exporters import layout, yolo
from slotseg.exporters.yolo_splits import SplitAssigner
from slotseg.io.managed_files import ManagedFiles
from slotseg.io.output_guard import build_overwrite_error, lock_directory_locally
from slotseg.io.ownership import IN_PROGRESS, DefaultDirectory, DirectoryLayout, OutputConflictError
from slotseg.io.sources import Source
from slotseg.pipeline.cache import CACHE_FILE, MediaCache, ResultCache
from slotseg.pipeline.export import list_file_names
from slotseg.pipeline.manifest import Manifest, describe_lost_input, identify_inputs
from slotseg.pipeline.plan import WorkItem, plan_work_items
from slotseg.runs.storage import RUN_FILES

_RESULT_NAMES = (
    layout.ANNOTATIONS,
    layout.MASKS,
    layout.OVERLAYS,
    layout.VECTORS,
    layout.REPORT,
    layout.OBJECTS,
    layout.TRACKS,
    layout.TRACK_TABLE,
    CACHE_FILE,
)
SEGMENT_LAYOUT = DirectoryLayout("segment", _RESULT_NAMES, optional_names=(layout.YOLO,))
DISCOVER_LAYOUT = SEGMENT_LAYOUT._replace(command="discover", names=(*RUN_FILES, *_RESULT_NAMES))
_MANIFEST_KEY = "manifest"


class OutputRequest(NamedTuple):
    """What a job is going to write.

    Attributes:
        layout: `SEGMENT_LAYOUT` or `DISCOVER_LAYOUT`.
        source: The job's inputs.
        yolo: Whether to export a YOLO data set.
        overwrite: Whether results of other inputs or settings may be discarded.
        settings: The `Job.settings` that existing results must have. None accepts any.
    """

    layout: DirectoryLayout
    source: Source
    yolo: bool
    overwrite: bool
    settings: Mapping[str, Any] | None = None


class OutputDirectory:
    """A locked output directory. Create it with `open_output_directory`.

    Args:
        path: The directory.
        request: What the job is going to write.
        stack: Releases the lock and closes the cache.
        digest_cache: The content digest of each input file version that was hashed before.

    Attributes:
        path: The directory.
        cache: The results of the current job and of the last finished one.
        media: The image copies and overlay videos of both.
        split_assigner: The YOLO splits of the last finished job.
        has_yolo: Whether the job exports a YOLO data set, which it does if one exists.
    """

    def __init__(
        self, path: Path, request: OutputRequest, stack: ExitStack, digest_cache: dict[str, str]
    ) -> None:
        self.path = path
        self._request = request
        self._settings: dict[str, Any] = {}
        entries = request.source.entries
        stack.enter_context(lock_directory_locally(path, request.layout, entries))
        self._files = ManagedFiles(path, SEGMENT_LAYOUT.all_names)

        self._log_files = ExitStack()
        self._working_log = RecordLog(io.BytesIO())
        stack.callback(self._close_cache)
        published_log = self._open_logs()
        self.cache = ResultCache(self._working_log, published_log)
        finished = _read_manifest(published_log)
        unfinished = _read_manifest(self._working_log)

        # This adopts the YOLO files that the user has moved, so it precedes the checks.
        self.split_assigner = SplitAssigner(self._files, dict(finished.splits) if finished else {})
        self._files.require_unedited()
        for manifest in filter(None, (finished, unfinished)):
            digest_cache |= {
                record.version: record.digest for record in manifest.inputs if record.digest
            }
        self._inputs = identify_inputs(entries, digest_cache)
        if not request.overwrite:
            self._require_no_lost_results(finished, unfinished)

        managed_names = self._files.names
        had_yolo = yolo.DATA_YAML in managed_names or bool(unfinished and unfinished.yolo)
        self.has_yolo = request.yolo or had_yolo
        self._files.require_writable(list_file_names(self._plan_items(""), self.has_yolo))
        media_names = finished.media if finished else {}
        media_paths = {
            key: path / name for key, name in media_names.items() if name in managed_names
        }
        self.media = MediaCache(path / IN_PROGRESS / "media", media_paths)

    def start_job(self, settings: dict[str, Any], model_key: str) -> list[WorkItem]:
        """Records an unfinished job with these `settings`, and returns its plan for `model_key`."""
        self._settings = settings
        plan = self._plan_items(model_key)
        manifest = self._build_manifest(plan).to_bytes()
        if _MANIFEST_KEY not in self._working_log or self._working_log[_MANIFEST_KEY] != manifest:
            self._working_log[_MANIFEST_KEY] = manifest
        return plan

    @contextmanager
    def publish_results(
        self, items: list[WorkItem], records: Iterable[tuple[str, bytes]]
    ) -> Iterator[Path]:
        """Yields a staging directory, whose files replace the earlier results when the block ends.

        Args:
            items: The work items that have a result.
            records: The keys and cache records to keep for later jobs.

        Raises:
            OutputConflictError: If a result file was edited or created while the job ran.
        """
        with self._files.replace_atomically() as staging_directory:
            yield staging_directory
            manifest = self._build_manifest(
                items, splits=self.split_assigner.group_splits, media=self.media.published_names
            )
            with (staging_directory / CACHE_FILE).open("w+b") as file:
                log = RecordLog(file)
                log[_MANIFEST_KEY] = manifest.to_bytes()
                for key, record in records:
                    if key not in log:
                        log[key] = record
            # Windows cannot replace an open file.
            self._log_files.close()

    def _open_logs(self) -> RecordLog:
        """Opens the current job's log, and returns that of the last finished job."""
        working_path = self.path / IN_PROGRESS / CACHE_FILE
        working_path.parent.mkdir(exist_ok=True)
        self._working_log = RecordLog(self._log_files.enter_context(working_path.open("a+b")))
        published_path = self.path / CACHE_FILE
        file = published_path.open("rb") if published_path.exists() else io.BytesIO()
        return RecordLog(self._log_files.enter_context(file))

    def _close_cache(self) -> None:
        """Closes the logs, and deletes the working directory if it holds no results."""
        self._log_files.close()
        working_directory = self.path / IN_PROGRESS
        has_results = len(self._working_log) > int(_MANIFEST_KEY in self._working_log)
        if not has_results and list(working_directory.glob("*")) == [
            working_directory / CACHE_FILE
        ]:
            shutil.rmtree(working_directory)

    def _require_no_lost_results(
        self, finished: Manifest | None, unfinished: Manifest | None
    ) -> None:
        if self._files.names - {CACHE_FILE}:
            if finished is None:
                raise build_overwrite_error(self.path, "results with no record of their inputs")
            self._require_compatible(finished, "results")
        if unfinished:
            started = [record for record in unfinished.inputs if record.key in self._working_log]
            if started:
                manifest = unfinished.model_copy(update={"inputs": started})
                self._require_compatible(manifest, "unfinished results")

    def _require_compatible(self, manifest: Manifest, description: str) -> None:
        cause = describe_lost_input(manifest.inputs, self._inputs, self._request.source.entries)
        if not cause and self._request.settings:
            cause = manifest.describe_changed_setting(self._request.settings)
        if cause:
            raise build_overwrite_error(self.path, f"{description} {cause}")

    def _plan_items(self, model_key: str) -> list[WorkItem]:
        digests = [record.digest for record in self._inputs]
        return plan_work_items(self._request.source, digests, model_key)

    def _build_manifest(self, items: list[WorkItem], **fields: Any) -> Manifest:
        first_keys = {item.entry.stem: item.key for item in reversed(items)}
        inputs = [
            record._replace(key=first_keys[entry.stem])
            for entry, record in zip(self._request.source.entries, self._inputs, strict=True)
            if entry.stem in first_keys
        ]
        return Manifest(settings=self._settings, inputs=inputs, yolo=self.has_yolo, **fields)


@contextmanager
def open_output_directory(
    path: Path | DefaultDirectory, request: OutputRequest
) -> Iterator[OutputDirectory]:
    """Locks and checks the output directory of a job.

    Args:
        path: The directory. For a `DefaultDirectory`, the first of NAME, NAME-2, NAME-3 and so on
            that has no conflict is used.
        request: What the job is going to write.

    Raises:
        OutputConflictError: If the job would destroy a user's file or, without `overwrite`,
            earlier results.
    """
    digest_cache: dict[str, str] = {}
    for number in itertools.count(1):
        candidate = Path(f"{path}-{number}" if number > 1 else path)
        with ExitStack() as stack:
            try:
                directory = OutputDirectory(candidate, request, stack, digest_cache)
            except OutputConflictError:
                if isinstance(path, DefaultDirectory):
                    continue
                raise
            yield directory
            return


def _read_manifest(log: RecordLog) -> Manifest | None:
    return Manifest.from_bytes(log[_MANIFEST_KEY]) if _MANIFEST_KEY in log else None
