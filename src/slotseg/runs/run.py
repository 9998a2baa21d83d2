"""A run: a directory of JSON, safetensors and PNG files, so that opening one executes no code."""

import io
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
from PIL import Image
from pydantic import ValidationError
from safetensors import SafetensorError
from torch import Tensor, nn

from slotseg.backbones.pretrained import Backbone
from slotseg.core.config import Config
from slotseg.core.distributed import processes
from slotseg.core.errors import SlotsegError, format_option, format_setting
from slotseg.core.files import compute_file_digest, parse_json
from slotseg.core.randomness import SkipInitialization
from slotseg.runs.migrations import UNVERIFIABLE_PREFIX, StoredRunMigration
from slotseg.runs.monitor import RunMonitor
from slotseg.runs.records import BACKBONE_DIGEST, Record
from slotseg.runs.storage import (
    CHECKPOINT_NAME,
    CONFIG_NAME,
    METRICS_NAME,
    RECORDS_NAME,
    RUN_FORMAT,
    STAGES_NAME,
    WEIGHTS_NAME,
    RunStorage,
    list_run_files,
    read_header,
)

MetricsRow = dict[str, float]

CHECKPOINT_MODEL_PREFIX = "model/"
"""Precedes the keys of the model's tensors in a checkpoint."""


class RunMismatchError(SlotsegError):
    """The directory holds a run with other data or other training settings."""


