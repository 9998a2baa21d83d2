"""Reads the predictions of any method: label maps, a COCO file or a Python callable."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask
from torch import Tensor

from slotseg.core.errors import SlotsegError
from slotseg.core.files import read_json
from slotseg.core.segmentation import Segmentation
from slotseg.core.types import Labels, Pixels
from slotseg.datasets.annotation_files import validate_content
from slotseg.datasets.base import Annotation, Dataset, Sample, check_annotation_size
from slotseg.datasets.binary_masks import is_black_and_white, label_components
from slotseg.datasets.coco_schema import CocoAnnotation, CocoFile, CocoImageEntry
from slotseg.datasets.instances import build_annotation, encode_segmentation
from slotseg.datasets.label_maps import LABEL_MAP_SUFFIXES
from slotseg.datasets.path_index import SuffixIndex
from slotseg.evaluation.coco import encode_proposals
from slotseg.evaluation.masks import PredictedFrame, PredictedMasks, SlotScores, score_predictor
from slotseg.evaluation.protocols import Protocol, get_protocol
from slotseg.evaluation.segmentation import relabel_sequentially
from slotseg.io.frames import VIDEO_SUFFIXES, count_frames, format_frame_name
from slotseg.io.images import IMAGE_SUFFIXES, read_label_map

_MASK_TYPE = "predicted"
_MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
# The names in an output directory of `segment`.
_OWN_ANNOTATIONS = "annotations.json"
_OWN_MASKS = "masks"

type _Reader = Callable[[Sample, Pixels], tuple[PredictedMasks, Labels | None]]
"""Takes a sample and its whole image. Returns its masks, and its track ids if they are known."""


class _LabelMapFile(NamedTuple):
    path: Path
    frame_index: int = 0
    annotations: Sequence[CocoAnnotation] | None = None
    """The confidences and proposals that `segment` wrote beside the file."""


def score_prediction_files(path: Path, dataset: Dataset) -> SlotScores:
    """Scores stored predictions under `dataset.protocol`.

    Args:
        path: A directory of label maps, an output directory of `segment`, or a COCO file in
            instances or results format.
        dataset: The samples to score.

    Raises:
        SlotsegError: If a prediction is missing, ambiguous, invalid or of the wrong size.
    """
    open_reader = _open_label_maps if path.is_dir() else _open_coco_file
    return _score_reader(open_reader(path, dataset), dataset)


def score_callable(predict: Callable[[Pixels], Any], dataset: Dataset) -> SlotScores:
    """Scores a function under `dataset.protocol`.

    Args:
        predict: Takes the protocol's crop as a uint8 array of shape (height, width, 3). Returns a
            `Segmentation`, or an integer label map as an array or tensor.
        dataset: The samples to score.

    Raises:
        SlotsegError: If `predict` returns another type or size.
    """
    protocol = get_protocol(dataset.protocol)

    def read_masks(sample: Sample, pixels: Pixels) -> tuple[PredictedMasks, None]:
        crop = protocol.crop_array(pixels)
        output = predict(crop.copy())
        confidences, proposals = {}, []
        if isinstance(output, Segmentation):
            confidences = {segment.id: segment.confidence for segment in output.objects}
            proposals = encode_proposals(output.proposals, output.labels.shape)
            output = output.labels
        description = f"The output of the callable `run` for {sample.name}"
        labels = _fit_labels(_convert_to_labels(output, description), crop, protocol, description)
        return _build_masks(labels, confidences)._replace(encode_proposals=proposals.copy), None

    return _score_reader(read_masks, dataset)


def _score_reader(read_masks: _Reader, dataset: Dataset) -> SlotScores:
    def predict(samples: Iterable[Sample], is_tracked: bool) -> Iterator[PredictedFrame]:
        for sample in samples:
            pixels = sample.read_image()
            ground_truth = sample.read_checked_ground_truth(pixels.shape)
            masks, track_labels = read_masks(sample, pixels)
            yield PredictedFrame(
                ground_truth, {_MASK_TYPE: masks}, track_labels if is_tracked else None
            )

    return score_predictor(predict, _MASK_TYPE, dataset)


def _convert_to_labels(output: object, description: str) -> Labels:
    if not isinstance(output, np.ndarray | Tensor):
        raise SlotsegError(
            f"{description} is a {type(output).__name__}. Return an integer array or tensor of "
            "shape (height, width), or a Segmentation."
        )
    is_float = (
        output.is_floating_point() if isinstance(output, Tensor) else output.dtype.kind == "f"
    )
    if is_float or output.ndim != 2:
        raise SlotsegError(
            f"{description} has shape {tuple(output.shape)} and dtype {output.dtype}. Return "
            "integer labels of shape (height, width)."
        )
    return np.asarray(output.cpu() if isinstance(output, Tensor) else output, np.int64)


def _fit_labels(labels: Labels, crop: Pixels, protocol: Protocol, description: str) -> Labels:
    """Checks that `labels` has the size of the protocol's crop or of its masks."""
    sizes = {crop.shape[:2]}
    if protocol.mask_size:
        sizes.add((protocol.mask_size, protocol.mask_size))
    if labels.shape not in sizes:
        raise SlotsegError(
            f"{description} has shape {labels.shape}. Under the {protocol.name} protocol, expected "
            f"{' or '.join(map(str, sorted(sizes)))}."
        )
    if labels.min() < 0:
        raise SlotsegError(f"{description} has the label {labels.min()}. Labels count from 0.")
    return labels


