"""Tracks the files that slotseg wrote into a directory, and replaces them in one transaction."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

from slotseg.core.errors import format_option
from slotseg.core.files import compute_file_digest, read_json, write_json
from slotseg.core.interrupts import capture_interrupts
from slotseg.io.ownership import CHECKSUMS, IN_PROGRESS, OutputConflictError

_STAGING_DIRECTORY = f"{IN_PROGRESS}/staged"
_SWAP_PLAN = f"{IN_PROGRESS}/swap.json"
_CHECKSUM_LENGTH = 16


class ManagedFiles:
    """The files under some top-level names of a directory. A file name is a relative POSIX path.

    Args:
        directory: The output directory.
        top_level_names: The files and subdirectories to manage.

    Attributes:
        existing_names: All files under those names, including the user's.
        checksums: The checksum of each file that slotseg wrote, including deleted ones.
    """

    def __init__(self, directory: Path, top_level_names: Sequence[str]) -> None:
        self.directory = directory
        self._top_level_names = top_level_names
        self.existing_names = _list_file_names(directory, top_level_names)
        self.checksums: dict[str, str] = {}
        if (directory / CHECKSUMS).exists():
            self.checksums = read_json(directory / CHECKSUMS)

    @property
    def names(self) -> set[str]:
        """The existing files that slotseg wrote."""
        return self.existing_names.intersection(self.checksums)

    def require_unedited(self) -> None:
        """Protects results that the user has corrected in place.

        Raises:
            OutputConflictError: If a file differs from its checksum.
        """
        for name in sorted(self.names):
            _require_checksum(self.directory / name, self.checksums[name])

    def require_writable(self, names: Iterable[str]) -> None:
        """Checks that the files `names` can be written without replacing a user's file.

        Raises:
            OutputConflictError: If a user's file has one of these names, or that of a parent.
        """
        managed_names = self.names
        foreign_names = self.existing_names - managed_names
        for name in names:
            for parent in PurePath(name).parents if foreign_names else ():
                if parent.as_posix() in foreign_names:
                    raise build_foreign_file_error(self.directory / parent)
            path = f"{self.directory}/{name}"
            if name in managed_names or not os.path.lexists(path):
                continue
            # On a case-insensitive file system, `name` may be a managed file in another spelling.
            aliases = (other for other in managed_names if other.casefold() == name.casefold())
            if not any((self.directory / alias).samefile(path) for alias in aliases):
                raise build_foreign_file_error(Path(path))

    @contextmanager
    def replace_atomically(self) -> Iterator[Path]:
        """Yields a staging directory, whose files replace all managed files when the block ends.

        Raises:
            OutputConflictError: If the swap would replace an edited file or a user's file.
        """
        staging_directory = self.directory / _STAGING_DIRECTORY
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir(parents=True)
        try:
            yield staging_directory
            new_checksums = {
                name: compute_checksum(staging_directory / name)
                for name in sorted(_list_file_names(staging_directory, self._top_level_names))
            }
            # The directory may have changed while the job ran.
            self.existing_names = _list_file_names(self.directory, self._top_level_names)
            self.require_writable(new_checksums)
            self.require_unedited()
        except BaseException:
            shutil.rmtree(staging_directory, ignore_errors=True)
            with suppress(OSError):
                staging_directory.parent.rmdir()
            raise
        try:
            old_checksums = {name: self.checksums[name] for name in self.names}
            _write_swap_plan(self.directory, old_checksums, new_checksums)
            finish_swap(self.directory, self._top_level_names)
        except KeyboardInterrupt:
            with capture_interrupts(deferred=True):
                finish_swap(self.directory, self._top_level_names)
            raise


def finish_swap(directory: Path, top_level_names: Sequence[str]) -> None:
    """Completes the pending file swap of `directory`, if there is one. Every step is idempotent.

    Args:
        directory: The output directory.
        top_level_names: The swap changes no file outside these, whatever its plan lists.

    Raises:
        OutputConflictError: If a file to replace was edited after the swap was planned.
    """
    if not (directory / _SWAP_PLAN).exists():
        return
    plan = read_json(directory / _SWAP_PLAN)
    old_checksums = _select_managed(plan["old"], top_level_names)
    new_checksums = _select_managed(plan["new"], top_level_names)
    write_json(directory / CHECKSUMS, old_checksums | new_checksums, indent=None)
    if obsolete_names := old_checksums.keys() - new_checksums.keys():
        for name in obsolete_names:
            _require_checksum(directory / name, old_checksums.pop(name))
            (directory / name).unlink(missing_ok=True)
            with suppress(OSError):
                for parent in PurePath(name).parents[:-1]:
                    (directory / parent).rmdir()
        # On a case-insensitive file system, repeating these deletions could remove a new file.
        _write_swap_plan(directory, old_checksums, new_checksums)
    for name, checksum in new_checksums.items():
        staged_path = directory / _STAGING_DIRECTORY / name
        if checksum != old_checksums.get(name) and staged_path.exists():
            _require_checksum(directory / name, old_checksums.get(name))
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            staged_path.replace(directory / name)
    write_json(directory / CHECKSUMS, new_checksums, indent=None)
    shutil.rmtree(directory / IN_PROGRESS)


def build_conflict_error(cause: str) -> OutputConflictError:
    """Returns an error with the sentence `cause`, and the advice to choose another output path."""
    return OutputConflictError(f"{cause} Choose another {format_option('out')}.")


def build_foreign_file_error(path: Path) -> OutputConflictError:
    """Returns the error for a user's file at the output `path`."""
    return build_conflict_error(f"{path} exists, and slotseg did not write it.")


def compute_checksum(path: Path) -> str:
    """Returns the truncated SHA-256 of the file at `path`, in hexadecimal."""
    return compute_file_digest(path)[:_CHECKSUM_LENGTH]


def _write_swap_plan(
    directory: Path, old_checksums: dict[str, str], new_checksums: dict[str, str]
) -> None:
    write_json(directory / _SWAP_PLAN, {"old": old_checksums, "new": new_checksums}, indent=None)


def _require_checksum(path: Path, expected: str | None) -> None:
    if not path.exists():
        return
    if expected is None:
        raise build_foreign_file_error(path)
    if compute_checksum(path) != expected:
        raise OutputConflictError(
            f"{path} was edited after slotseg wrote it. Choose another {format_option('out')}, or "
            "delete that file."
        )


def _select_managed(checksums: dict[str, str], top_level_names: Sequence[str]) -> dict[str, str]:
    """Drops names outside `top_level_names`, because a swap plan on disk is untrusted input."""
    selected = {}
    for name, checksum in checksums.items():
        parts = PurePath(name).parts
        if parts and parts[0] in top_level_names and ".." not in parts:
            selected[name] = checksum
    return selected


def _list_file_names(directory: Path, top_level_names: Sequence[str]) -> set[str]:
    names = {name for name in top_level_names if (directory / name).is_file()}
    for top_level_name in top_level_names:
        for parent, _, file_names in os.walk(directory / top_level_name):
            prefix = Path(parent).relative_to(directory).as_posix()
            names.update(f"{prefix}/{file_name}" for file_name in file_names)
    return names
