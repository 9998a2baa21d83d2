"""Stage 4: writes the result files from the cache, with one image in memory at a time."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from slotseg.core.progress import log_message
from slotseg.core.segmentation import BACKGROUND_LABEL, crop_to_box, list_table_columns
from slotseg.exporters import coco, layout, yolo
from slotseg.exporters.tables import write_embeddings, write_table
from slotseg.exporters.tracks import ClipRows, ClipTracks, FrameRows, write_tracks
from slotseg.exporters.yolo_splits import SplitAssigner, find_sequence_starts
from slotseg.io.sources import Clip
from slotseg.pipeline.cache import MediaCache, ResultCache
from slotseg.pipeline.plan import WorkItem, assign_clip_stems, group_by_clip
from slotseg.pipeline.records import ResultRecord
from slotseg.pipeline.renderer import THUMBNAIL, get_copy_key, read_polygons
from slotseg.postprocess.class_assignment import ClassAssignment


class JobOutput(NamedTuple):
    """What the first three stages of a job have computed.

    Attributes:
        plan: All work items.
        items: Those of them that have a result.
        cache: Holds the results.
        classes: The classes of the objects, with images indexed as in `items`.
    """

    plan: list[WorkItem]
    items: list[WorkItem]
    cache: ResultCache
    classes: ClassAssignment


def list_file_names(plan: list[WorkItem], has_yolo: bool) -> Iterator[str]:
    """Yields the relative path of every result file that a job with this `plan` can write."""
    yield from (layout.ANNOTATIONS, layout.OBJECTS, layout.VECTORS, layout.REPORT)
    yield from map(_get_mask_name, plan)
    for stem in assign_clip_stems(plan).values():
        yield from (_get_overlay_name(stem), _get_mot_name(stem), layout.TRACK_TABLE)
    if has_yolo:
        yield yolo.DATA_YAML
        for item in plan:
            yield from yolo.get_file_names(item.stem, yolo.TRAIN)
            yield from yolo.get_file_names(item.stem, yolo.VAL)


class Exporter:
    """The export stage of one job. Each `write_*` method writes one output format.

    Args:
        directory: The staging directory.
        output: The results to write.
        media: Holds the rendered image copies and overlay videos.
    """

    def __init__(self, directory: Path, output: JobOutput, media: MediaCache) -> None:
        self._directory = directory
        self._plan, self._items, self._cache, self._classes = output
        self._media = media
        self._clip_stems = assign_clip_stems(self._plan)
        self._yolo_splits: list[str] = []

    def write_label_maps(self) -> None:
        """Writes `masks/`."""
        for item in self._items:
            self._write_file(_get_mask_name(item), self._cache.read_record(item).png)

    def write_tables(self) -> None:
        """Writes `objects.csv` and `vectors.npy`."""
        rows = (self._read_rows(index)[0] for index in range(len(self._items)))
        channel_count = max(self._cache.read_record(item).channel_count for item in self._items)
        write_table(self._directory / layout.OBJECTS, list_table_columns(channel_count), rows)
        vectors = (self._cache.read_record(item).vectors for item in self._items)
        write_embeddings(self._directory / layout.VECTORS, vectors)

    def write_overlays(self, video_keys: dict[Clip, str]) -> None:
        """Writes `overlays/`, given the media key of each clip's video."""
        for clip, key in video_keys.items():
            name = _get_overlay_name(self._clip_stems[clip])
            self._media.publish_file(key, self._directory, name)

    def write_tracks(self) -> list[ClipTracks]:
        """Writes `tracks.csv` and `tracks/` if the job has clips, and returns some tracks."""
        if not any(item.clip for item in self._items):
            return []
        return write_tracks(self._directory / layout.TRACK_TABLE, self._iterate_clip_rows())

    def write_yolo(self, split_assigner: SplitAssigner) -> None:
        """Writes `yolo/`, with the splits of `split_assigner`."""
        stems = [item.stem for item in self._items]
        self._yolo_splits = split_assigner.assign_splits(stems, self._group_related_images())
        data_yaml = yolo.format_data_yaml(self._classes.class_model.names, self._yolo_splits)
        self._write_file(yolo.DATA_YAML, data_yaml.encode())
        for index, (item, split) in enumerate(zip(self._items, self._yolo_splits, strict=True)):
            image_name, label_name = yolo.get_file_names(item.stem, split)
            self._media.publish_file(get_copy_key(item), self._directory, image_name)
            class_ids = self._classes.get_image_class_ids(index)
            text = yolo.format_label_file(class_ids, read_polygons(item, self._cache))
            self._write_file(label_name, text.encode())
        if yolo.VAL not in self._yolo_splits:
            log_message(
                "YOLO's val split is empty, because the frames of one sequence stay together. Add "
                "other images or clips, or move some there."
            )

    def write_coco(self, info: dict[str, Any], as_polygons: bool) -> None:
        """Writes `annotations.json`, which refers to the files of an earlier `write_yolo`.

        Args:
            info: The model and settings that gave the results.
            as_polygons: Whether masks are polygons instead of run lengths.
        """
        clips = list(group_by_clip(self._items))
        videos = [
            {"file_name": clip.name, "overlay_file": _get_overlay_name(self._clip_stems[clip])}
            for clip in clips
        ]
        coco.write_coco(
            self._directory / layout.ANNOTATIONS,
            {"description": "Model-labelled by slotseg", "vector_file": layout.VECTORS} | info,
            {
                "categories": [{"name": name} for name in self._classes.class_model.names],
                "videos": videos,
                "images": self._iterate_coco_images(clips),
                "annotations": self._iterate_coco_annotations(as_polygons),
            },
        )

    def _group_related_images(self) -> list[str]:
        """Returns, for each item, a digest that its copies and its clip or sequence share."""
        groups: dict[str, str] = {}
        for frames in group_by_clip(self._items).values():
            groups |= {frame.digest: frames[0].digest for frame in frames}
        images = [item for item in self._items if not item.clip and not item.entry.frame_count]
        thumbnails = [self._cache[THUMBNAIL.get_key(item)] for item in images]
        starts = find_sequence_starts([item.name for item in images], thumbnails)
        for item, start in zip(images, starts, strict=True):
            first_digest = images[start].digest
            if item.digest != first_digest:
                groups.setdefault(item.digest, groups.get(first_digest, first_digest))
        return [groups.get(item.digest, item.digest) for item in self._items]

    def _iterate_coco_images(self, clips: list[Clip]) -> Iterator[coco.JsonObject]:
        video_ids = {clip: video_id for video_id, clip in enumerate(clips, 1)}
        for index, item in enumerate(self._items):
            image: coco.JsonObject = {"file_name": item.name, "mask_file": _get_mask_name(item)}
            if item.clip:
                image["video_id"] = video_ids[item.clip]
            if self._yolo_splits:
                image["yolo_files"] = yolo.get_file_names(item.stem, self._yolo_splits[index])
            height, width = self._cache.read_record(item).metadata["shape"]
            yield image | {"width": width, "height": height, "background": BACKGROUND_LABEL}

    def _iterate_coco_annotations(self, as_polygons: bool) -> Iterator[coco.JsonObject]:
        first_vector_row = 0
        for index, item in enumerate(self._items):
            record = self._cache.read_record(item)
            yield from self._annotate_objects(index, record, first_vector_row, as_polygons)
            yield from self._annotate_proposals(index, record, as_polygons)
            first_vector_row += len(record.vectors)

    def _annotate_objects(
        self, index: int, record: ResultRecord, first_vector_row: int, as_polygons: bool
    ) -> Iterator[coco.JsonObject]:
        shape = record.metadata["shape"]
        labels = record.read_labels() if as_polygons else None
        rles = iter(record.metadata["object_rles"])
        segments = record.read_segments(self._classes.get_image_classes(index))
        for vector_row, segment in enumerate(segments, first_vector_row):
            if segment.background:
                continue
            segmentation: Any = coco.build_rle_segmentation(next(rles), shape)
            if labels is not None:
                mask = crop_to_box(labels, segment.box) == segment.id
                segmentation = coco.build_polygon_segmentation(mask, segment.box, shape)
            annotation = coco.build_annotation(
                index + 1, segment.kind, segmentation, segment.area, segment.box, segment.confidence
            )
            yield annotation | {"label": segment.id, "vector_row": vector_row}

    def _annotate_proposals(
        self, index: int, record: ResultRecord, as_polygons: bool
    ) -> Iterator[coco.JsonObject]:
        shape = record.metadata["shape"]
        class_ids = self._classes.class_model.predict_ids(record.proposal_vectors).tolist()
        rles = record.metadata["proposal_rles"]
        for proposal, rle, class_id in zip(record.read_proposals(), rles, class_ids, strict=True):
            segmentation: Any = coco.build_rle_segmentation(rle, shape)
            if as_polygons:
                segmentation = coco.build_polygon_segmentation(proposal.mask, proposal.box, shape)
            area = int(proposal.mask.sum())
            annotation = coco.build_annotation(
                index + 1, class_id, segmentation, area, proposal.box, proposal.confidence
            )
            yield annotation | {"proposal": True}

    def _iterate_clip_rows(self) -> Iterator[ClipRows]:
        clips = group_by_clip(self._plan)
        for clip, indices in groupby(range(len(self._items)), lambda i: self._items[i].clip):
            if clip:
                mot_path = self._directory / _get_mot_name(self._clip_stems[clip])
                frames = self._iterate_frame_rows(indices, clips[clip][0].position)
                yield ClipRows(clip.name, mot_path, frames)

    def _iterate_frame_rows(self, indices: Iterable[int], clip_start: int) -> Iterator[FrameRows]:
        for index in indices:
            rows, moved_ids = self._read_rows(index)
            yield FrameRows(self._items[index].position - clip_start, rows, moved_ids)

    def _read_rows(self, index: int) -> tuple[list[dict[str, Any]], set[int]]:
        """Returns the table rows of the item at `index`, and the ids of its tracks that moved."""
        item = self._items[index]
        metadata = self._cache.read_record(item).metadata
        classes = self._classes.get_image_classes(index)
        # Copies of one file share a record, so the name in its rows may be that of another copy.
        rows = [
            row | {"file": item.name, "class": class_name, "class_id": class_id}
            for row, (class_id, class_name) in zip(metadata["rows"], classes, strict=True)
        ]
        return rows, set(metadata["moved"])

    def _write_file(self, name: str, content: bytes) -> None:
        path = self._directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _get_mask_name(item: WorkItem) -> str:
    return f"{layout.MASKS}/{item.stem}.png"


def _get_overlay_name(clip_stem: str) -> str:
    return f"{layout.OVERLAYS}/{clip_stem}.mp4"


def _get_mot_name(clip_stem: str) -> str:
    return f"{layout.TRACKS}/{clip_stem}.txt"