def _build_masks(labels: Labels, confidences: Mapping[int, float]) -> PredictedMasks:
    """Renumbers the labels, which may be packed colours. A missing confidence is 1."""
    object_labels = enumerate(np.unique(labels[labels > 0]).tolist(), start=1)
    renumbered = {index: confidences.get(label, 1.0) for index, label in object_labels}
    return PredictedMasks.from_labels(relabel_sequentially(labels), renumbered)


def _open_label_maps(directory: Path, dataset: Dataset) -> _Reader:
    protocol = get_protocol(dataset.protocol)
    files = _match_samples(_list_label_maps(directory), dataset, directory)

    def read_masks(sample: Sample, pixels: Pixels) -> tuple[PredictedMasks, Labels]:
        path, frame_index, annotations = files[sample.name]
        labels = read_label_map(path, frame_index)
        if annotations is None and is_black_and_white(labels):
            labels = label_components(labels)
        if labels.shape == pixels.shape[:2]:
            labels = protocol.crop_array(labels)
        description = f"The prediction {path} for {sample.name}, of shape {pixels.shape[:2]},"
        labels = _fit_labels(labels, protocol.crop_array(pixels), protocol, description)
        objects, proposals = _separate_proposals(annotations or ())
        masks = _build_masks(labels, {entry.label: _get_confidence(entry) for entry in objects})
        encoded_proposals = _encode_annotations(proposals, pixels.shape[:2], description)
        return masks._replace(encode_proposals=encoded_proposals.copy), labels

    return read_masks


def _list_label_maps(directory: Path) -> list[tuple[str, _LabelMapFile]]:
    """Returns each label map under the name of the image that it describes."""
    root = directory.resolve().parent if directory.resolve().name == _OWN_MASKS else directory
    if (root / _OWN_ANNOTATIONS).is_file():
        images = _read_coco_images(root / _OWN_ANNOTATIONS, read_json(root / _OWN_ANNOTATIONS))
        own_files = [
            (image.file_name, _LabelMapFile(root / image.mask_file, 0, annotations))
            for image, annotations in images
            if image.mask_file
        ]
        if own_files:
            return own_files
    files = []
    for path in sorted(directory.rglob("[!.]*")):
        if path.suffix.lower() not in LABEL_MAP_SUFFIXES or not path.is_file():
            continue
        name = path.relative_to(directory).as_posix()
        if frame_count := count_frames(path):
            for index in range(frame_count):
                files.append((format_frame_name(name, index), _LabelMapFile(path, index)))
        else:
            files.append((name, _LabelMapFile(path)))
    if not files:
        raise SlotsegError(
            f"{directory} is not a slotseg run and holds no label maps. Pass a run, a directory "
            "of PNG or TIFF label maps, or a COCO file."
        )
    return files


def _open_coco_file(path: Path, dataset: Dataset) -> _Reader:
    protocol, content = get_protocol(dataset.protocol), read_json(path)
    sizes = {}
    if isinstance(content, list):
        annotations_by_name = _match_results(path, content, dataset)
    else:
        images = _read_coco_images(path, content)
        matches = _match_samples([(pair[0].file_name, pair) for pair in images], dataset, path)
        annotations_by_name = {name: annotations for name, (_, annotations) in matches.items()}
        sizes = {name: image.declared_size for name, (image, _) in matches.items()}

    def read_masks(sample: Sample, pixels: Pixels) -> tuple[PredictedMasks, None]:
        size, description = pixels.shape[:2], f"{sample.name} (predicted in {path})"
        check_annotation_size(description, sizes.get(sample.name) or size, size)
        objects, proposals = _separate_proposals(annotations_by_name[sample.name])
        detections = _encode_annotations(objects, size, description)
        confidences = dict(enumerate(map(_get_confidence, objects), start=1))
        labels = np.zeros(size, np.int32)
        # Where masks overlap, the most confident one gets the pixel.
        for label in sorted(confidences, key=confidences.__getitem__):
            labels[coco_mask.decode(detections[label - 1]["segmentation"]) > 0] = label
        encoded_proposals = _encode_annotations(proposals, size, description)
        crop = protocol.crop_array(labels)
        return PredictedMasks(crop, confidences, detections.copy, encoded_proposals.copy), None

    return read_masks


