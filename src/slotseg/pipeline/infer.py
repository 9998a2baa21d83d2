"""Stage 2: segments the work items that the cache lacks, and resumes clips where they stopped."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from slotseg.core.errors import SlotsegError, UnreadableError
from slotseg.core.segmentation import Segmentation
from slotseg.core.types import Pixels
from slotseg.io.cache import hash_value
from slotseg.io.sources import Clip, Source, SourceImage
from slotseg.methods.clip_state import ClipState
from slotseg.methods.segmenter import Segmenter
from slotseg.pipeline.cache import ResultCache
from slotseg.pipeline.plan import WorkItem, group_by_clip
from slotseg.pipeline.records import encode_record

CHECKPOINT_SECONDS = 1.0
# Replaces the state of a finished video, which unlike a directory of frames cannot grow.
_FINISHED_STATE = b""


class SegmentedImage(NamedTuple):
    """A work item, its uint8 pixels of shape (height, width, 3), and its result."""

    item: WorkItem
    pixels: Pixels
    result: Segmentation


class Inference:
    """The inference stage of one job.

    Args:
        segmenter: The model.
        source: The job's inputs.
        plan: All work items of `source`.
        cache: Holds the results of earlier jobs, and receives the new ones.
        is_exported: Whether the job writes files, and can therefore be resumed.

    Attributes:
        pending_positions: The positions of the items that must be segmented, in ascending order.
    """

    def __init__(
        self,
        segmenter: Segmenter,
        source: Source,
        plan: list[WorkItem],
        cache: ResultCache,
        is_exported: bool,
    ) -> None:
        self._segmenter = segmenter
        self._source = source
        self._plan = plan
        self._cache = cache
        self._is_exported = is_exported
        self._entry_offsets = {item.entry.stem: item.position for item in plan if item.frame == 0}
        self._checkpoint_keys: dict[Clip, str] = {}
        self._clip_states: dict[Clip, ClipState] = {}
        self._missing_positions: set[int] = set()

        pending_items = [item for item in plan if not item.clip and item.key not in cache]
        for clip, frames in group_by_clip(plan).items():
            pending_items += self._find_pending_frames(clip, frames)
        self.pending_positions = sorted(item.position for item in pending_items)

    def segment_pending(self) -> Iterator[SegmentedImage]:
        """Segments the pending items. Each is yielded after its result is in the cache."""
        images = self._source.read(self.pending_positions)
        item = None
        checkpoint_time = time.monotonic()
        for image, result in self._segmenter.segment(images, self._restore_clip_state):
            if item and item.clip is not image.clip:
                self._finish_clip(item)
            item = self._plan[self._get_position(image)]
            # Of a frame with static objects, only the copy without them is exported.
            is_exported = self._is_exported and not (item.clip and self._segmenter.moving_only)
            self._cache[item.key] = encode_record(result, is_exported)
            is_checkpoint_due = time.monotonic() - checkpoint_time >= CHECKPOINT_SECONDS
            if item.clip and self._is_exported and is_checkpoint_due:
                self._cache[_get_state_key(item)] = self._clip_states[item.clip].to_bytes()
                checkpoint_time = time.monotonic()
            yield SegmentedImage(item, image.pixels, result)
        if item:
            self._finish_clip(item)

    def finalize_plan(self) -> list[WorkItem]:
        """Ends the stage, and returns the plan with the keys of the results to publish.

        These differ from the original keys if only moving objects are kept. An item whose key is
        not in the cache is unreadable, and is listed in `source.skipped`.
        """
        plan = self._remove_static_objects() if self._segmenter.moving_only else self._plan
        self._missing_positions = {item.position for item in plan if item.key not in self._cache}
        # Reading the frames that an earlier job skipped records the cause.
        positions = sorted(self._missing_positions.difference(self.pending_positions))
        for image in self._source.read(positions):
            cause = "it could not be read when its clip was tracked"
            self._source.record_skipped(image.name, UnreadableError(image.name, cause))
        return plan

    def reload_images(self, items: list[WorkItem]) -> Iterator[SegmentedImage]:
        """Decodes `items` again, and yields them with their cached results.

        Raises:
            SlotsegError: If an input has changed since it was segmented.
        """
        images = self._source.read([item.position for item in items])
        for item in items:
            image = next(images, None)
            result = self._cache.read_record(item).to_segmentation(item.name)
            if (
                image is None
                or self._get_position(image) != item.position
                or image.pixels.shape[:2] != result.labels.shape
            ):
                raise SlotsegError(f"{item.name} changed during the job. Repeat the command.")
            yield SegmentedImage(item, image.pixels, result)

    def attach_provenance(self, item: WorkItem, result: Segmentation) -> Segmentation:
        """Decodes `item` again, and returns `result` with the metadata that depends on its input.

        Raises:
            SlotsegError: If the input has changed since it was segmented.
        """
        for image in self._source.read([item.position]):
            if image.pixels.shape[:2] == result.labels.shape:
                return image.attach_provenance(result)
        raise SlotsegError(f"{item.name} changed during the job. Repeat the command.")

    def iterate_resume_records(self) -> Iterator[tuple[str, bytes]]:
        """Yields the keys and records that a later job needs to extend this job's clips."""
        segmented_items = (
            item for item in self._plan if item.position not in self._missing_positions
        )
        for frames in group_by_clip(segmented_items).values():
            state_key = _get_state_key(frames[-1])
            if frames[-1].entry.frame_count:
                yield state_key, _FINISHED_STATE
                continue
            yield state_key, self._cache[state_key]
            if self._segmenter.moving_only:
                # A track that has not moved yet may move in frames that are added later.
                yield from ((item.key, self._cache[item.key]) for item in frames)

    def _remove_static_objects(self) -> list[WorkItem]:
        """Caches a copy of each frame's result that has only the tracks that moved in its clip.

        Returns:
            The plan, in which the frames of clips have the keys of those copies.
        """
        cache = self._cache
        filtered_plan = list(self._plan)
        for frames in group_by_clip(self._plan).values():
            records = (cache.read_record(item) for item in frames if item.key in cache)
            moved_ids = {label for record in records for label in record.metadata["moved"]}
            for item in frames:
                key = hash_value([item.key, frames[-1].key])
                filtered_plan[item.position] = item._replace(key=key)
                if item.key in cache and key not in cache:
                    result = cache.read_record(item).to_segmentation(item.name)
                    result = replace(result.select_objects(moved_ids), frame=item.frame_in_file)
                    cache[key] = encode_record(result, self._is_exported)
        return filtered_plan

    def _find_pending_frames(self, clip: Clip, frames: list[WorkItem]) -> list[WorkItem]:
        """Returns the frames after the clip's last checkpoint, and remembers that checkpoint."""
        for index in reversed(range(len(frames))):
            state_key = _get_state_key(frames[index])
            if state_key in self._cache:
                if self._cache[state_key] == _FINISHED_STATE:
                    return []
                self._checkpoint_keys[clip] = state_key
                return frames[index + 1 :]
        return frames

    def _restore_clip_state(self, clip: Clip) -> ClipState:
        if state_key := self._checkpoint_keys.get(clip):
            self._clip_states[clip] = ClipState.from_bytes(self._cache[state_key])
        else:
            self._clip_states[clip] = ClipState()
        return self._clip_states[clip]

    def _finish_clip(self, last_item: WorkItem) -> None:
        if last_item.clip:
            state = self._clip_states.pop(last_item.clip)
            self._cache[_get_state_key(last_item)] = state.to_bytes()

    def _get_position(self, image: SourceImage) -> int:
        assert image.entry is not None
        return self._entry_offsets[image.entry.stem] + image.frame


def _get_state_key(item: WorkItem) -> str:
    """Returns the cache key of the clip's state after the frame `item`."""
    return f"state:{item.key}"
