"""Guards output paths: slotseg replaces only files that it wrote, and one job writes at a time."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from slotseg.core.distributed import processes
from slotseg.core.errors import SlotsegError, format_command, format_option
from slotseg.core.files import PARTIAL_SUFFIX
from slotseg.io.entries import Entry
from slotseg.io.managed_files import build_conflict_error, build_foreign_file_error, finish_swap
from slotseg.io.ownership import (
    IN_PROGRESS,
    MARKER,
    DirectoryLayout,
    OutputConflictError,
    read_layout,
    write_layout,
)

_PARTIAL_FILE_PATTERN = f".{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"


def require_replaceable(path: Path, signature: bytes, description: str) -> Path:
    """Checks that a single output file does not exist, or was written by slotseg.

    Args:
        path: The file to write.
        signature: Bytes that every file of this type that slotseg writes contains.
        description: The type of file, for the error message.

    Returns:
        `path`.

    Raises:
        SlotsegError: If `path` exists and lacks `signature`.
    """
    if path.exists() and (path.is_dir() or signature not in path.read_bytes()):
        raise SlotsegError(
            f"{path} exists, and is not an earlier {description}. Choose another name."
        )
    return path


def build_overwrite_error(directory: Path, contents: str) -> OutputConflictError:
    """Returns the error for a `directory` whose `contents` are replaced only with `overwrite`."""
    return OutputConflictError(
        f"{directory} holds {contents}. Choose another {format_option('out')}, or add "
        f"{format_option('overwrite', True)} to replace them."
    )


def lock_directory(
    directory: Path, layout: DirectoryLayout, inputs: Iterable[Entry] = ()
) -> AbstractContextManager[None]:
    """Runs `lock_directory_locally` on the main process. Every process must call it."""
    return processes.enter_on_main(lock_directory_locally(directory, layout, inputs))


@contextmanager
def lock_directory_locally(
    directory: Path, layout: DirectoryLayout, inputs: Iterable[Entry] = ()
) -> Iterator[None]:
    """Creates, marks and locks an output directory, and completes an interrupted file swap.

    Args:
        directory: The output directory.
        layout: The command and the names that it writes.
        inputs: The files that the command reads.

    Raises:
        OutputConflictError: If the directory belongs to another command or a running job, or has
            an input or a user's file under one of the layout's names.
    """
    previous_layout = read_layout(directory)
    _require_available(directory, layout, previous_layout)
    _require_inputs_outside(inputs, [directory / name for name in (*layout.all_names, IN_PROGRESS)])
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / f"{MARKER}.lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise OutputConflictError(
            f"Another slotseg job is writing {directory}. Wait for it, or choose another "
            f"{format_option('out')}."
        ) from None
    try:
        if previous_layout != layout:
            write_layout(directory, layout)
        _delete_partial_files(directory, layout)
        finish_swap(directory, layout.all_names)
        yield
    finally:
        # A job that wrote nothing must not claim files that are created here later.
        owned_names = layout.all_names if previous_layout else layout.names
        if not any((directory / name).exists() for name in (*owned_names, IN_PROGRESS)):
            (directory / MARKER).unlink(missing_ok=True)
        lock.release()


def _require_available(
    directory: Path, layout: DirectoryLayout, previous_layout: DirectoryLayout | None
) -> None:
    if directory.exists() and not directory.is_dir():
        raise OutputConflictError(
            f"{directory} is a file. Give a directory as {format_option('out')}."
        )
    if previous_layout is None:
        for name in layout.names:
            if (directory / name).exists():
                raise build_foreign_file_error(directory / name)
    elif previous_layout.command != layout.command:
        command = format_command(previous_layout.command)
        raise build_conflict_error(f"{directory} holds results of {command}.")


def _require_inputs_outside(inputs: Iterable[Entry], output_paths: list[Path]) -> None:
    existing_outputs = {path.resolve(): path for path in output_paths if path.exists()}
    if not existing_outputs:
        return
    for path in (entry.path for entry in inputs if entry.path):
        # For a symbolic link, both the target and the link itself could be replaced.
        target = path.resolve()
        link = path.parent.resolve() / path.name
        for ancestor in target, *target.parents, *link.parents:
            if ancestor in existing_outputs:
                raise build_conflict_error(
                    f"The input {path} is in {existing_outputs[ancestor]}, which is reserved for "
                    "the results."
                )


def _delete_partial_files(directory: Path, layout: DirectoryLayout) -> None:
    """Deletes the temporary files of atomic writes that a crash interrupted."""
    paths = list(directory.glob(_PARTIAL_FILE_PATTERN))
    for name in layout.names:
        paths += (directory / name).rglob(_PARTIAL_FILE_PATTERN)
    for path in paths:
        path.unlink()