def _read_coco_images(
    path: Path, content: Any
) -> list[tuple[CocoImageEntry, list[CocoAnnotation]]]:
    coco_file = validate_content(CocoFile, content, path, "COCO instances")
    annotations_by_id = _group_by_image_id(coco_file.annotations)
    return [(image, annotations_by_id[image.id]) for image in coco_file.images]


def _match_results(path: Path, content: Any, dataset: Dataset) -> dict[str, list[CocoAnnotation]]:
    """Matches a results file by image id. As in pycocotools, an absent image has no detections."""
    if any(sample.id is None for sample in dataset.samples):
        raise SlotsegError(
            f"{path} is a COCO results file, which names images by id, and the data set has no "
            "COCO ids. Pass a COCO file with `images`, or label maps."
        )
    annotations = validate_content(list[CocoAnnotation], content, path, "COCO results")
    annotations_by_id = _group_by_image_id(annotations)
    if annotations and not any(sample.id in annotations_by_id for sample in dataset.samples):
        raise SlotsegError(
            f"No prediction in {path} is for a scored image: its first image_id is "
            f"{annotations[0].image_id!r}, and the data set's is {dataset.samples[0].id!r}."
        )
    return {sample.name: annotations_by_id[sample.id] for sample in dataset.samples}


def _group_by_image_id(annotations: list[CocoAnnotation]) -> dict[Any, list[CocoAnnotation]]:
    groups = defaultdict(list)
    for annotation in annotations:
        groups[annotation.image_id].append(annotation)
    return groups


def _separate_proposals(
    annotations: Sequence[CocoAnnotation],
) -> tuple[list[CocoAnnotation], list[CocoAnnotation]]:
    objects = [annotation for annotation in annotations if not annotation.proposal]
    return objects, [annotation for annotation in annotations if annotation.proposal]


def _get_confidence(annotation: CocoAnnotation) -> float:
    return 1.0 if annotation.score is None else annotation.score


def _encode_annotations(
    annotations: list[CocoAnnotation], size: tuple[int, ...], description: str
) -> list[Annotation]:
    encoded = []
    for annotation in annotations:
        if annotation.segmentation is None:
            raise SlotsegError(f"A prediction for {description} has no `segmentation`.")
        rle = encode_segmentation(annotation.segmentation, size, description)
        encoded.append(build_annotation(rle) | {"score": _get_confidence(annotation)})
    return encoded


def _match_samples[Value](
    predictions: list[tuple[str, Value]], dataset: Dataset, source: Path
) -> dict[str, Value]:
    """Gives each sample the prediction whose name shares the longest path suffix with its own."""
    names = [name for name, _ in predictions]
    index = SuffixIndex((_strip_suffixes(name), position) for position, name in enumerate(names))
    sample_names_by_position: dict[int, str] = {}
    for sample in dataset.samples:
        is_frame = PurePath(sample.name).name != sample.path.name
        parts = _strip_suffixes(sample.name if is_frame else sample.path.as_posix())
        positions, _ = index.find_longest_matches(parts)
        if len(positions) > 1:
            exact = [position for position in positions if names[position].endswith(sample.name)]
            positions = exact or positions
        if not positions:
            raise SlotsegError(f"The predictions in {source} have none for {sample.name}.")
        if len(positions) > 1:
            raise SlotsegError(
                f"The predictions in {source} have both {names[positions[0]]} and "
                f"{names[positions[1]]} for {sample.name}. Remove one."
            )
        other_name = sample_names_by_position.setdefault(positions[0], sample.name)
        if other_name != sample.name:
            raise SlotsegError(
                f"The predictions in {source} have only {names[positions[0]]} for both "
                f"{other_name} and {sample.name}. Add the missing one."
            )
    return {name: predictions[position][1] for position, name in sample_names_by_position.items()}


def _strip_suffixes(name: str) -> list[str]:
    """Splits a path so that "clip.mp4/000003" and "clip/000003.png" have equal components."""
    parts = []
    for part in PureWindowsPath(name).parts:
        path = PurePath(part)
        while path.suffix.lower() in _MEDIA_SUFFIXES:
            path = PurePath(path.stem)
        parts.append(path.name)
    return parts
