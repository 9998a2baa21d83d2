"""Stage 1: lists the images of a source as work items, without decoding them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from slotseg.io.cache import hash_value
from slotseg.io.entries import Entry
from slotseg.io.frames import format_frame_name
from slotseg.io.listing import normalize_name
from slotseg.io.sources import Clip, Source


class WorkItem(NamedTuple):
    """One image or video frame of a job.

    Attributes:
        position: The item's index in the source.
        entry: The file or array that holds it.
        frame: Its index within `entry`.
        clip: The clip that it is tracked in, if any.
        digest: The digest of the content of `entry`.
        key: The cache key of its result: a digest of the model, the content and, in a clip, all
            earlier frames.
    """

    position: int
    entry: Entry
    frame: int
    clip: Clip | None
    digest: str
    key: str

    @property
    def name(self) -> str:
        """The name that results and messages show."""
        return self._append_frame(self.entry.name)

    @property
    def stem(self) -> str:
        """The relative path of its output files, without a suffix."""
        return self._append_frame(self.entry.stem)

    @property
    def frame_in_file(self) -> int | None:
        """`frame`, or None if the file is a single image."""
        return self.frame if self.entry.frame_count else None

    def _append_frame(self, name: str) -> str:
        return format_frame_name(name, self.frame) if self.entry.frame_count else name


def plan_work_items(source: Source, digests: Sequence[str], model_key: str) -> list[WorkItem]:
    """Returns one work item for each image and frame of `source`, in order.

    Args:
        source: The job's inputs.
        digests: The content digest of each of `source.entries`.
        model_key: A digest of everything but the input that the results depend on.
    """
    items: list[WorkItem] = []
    for entry, digest in zip(source.entries, digests, strict=True):
        for frame in range(entry.frame_count or 1):
            clip = source.get_clip(entry, frame)
            continues_clip = clip and items and items[-1].clip is clip
            parent_key = items[-1].key if continues_clip else model_key
            key = hash_value((parent_key, digest, frame, bool(clip)))
            items.append(WorkItem(len(items), entry, frame, clip, digest, key))
    return items


def group_by_clip(items: Iterable[WorkItem]) -> dict[Clip, list[WorkItem]]:
    """Returns the frames of each clip among `items`, in order."""
    clips: dict[Clip, list[WorkItem]] = {}
    for item in items:
        if item.clip:
            clips.setdefault(item.clip, []).append(item)
    return clips


def assign_clip_stems(items: Iterable[WorkItem]) -> dict[Clip, str]:
    """Returns a distinct relative path, without a suffix, for the output files of each clip."""
    stems = {}
    used_stems = set()
    for clip_number, clip in enumerate(group_by_clip(items), 1):
        stem = clip.stem
        while normalize_name(stem) in used_stems:
            stem = f"{stem}.{clip_number}"
        used_stems.add(normalize_name(stem))
        stems[clip] = stem
    return stems
