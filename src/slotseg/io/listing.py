"""Lists the files in a directory, without system files and without slotseg's own outputs."""

import os
import re
import unicodedata
from collections.abc import Container, Iterable, Iterator
from pathlib import Path, PurePosixPath

from slotseg.core.errors import SlotsegError
from slotseg.core.files import PARTIAL_SUFFIX
from slotseg.io.ownership import IN_PROGRESS, MARKER, list_output_names, read_layout

_SYSTEM_FILE_NAMES = frozenset(
    """__macosx @eadir $recycle.bin .ds_store thumbs.db ehthumbs.db desktop.ini .directory .trashes
    .spotlight-v100 .fseventsd .temporaryitems .localized""".split()
) | {"system volume information", "icon\r"}
_SYSTEM_FILE_PREFIXES = ("._", ".Trash-")
_VOC_MASK_DIRECTORIES = ("SegmentationObject", "SegmentationClass")


def require_path(path: str | os.PathLike[str]) -> Path:
    """Returns `path` with `~` expanded.

    Raises:
        SlotsegError: If it does not exist.
    """
    expanded_path = Path(path).expanduser()
    if not expanded_path.exists():
        raise SlotsegError(f"{expanded_path} does not exist. Check the path.")
    return expanded_path


def parse_sequence_name(name: str) -> str | None:
    """Returns what the numbered frames of one clip share: `a/cam_07.png` gives `a/cam`.

    Returns None if the file name has no number.
    """
    path = PurePosixPath(name)
    match = re.fullmatch(r"(.*?)\d+(\D*)", path.stem)
    if match is None:
        return None
    return (path.parent / "".join(match.groups()).strip(" ._-()")).as_posix()


def normalize_name(name: str) -> str:
    """Returns one form for all the spellings that Windows or macOS treat as the same name."""
    return unicodedata.normalize("NFC", name).casefold()


def compute_unique_prefixes(directories: set[Path]) -> dict[Path, str]:
    """Returns the fewest trailing path parts that distinguish `directories`, each with a slash."""
    # Unlike `resolve`, `normpath` keeps the name of a symlink. The root is dropped.
    reversed_parts = {
        directory: Path(os.path.normpath(directory.absolute())).parts[:0:-1]
        for directory in directories
    }
    distinct_paths = set(reversed_parts.values())
    part_count = 0
    while len({parts[:part_count] for parts in distinct_paths}) < len(distinct_paths):
        part_count += 1
    return {
        directory: "".join(f"{part}/" for part in reversed(parts[:part_count]))
        for directory, parts in reversed_parts.items()
    }


def is_prediction_output(path: Path) -> bool:
    """Returns whether slotseg wrote `path`, other than as a generated data set."""
    resolved = path.resolve()
    for directory, child in zip(resolved.parents, (resolved, *resolved.parents), strict=False):
        layout = read_layout(directory)
        if layout and not layout.is_dataset and child.name in list_output_names(directory, layout):
            return True
    return False


def list_ground_truth_files(directory: Path) -> Iterator[Path]:
    """Yields the files below `directory` that may be labels: neither hidden nor predictions."""
    if directory.is_dir() and not is_prediction_output(directory):
        for path, ignore_reason in _walk_directory(directory, None, set()):
            if not ignore_reason:
                yield path


def list_files(directory: Path, suffixes: Container[str]) -> list[Path]:
    """Returns those files of `scan_directory` that are not to be ignored."""
    return [
        path for path, ignore_reason in scan_directory(directory, suffixes) if not ignore_reason
    ]


def scan_directory(directory: Path, suffixes: Container[str]) -> list[tuple[Path, str | None]]:
    """Lists the files at any depth, except system files and slotseg's outputs.

    Args:
        directory: Where to start.
        suffixes: The lowercase suffixes, with their dot, of the files that are input.

    Returns:
        Each path in natural order, with the reason to ignore it, if any. An inaccessible
        subdirectory is listed as a file, so that reading it reports the cause.
    """
    files = []
    for path, ignore_reason in _walk_directory(directory, None, set()):
        if not (ignore_reason or path.suffix.lower() in suffixes or path.is_dir()):
            ignore_reason = "its suffix is not that of an image or a video"
        files.append((path, ignore_reason))
    return sorted(files, key=lambda file: get_natural_sort_key(file[0]))


def get_natural_sort_key(path: Path) -> tuple[list[str | int], str]:
    """Returns a key that ignores case, and sorts frame2 before frame10."""
    # Splitting on a group puts the numbers at the odd indices.
    tokens = re.split(r"(\d+)", path.as_posix().casefold())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], str(path)


def _walk_directory(
    directory: Path, ignore_reason: str | None, visited: set[Path]
) -> Iterator[tuple[Path, str | None]]:
    is_root = not visited
    resolved = directory.resolve()
    if resolved in visited:
        return
    visited.add(resolved)
    try:
        is_directory = _read_directory(directory)
    except OSError:
        if is_root:
            raise
        yield directory, ignore_reason
        return
    mask_directories = set(_VOC_MASK_DIRECTORIES)
    if is_directory.get("images") or is_directory.get("videos"):
        mask_directories.add("masks")
    for name in _select_user_names(directory, sorted(is_directory), is_root):
        child_reason = ignore_reason or ("it is hidden" if name.startswith(".") else None)
        if not is_directory[name]:
            yield directory / name, child_reason
            continue
        if name in mask_directories:
            child_reason = child_reason or "it is in a directory of masks"
        # A directory that is ignored here may still be read through another symlink.
        child_visited = visited if child_reason == ignore_reason else set(visited)
        yield from _walk_directory(directory / name, child_reason, child_visited)


def _read_directory(directory: Path) -> dict[str, bool]:
    """Returns whether each name is a directory. A broken or circular symlink counts as a file."""
    with os.scandir(directory) as entries:
        return {
            entry.name: Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()
            for entry in entries
        }


def _select_user_names(directory: Path, names: Iterable[str], is_root: bool) -> Iterator[str]:
    """Yields those `names` in `directory` that neither the system nor slotseg wrote."""
    layout = read_layout(directory)
    output_names = list_output_names(directory, layout) if layout else set()
    if layout and (layout.is_dataset or is_root):
        output_names -= set(layout.images)
    for name in names:
        is_system_file = name.casefold() in _SYSTEM_FILE_NAMES
        if is_system_file or name.startswith(_SYSTEM_FILE_PREFIXES) or name in output_names:
            continue
        is_partial_file = name.startswith(".") and name.endswith(PARTIAL_SUFFIX)
        if layout and (is_partial_file or name.startswith((MARKER, IN_PROGRESS))):
            continue
        yield name
