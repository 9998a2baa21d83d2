"""Finds and splits the unlabelled clips that video prediction uses."""

from pathlib import PurePosixPath

from slotseg.core.errors import SlotsegError, TooShortError, UnreadableError
from slotseg.datasets import bair
from slotseg.datasets.splits import (
    SplitLoaders,
    group_by_split_directory,
    load_split,
    partition_splits,
)
from slotseg.io.entries import ErrorHandler, Inputs, list_entries, log_ignored_files
from slotseg.io.sources import Clip, group_into_clips, log_unreadable


def raise_unless_too_short(name: str, error: UnreadableError) -> None:
    """The error handler for scoring, where skipping a corrupt clip would change the score."""
    if not isinstance(error, TooShortError):
        raise error
    log_unreadable(name, error)


def find_clips(inputs: Inputs, on_error: ErrorHandler) -> list[Clip]:
    """Lists the videos, numbered frames and BAIR records in `inputs`.

    Args:
        inputs: Paths, arrays or a torch data set. Images without a frame number are skipped.
        on_error: Called for each clip that cannot be read.

    Raises:
        SlotsegError: If there is no readable clip.
    """
    clips, ignored = [], {}
    entries = list_entries(inputs, on_error, {bair.SUFFIX: bair.list_clip_entries}, True)
    for clip in group_into_clips(entries, True):
        if not isinstance(clip, Clip):
            ignored[clip.name] = "it is an image without a frame number"
            continue
        stems = {PurePosixPath(entry.name).stem for entry in clip.entries}
        if len(stems) < len(clip.entries):
            cause = "some of its frames exist in two formats"
            on_error(clip.name, UnreadableError(clip.name, cause))
        else:
            clips.append(clip)
    log_ignored_files(ignored)
    if not clips:
        raise SlotsegError("No clip can be read. Pass videos, or directories of numbered frames.")
    return clips


def split_clips(clips: list[Clip], root: object) -> tuple[list[Clip], list[Clip]]:
    """Returns the training and validation clips, as `partition_splits` decides them.

    Raises:
        SlotsegError: If the directories of `root` form several splits, and none is for training.
    """
    training, validation = partition_splits(_find_splits(clips), id, root)
    return training.items, validation.items


def select_clips(clips: list[Clip], split: str | None, root: object) -> list[Clip]:
    """Returns the clips of `split`. None selects the validation split, or else every clip.

    Raises:
        SlotsegError: If `split` matches no split of `root`, or several.
    """
    return load_split(_find_splits(clips), split, id, root).items


def _find_splits(clips: list[Clip]) -> SplitLoaders[Clip]:
    splits = group_by_split_directory(clips, lambda clip: PurePosixPath(clip.entries[0].name))
    return {name: members.copy for name, members in splits.items()}
