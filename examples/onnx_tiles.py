"""Segments images of any size with an exported instance model, without PyTorch or slotseg.

slotseg export shipped --out model.onnx
pip install numpy onnxruntime pillow
python onnx_tiles.py model.onnx IMAGE [IMAGE ...] --out DIRECTORY

As `slotseg segment` does, it runs the whole image, zooms in with tiles while the model predicts
small objects, and merges the masks. It writes a 16-bit label map for each 8-bit image.
"""

import argparse
import json
import math
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
from PIL import Image

# Tiles overlap by this many patches, so that each small object is whole in one of them.
OVERLAP_PATCHES = 4
# A further level must shrink the patches by a factor in this range.
MIN_LEVEL_RATIO = 1.3
MAX_LEVEL_RATIO = 4.5


class Detection(NamedTuple):
    """An object: its confidence, class id, and the mask that fills `window` of the image."""

    confidence: float
    class_id: int
    window: tuple[slice, slice]
    mask: np.ndarray


class TileResult(NamedTuple):
    """The uncut objects of one tile, and the model's estimates for each of its patches."""

    detections: list[Detection]
    patch_centers: np.ndarray
    small_probabilities: np.ndarray
    diameters: np.ndarray
    is_foreground: np.ndarray


class TiledModel:
    """Applies the ONNX file at `path`, with the settings in its metadata."""

    def __init__(self, path: Path) -> None:
        self._session = onnxruntime.InferenceSession(path)
        properties = self._session.get_modelmeta().custom_metadata_map
        self.class_names = json.loads(properties["class_names"])
        self._settings = json.loads(properties["inference"])
        self._patch_size = json.loads(properties["patch_size"])
        self._input_size = self._session.get_inputs()[0].shape[2]
        self._grid_size = self._input_size // self._patch_size

    def segment_image(self, image: Image.Image) -> tuple[np.ndarray, list[Detection]]:
        """Returns the label map of an RGB `image`, and the object of each label from 1."""
        scale = self._settings["scale"]
        image_size = math.sqrt(image.width * image.height)
        budget = scale["max_patches"] * max(1, image_size / 1000) ** 4
        min_stride = max(self._patch_size / scale["max_upscale"], image_size / math.sqrt(budget))
        stride = image_size / self._grid_size
        results = [self._run_tile(image, (0, 0, *image.size))]
        detections = results[0].detections
        diameter = self._estimate_diameter(results) if self._needs_tiles(results[0]) else None
        if scale["typical_diameter"]:
            diameter = scale["typical_diameter"] / stride
        min_ratio = MIN_LEVEL_RATIO
        while diameter:
            ratio = min(MAX_LEVEL_RATIO, scale["target_diameter"] / diameter, stride / min_stride)
            if ratio < min_ratio:
                break
            stride, min_ratio = stride / ratio, scale["min_refinement_ratio"]
            boxes = self._select_tiles(image, stride, results)
            results = [self._run_tile(image, box) for box in boxes]
            found = [detection for result in results for detection in result.detections]
            detections = detections + self._penalize_parts(found, detections, image)
            diameter = self._estimate_diameter(results) if results else None
        return self._paint_detections(detections, image)

    def _run_tile(self, image: Image.Image, box: tuple[int, int, int, int]) -> TileResult:
        left, top, right, bottom = box
        size = right - left, bottom - top
        tile = image.crop(box).resize((self._input_size,) * 2, Image.Resampling.BICUBIC)
        values = self._session.run(None, {"images": np.asarray(tile).transpose(2, 0, 1)[None]})
        names = [output.name for output in self._session.get_outputs()]
        outputs = {name: value[0] for name, value in zip(names, values, strict=True)}
        detections = []
        for slot in np.flatnonzero(outputs["confidences"][1:]) + 1:
            probabilities = Image.fromarray(outputs["masks"][slot])
            mask = np.asarray(probabilities.resize(size, Image.Resampling.BILINEAR)) > 0.5
            if not mask.any():
                continue
            y_start, y_end = np.flatnonzero(mask.any(1))[[0, -1]] + (0, 1)
            x_start, x_end = np.flatnonzero(mask.any(0))[[0, -1]] + (0, 1)
            corners = left + x_start, top + y_start, left + x_end, top + y_end
            is_inner_edge = np.not_equal(box, (0, 0, *image.size))
            if (is_inner_edge & (np.abs(np.subtract(corners, box)) <= 1)).any():
                continue
            class_id = int(outputs["class_ids"][slot]) if "class_ids" in outputs else 1
            window = slice(corners[1], corners[3]), slice(corners[0], corners[2])
            mask = mask[y_start:y_end, x_start:x_end]
            detections.append(Detection(outputs["confidences"][slot], class_id, window, mask))
        centers = slice(self._patch_size // 2, None, self._patch_size)
        cells = np.indices((self._grid_size,) * 2).reshape(2, -1).T[:, ::-1]
        return TileResult(
            detections,
            patch_centers=(cells + 0.5) / self._grid_size * size + (left, top),
            small_probabilities=outputs["small_probabilities"].ravel(),
            diameters=outputs["diameters"].ravel(),
            is_foreground=outputs["masks"][:, centers, centers].argmax(0).ravel() > 0,
        )

    def _needs_tiles(self, result: TileResult) -> bool:
        """Returns whether the whole image has few objects, or many patches of small ones."""
        scale, large_count = self._settings["scale"], count_large_patches(result)
        lower_bound, upper_bound = scale["min_trigger_patches"]
        threshold = min(lower_bound + large_count, upper_bound)
        threshold += scale["small_to_large_ratio"] * large_count
        small_count = (result.small_probabilities >= scale["trigger_threshold"]).sum()
        return not result.is_foreground.any() or small_count > threshold

    def _estimate_diameter(self, results: list[TileResult]) -> float | None:
        """Returns the small objects' diameter in patches, or None if they are too few."""
        scale = self._settings["scale"]
        diameters = np.concatenate(
            [
                item.diameters[item.small_probabilities >= scale["small_threshold"]]
                for item in results
            ]
        )
        if len(diameters) <= scale["small_to_large_ratio"] * sum(map(count_large_patches, results)):
            return None
        return float(np.quantile(diameters, 0.3))

    def _select_tiles(
        self, image: Image.Image, stride: float, results: list[TileResult]
    ) -> list[tuple[int, int, int, int]]:
        """Returns the tiles with patches of `stride` pixels in which `results` expect objects."""
        scale, ranges = self._settings["scale"], []
        for length in image.size:
            extent = min(length, round(self._grid_size * stride))
            count = 1 + math.ceil(
                (length - extent) / ((self._grid_size - OVERLAP_PATCHES) * stride)
            )
            starts = np.linspace(0, length - extent, count).round().astype(int).tolist()
            ranges.append([(start, start + extent) for start in starts])
        threshold = 0 if scale["typical_diameter"] else scale["tile_threshold"]
        points = np.concatenate(
            [item.patch_centers[item.small_probabilities >= threshold] for item in results]
        )
        return [
            (left, top, right, bottom)
            for (left, right), (top, bottom) in product(*ranges)
            if ((points >= (left, top)) & (points < (right, bottom))).all(1).any()
        ]

    def _penalize_parts(
        self, detections: list[Detection], coarser: list[Detection], image: Image.Image
    ) -> list[Detection]:
        """Lowers the confidence of `detections` that lie within a much larger one of `coarser`."""
        merging = self._settings["merging"]
        confidences, box_areas = np.zeros((2, image.height, image.width), np.float32)
        for whole in sorted(coarser, key=lambda detection: detection.confidence):
            confidences[whole.window][whole.mask] = whole.confidence
            box_areas[whole.window][whole.mask] = whole.mask.size
        penalized = []
        for detection in detections:
            confidence, _, window, mask = detection
            is_larger = box_areas[window] >= merging["min_whole_to_part_ratio"] * mask.size
            probability = (confidences[window] * is_larger)[mask].mean()
            weighted = confidence * (1 - probability) ** merging["part_penalty_power"]
            penalized.append(detection._replace(confidence=weighted / (weighted + 1 - confidence)))
        return penalized

    def _paint_detections(
        self, detections: list[Detection], image: Image.Image
    ) -> tuple[np.ndarray, list[Detection]]:
        """Paints the most confident objects first, and skips those that are mostly covered."""
        labels, objects = np.zeros((image.height, image.width), np.uint16), []
        min_fraction = self._settings["merging"]["min_visible_fraction"]
        for detection in sorted(detections, key=lambda detection: -detection.confidence):
            if detection.confidence < self._settings["grouping"]["confidence"]:
                break
            visible_mask = detection.mask & (labels[detection.window] == 0)
            if visible_mask.sum() >= min_fraction * detection.mask.sum():
                objects.append(detection)
                labels[detection.window][visible_mask] = len(objects)
        return labels, objects


def count_large_patches(result: TileResult) -> float:
    """Returns the expected number of patches of `result` that lie on large objects."""
    return float((result.is_foreground * (1 - result.small_probabilities)).sum())


def main() -> None:
    """Writes each image's label map, and prints its object count for each class."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--out", required=True, type=Path)
    options = parser.parse_args()
    model = TiledModel(options.model)
    options.out.mkdir(parents=True, exist_ok=True)
    for path in options.images:
        labels, objects = model.segment_image(Image.open(path).convert("RGB"))
        Image.fromarray(labels).save(options.out / f"{path.stem}.labels.png")
        names = [model.class_names[detection.class_id - 1] for detection in objects]
        print(path.name, {name: names.count(name) for name in model.class_names}, flush=True)


if __name__ == "__main__":
    main()