class Run:
    """A run directory, or one of the stages nested in it.

    Reading a file verifies its checksum, and raises a `SlotsegError` that names the file if it is
    corrupt or missing. With several processes, all must call each method that writes.

    Attributes:
        directory: The directory, which need not exist yet.
        monitor: Receives the metrics and validation requests of this run and of its stages.
        initial_run: The run that this one trains further, stage by stage, or None.
        stage_path: The names of the stages that lead to this one; empty for a top-level run.
    """

    def __init__(
        self,
        directory: Path,
        monitor: RunMonitor | None = None,
        *,
        initial_run: "Run | None" = None,
        parent: "Run | None" = None,
    ) -> None:
        self.directory = directory
        self.monitor = monitor or RunMonitor()
        self.stage_path: tuple[str, ...] = (*parent.stage_path, directory.name) if parent else ()
        self.initial_run = initial_run
        self._parent = parent
        self._storage: RunStorage = parent._storage if parent else RunStorage(directory)
        self._config_path = directory / CONFIG_NAME
        self._metrics_path = directory / METRICS_NAME
        self._weights_path = directory / WEIGHTS_NAME
        self._checkpoint_path = directory / CHECKPOINT_NAME
        self._records_directory = directory / RECORDS_NAME

    @property
    def is_started(self) -> bool:
        """Whether the settings are stored."""
        return self._config_path.is_file()

    @property
    def is_finished(self) -> bool:
        """Whether the final weights are stored."""
        return self._weights_path.is_file()

    def get_stage(self, name: str) -> "Run":
        """Returns the nested run `name`, which need not exist yet."""
        initial_stage = self.initial_run.get_stage(name) if self.initial_run else None
        directory = self.directory / STAGES_NAME / name
        return Run(directory, self.monitor, initial_run=initial_stage, parent=self)

    def list_stages(self) -> list["Run"]:
        """Returns the direct stages that exist, sorted by name."""
        paths = sorted((self.directory / STAGES_NAME).glob("[!.]*/"))
        return [self.get_stage(path.name) for path in paths]

    # Settings and identity

    def start(self, config: Config, data_digest: str) -> None:
        """Starts the run, or confirms that the directory holds a run with the same identity.

        Settings outside the identity, such as `inference`, replace the stored ones.

        Args:
            config: The settings of the run or stage.
            data_digest: A digest of the training data.

        Raises:
            RunMismatchError: The stored run has other training settings or other data.
        """
        settings = config.model_dump(mode="json")
        if self.is_started:
            self.require_settings(config)
            self._require_data(data_digest)
            if type(config).parse(self.read_settings()).model_dump(mode="json") == settings:
                return
        self._modify_directory(
            lambda: self._storage.write_header(self.directory, data_digest, settings)
        )

    def _require_data(self, data_digest: str) -> None:
        stored_digest = self.read_data_digest()
        if stored_digest == data_digest:
            return
        if not stored_digest.startswith(UNVERIFIABLE_PREFIX):
            raise RunMismatchError(
                f"{self.directory} holds a run on other images. Choose another "
                f"{format_option('out')}, or segment these images with that run as "
                f"{format_option('model')}."
            )
        raise RunMismatchError(
            f"{self.directory} holds a run of an earlier release, whose training data cannot be "
            f"compared with these. It still loads; to train, choose another {format_option('out')}."
        )

    def require_settings(self, config: Config) -> None:
        """Checks that the stored settings have the identity of `config`.

        Raises:
            RunMismatchError: They differ. The message names the first key that does.
        """
        settings = self.read_settings()
        stored_task, expected_task = settings.get("task"), getattr(config, "task", None)
        if stored_task != expected_task:
            raise RunMismatchError(
                f"{self.directory} holds a run of another recipe ({stored_task}, not "
                f"{expected_task}). Choose another {format_option('out')}, or give "
                f"{self._config_path} as the recipe."
            )
        stored_identity = type(config).parse(settings).get_identity()
        for key, value in config.get_identity().items():
            if key not in stored_identity or stored_identity[key] != value:
                raise RunMismatchError(
                    f"{self.directory} holds a run with {key}={stored_identity.get(key)}, not "
                    f"{value}. Choose another {format_option('out')}, or repeat that run's "
                    "settings."
                )

    def read_settings(self) -> dict[str, Any]:
        """Returns the stored settings as nested JSON values, in the current format.

        Raises:
            SlotsegError: The directory is not a run that this release can read.
        """
        return self._create_migration(read_header(self.directory)).settings

    def read_config[SomeConfig: Config](self, config_type: type[SomeConfig]) -> SomeConfig:
        """Returns the stored settings as a `config_type`.

        A local weights file that this machine lacks is replaced by the download.
        """
        return config_type.parse(_drop_absent_weights_files(self.read_settings()))

    def read_data_digest(self) -> str:
        """Returns the digest of the training data that `start` was given."""
        header = read_header(self.directory)
        return self._create_migration(header).migrate_data_digest(header["data"], self.directory)

    def require_backbone(self, backbone: Backbone) -> None:
        """Checks that `backbone` has the frozen weights that the run was trained on.

        Raises:
            SlotsegError: Its weights have another digest.
        """
        if self.read_record(BACKBONE_DIGEST) not in (None, backbone.digest):
            raise SlotsegError(
                f"{self.directory} was trained on other weights of its backbone. Give those with "
                f"{format_setting(f'{backbone.config_key}.weights', 'FILE')}."
            )

    def bind_backbone(self, backbone: Backbone) -> None:
        """Records the digest of `backbone`, after the check of `require_backbone`."""
        self.require_backbone(backbone)
        self.save_record(BACKBONE_DIGEST, backbone.digest)

    # Records

    def read_record[Value](self, record: Record[Value]) -> Value | None:
        """Returns the value of `record`, or None if it was never saved."""
        name, convert = self._get_migration().locate_record(record.name, ".json")
        path = self._records_directory / f"{name}.json"
        content = self._storage.read(path)
        if content is None:
            return None
        try:
            return record.validate_value(convert(parse_json(content, path)))
        except ValidationError as error:
            raise _create_corrupt_file_error(path, error.errors()[0]["msg"]) from None

    def require_record[Value](self, record: Record[Value]) -> Value:
        """Returns the value of `record`.

        Raises:
            SlotsegError: The run has no such record.
        """
        value = self.read_record(record)
        if value is None:
            path = self._records_directory / f"{record.name}.json"
            raise SlotsegError(f"{path} is missing from the run. Restore it from a copy.")
        return value

    def save_record[Value](self, record: Record[Value], value: Value) -> None:
        """Stores `value` as `record`, replacing any earlier value."""
        self._write_file(
            self._records_directory / f"{record.name}.json", record.serialize_value(value)
        )

    def read_tensors(self, name: str) -> dict[str, Tensor] | None:
        """Returns the tensor record `name`, or None if it was never saved."""
        stored_name, convert = self._get_migration().locate_record(name, ".safetensors")
        tensors = self._read_tensor_file(self._records_directory / f"{stored_name}.safetensors")
        return None if tensors is None else convert(tensors)

    def save_tensors(self, name: str, tensors: dict[str, Tensor]) -> None:
        """Stores `tensors` as the record `name`, for values that are too large for JSON."""
        self._write_file(
            self._records_directory / f"{name}.safetensors", _serialize_tensors(tensors)
        )

    def read_image(self, name: str) -> Image.Image | None:
        """Returns the image record `name` in RGB, or None if it was never saved."""
        path = self._records_directory / f"{name}.png"
        content = self._storage.read(path)
        if content is None:
            return None
        try:
            return Image.open(io.BytesIO(content), formats=["PNG"]).convert("RGB")
        except (OSError, Image.DecompressionBombError):
            raise _create_corrupt_file_error(path, "it is not a readable PNG image") from None

    def list_image_names(self, prefix: str) -> list[str]:
        """Returns the sorted names of the image records that start with `prefix`."""
        return sorted(path.stem for path in self._records_directory.glob(f"{prefix}*.png"))

    def save_image(self, name: str, image: Image.Image) -> None:
        """Stores `image` as the record `name`."""
        buffer = io.BytesIO()
        image.save(buffer, "PNG")
        self._write_file(self._records_directory / f"{name}.png", buffer.getvalue())

    # Metrics

    def read_metrics(self) -> list[MetricsRow]:
        """Returns the logged rows in order. Each has a "step" and named values."""
        content = self._metrics_path.read_bytes() if self._metrics_path.is_file() else b""
        # Text after the last line break is a row that a killed process left incomplete.
        rows = [parse_json(line, self._metrics_path) for line in content.split(b"\n")[:-1]]
        if not all(isinstance(row, dict) and "step" in row for row in rows):
            raise _create_corrupt_file_error(self._metrics_path, "a row has no step")
        return rows

    def log_metrics(self, row: MetricsRow) -> None:
        """Appends `row`, which has a "step", to the metrics, and passes it to the monitor."""

        def append_row() -> None:
            self.directory.mkdir(parents=True, exist_ok=True)
            with self._metrics_path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(row) + "\n")
            metrics = {name: value for name, value in row.items() if name != "step"}
            self.monitor.log_metrics(self, int(row["step"]), metrics)

        processes.run_on_main(append_row)

    def truncate_metrics(self, last_step: int) -> None:
        """Deletes the rows after `last_step`, which a resumed run will log again."""
        rows = [row for row in self.read_metrics() if row["step"] <= last_step]
        self._write_file(
            self._metrics_path, "".join(json.dumps(row) + "\n" for row in rows).encode()
        )

    # Checkpoints and weights

    def read_checkpoint(self) -> dict[str, Tensor] | None:
        """Returns the tensors of the last checkpoint, or None if there is none."""
        if not self._checkpoint_path.is_file():
            return None
        tensors = self._read_tensor_file(self._checkpoint_path)
        return tensors and self._get_migration().migrate_checkpoint(tensors)

    def save_checkpoint(self, tensors: dict[str, Tensor]) -> None:
        """Replaces the checkpoint with `tensors`."""
        self._write_file(self._checkpoint_path, _serialize_tensors(tensors))

    def finish(self, model: nn.Module) -> None:
        """Stores the final weights of `model`, and deletes the checkpoint."""
        self._write_file(self._weights_path, _serialize_tensors(model.state_dict()))
        self._modify_directory(lambda: self._storage.delete(self._checkpoint_path))

    def copy_weights_from(self, source: "Run") -> None:
        """Finishes this run with the weights of `source`, and deletes the checkpoint."""
        self._write_file(self._weights_path, source._serialize_weights())
        self._modify_directory(lambda: self._storage.delete(self._checkpoint_path))

    def require_finished(self) -> None:
        """Checks that training is complete, and that every listed file exists.

        Raises:
            SlotsegError: The run is unfinished, or a file is missing.
        """
        self._storage.require_listed_files(self.directory)
        if not self.is_finished:
            raise SlotsegError(
                f"{self.directory} has not finished training. Repeat its command to resume it."
            )

    def require_weights(self) -> None:
        """Checks as `require_finished` does, but also accepts a run that has a checkpoint."""
        if self._checkpoint_path.is_file():
            self._storage.require_listed_files(self.directory)
        else:
            self.require_finished()

    def read_weights(self) -> dict[str, Tensor]:
        """Returns the final weights or, while the run is unfinished, those of its checkpoint.

        Raises:
            SlotsegError: The run has neither.
        """
        self.require_weights()
        if not self.is_finished and (checkpoint := self.read_checkpoint()):
            return {
                key.removeprefix(CHECKPOINT_MODEL_PREFIX): tensor
                for key, tensor in checkpoint.items()
                if key.startswith(CHECKPOINT_MODEL_PREFIX)
            }
        tensors = self._read_tensor_file(self._weights_path) or {}
        return self._get_migration().migrate_weights(tensors)

    def load_model[Module: nn.Module](self, build_model: Callable[[], Module]) -> Module:
        """Builds a model without drawing random numbers, loads the weights, and sets eval mode."""
        with SkipInitialization():
            model = build_model()
        self.load_weights_into(model)
        return model.eval()

    def load_weights_into(self, model: nn.Module, strict: bool = True) -> None:
        """Loads the weights into `model`; unless `strict`, either side may have further keys.

        Raises:
            SlotsegError: The tensors do not fit `model`.
        """
        try:
            model.load_state_dict(self.read_weights(), strict)
        except RuntimeError:
            raise SlotsegError(
                f"{self._weights_path} does not fit the settings. Leave out any "
                f"{format_option('settings')} entry that changes the model, or restore that file "
                f"and {CONFIG_NAME} from the same run."
            ) from None

    def compute_weights_digest(self) -> str:
        """Returns a digest of the weights or else of the checkpoint; empty if there is neither."""
        path = self._weights_path if self.is_finished else self._checkpoint_path
        return self._compute_digest(path) if path.is_file() else ""

    def compute_records_digest(self, name: str) -> str:
        """Returns a digest of the records called `name`, in any format; empty if there are none."""
        paths = sorted(self._records_directory.glob(f"{name}.*"))
        return "".join(map(self._compute_digest, paths))

    def _compute_digest(self, path: Path) -> str:
        return (self._storage.get_checksum(path) or compute_file_digest(path))[:32]

    # Whole runs

    def delete(self) -> None:
        """Deletes the run's files, and leaves any others in its directory."""

        def delete_files() -> None:
            # The settings go last, so that no other run adopts what an interruption leaves.
            self._storage.delete(self._weights_path)
            for path in list_run_files(self.directory):
                if path != self._config_path:
                    self._storage.delete(path)
            for name in STAGES_NAME, RECORDS_NAME:
                if (self.directory / name).exists():
                    shutil.rmtree(self.directory / name)
            self._storage.delete(self._config_path)

        processes.run_on_main(delete_files)

    def copy_from(self, source: "Run") -> None:
        """Copies all files of `source` and of its stages, converted to the current format."""
        self._modify_directory(lambda: self._copy_files(source))

    def _copy_files(self, source: "Run") -> None:
        """Writes the files of `source`, which may be this very run, in the current format."""
        source._storage.require_listed_files(source.directory)
        for stage in source.list_stages():
            self.get_stage(stage.directory.name)._copy_files(stage)
        data_digest = source.read_data_digest() if source.is_started else None
        settings = source._get_migration().settings
        for relative_path, content in source._serialize_files().items():
            if content is None:
                self._storage.delete(self.directory / relative_path)
            else:
                self._storage.write(self.directory / relative_path, content)
        # The settings go last, so that an interrupted copy does not count as a run.
        if data_digest is not None:
            self._storage.write_header(self.directory, data_digest, settings)

    def _serialize_files(self) -> dict[str, bytes | None]:
        """Returns the converted content of the files by relative path; None for a renamed one."""
        contents: dict[str, bytes | None] = {}
        migration = self._get_migration()
        for path in sorted(self._records_directory.glob("[!.]*.*")):
            old_key = f"{RECORDS_NAME}/{path.name}"
            content = self._storage.read(path) or b""
            conversions = migration.get_record_conversions(path.suffix)
            if path.suffix == ".png" or path.stem not in conversions:
                contents[old_key] = content
                continue
            name, convert = conversions[path.stem]
            if path.suffix == ".json":
                content = json.dumps(convert(parse_json(content, path)), indent=2).encode()
            else:
                content = _serialize_tensors(self.read_tensors(name) or {})
            contents[f"{RECORDS_NAME}/{name}{path.suffix}"] = content
            contents.setdefault(old_key, None)
        if self._metrics_path.is_file():
            contents[METRICS_NAME] = self._metrics_path.read_bytes()
        if checkpoint := self.read_checkpoint():
            contents[CHECKPOINT_NAME] = _serialize_tensors(checkpoint)
        if self.is_finished:
            contents[WEIGHTS_NAME] = self._serialize_weights()
        return contents

    def _serialize_weights(self) -> bytes:
        return _serialize_tensors(self.read_weights())

    def _get_migration(self) -> StoredRunMigration:
        if self.is_started:
            return self._create_migration(read_header(self.directory))
        # A stage that holds only weights has the format of the run around it.
        is_old = self._parent is not None and self._parent._get_migration().is_needed
        return self._create_migration({"format": 1 if is_old else RUN_FORMAT, "settings": {}})

    def _create_migration(self, header: dict[str, Any]) -> StoredRunMigration:
        try:
            return StoredRunMigration(header["format"], header["settings"], self.directory.name)
        except (AttributeError, KeyError, TypeError):
            raise SlotsegError(
                f"{self._config_path} is incomplete. Restore it from a copy."
            ) from None

    def _read_tensor_file(self, path: Path) -> dict[str, Tensor] | None:
        content = self._storage.read(path)
        try:
            return None if content is None else safetensors.torch.load(content)
        except SafetensorError as error:
            raise _create_corrupt_file_error(path, str(error)) from None

    def _write_file(self, path: Path, content: bytes) -> None:
        self._modify_directory(lambda: self._storage.write(path, content))

    def _modify_directory(self, modify_files: Callable[[], None]) -> None:
        """Calls `modify_files` in the main process, once the stored run has the current format."""

        def upgrade_and_modify() -> None:
            self._upgrade_format()
            modify_files()

        processes.run_on_main(upgrade_and_modify)

    def _upgrade_format(self) -> None:
        if self._parent:
            self._parent._upgrade_format()
        if self.is_started and self._get_migration().is_needed:
            self._copy_files(self)


def _serialize_tensors(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save({key: value.cpu().contiguous() for key, value in tensors.items()})


def _create_corrupt_file_error(path: Path, cause: str) -> SlotsegError:
    return SlotsegError(f"{path} is corrupt ({cause}). Restore it, or delete it and train again.")


def _drop_absent_weights_files(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    result = {key: _drop_absent_weights_files(value) for key, value in settings.items()}
    if isinstance(weights := result.get("weights"), str) and not Path(weights).is_file():
        result["weights"] = None
    return result
