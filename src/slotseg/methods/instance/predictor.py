"""Applies an instance model to images of any size: a global pass, tiled passes, and merging."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import batched, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from slotseg.core.concurrency import MAX_BUFFERED_BYTES, map_in_threads, prefetch
from slotseg.core.segmentation import Prediction
from slotseg.core.types import Pixels, to_image_tensor
from slotseg.io.images import resize_image
from slotseg.io.sources import SourceImage
from slotseg.methods.instance.config import InferenceConfig
from slotseg.methods.instance.embeddings import embed_prediction
from slotseg.methods.instance.example_search import ExampleSearch
from slotseg.methods.instance.merging import (
    absorb_enclosed_objects,
    collect_candidates,
    merge_candidates,
)
from slotseg.methods.instance.model import InstanceModel
from slotseg.methods.instance.nms import MAX_SIZE_RATIO, SizeQuery, SlotMasks
from slotseg.methods.instance.refiner.inference import refine_prediction
from slotseg.methods.instance.rescoring import rescore_objects
from slotseg.methods.instance.tile_masks import TileMask, convert_label_map, extract_tile_masks
from slotseg.methods.instance.tiling import (
    LARGE_IMAGE_SIZE,
    ScaleEstimate,
    Tile,
    TilePlan,
    TilePlanner,
)
from slotseg.methods.segmenter import Predictions
from slotseg.postprocess.refinement import refine_masks, upsample_masks

_PATCHES_PER_BATCH = 2**15
_MAX_BUFFERED_IMAGES = 256
_BUDGET_FACTORS = {"fast": 1, "best": 4}


class _ImageState:
    """The passes over one image so far."""

    global_slots: SlotMasks

    def __init__(self, image: SourceImage, planner: TilePlanner) -> None:
        self.image = image
        self.planner = planner
        # Tile masks are small enough to keep for thousands of tiles; logits are not.
        self.tile_masks: dict[Tile, list[TileMask]] = {}


class _Request(NamedTuple):
    state: _ImageState
    tile: Tile
    is_global: bool


class InstancePredictor:
    """Runs a model under one inference config. Several predictors may share a model.

    Args:
        model: A model that was loaded for inference.
        config: How it is applied.

    Attributes:
        views: The test-time views of the global pass.
    """

    def __init__(self, model: InstanceModel, config: InferenceConfig) -> None:
        self.model = model
        self.config = config
        has_fixed_count = config.grouping.slots is not None
        # With a fixed count, masks are grown on purpose, which the refiner would undo.
        self._refiner = model.refiner if config.use_refiner and not has_fixed_count else None
        is_best = config.quality == "best"
        self._fixed_levels = config.scale.levels if is_best and not has_fixed_count else ()
        self.views = config.views.best if is_best else config.views.fast
        if self._fixed_levels and config.views.one_before_tiles:
            self.views = self.views[-1:]
        self._example_search = ExampleSearch(model, config) if config.examples else None
        self._min_scale = config.views.min_scale_with_slots if has_fixed_count else 0
        self._confidence_threshold = (
            0 if has_fixed_count else config.grouping.high_confidence_threshold
        )

    def predict_images(self, images: Iterable[SourceImage]) -> Predictions:
        """Yields each image with its prediction, in order. No image influences another."""
        if self.model.backbone.device.type == "cuda" and not self._example_search:
            return self._predict_in_batches(images)
        return map_in_threads(self._predict_image, images, lambda image: image.pixels.nbytes)

    def estimate_diameters(
        self, images: Iterable[SourceImage]
    ) -> Iterator[tuple[SourceImage, float | None]]:
        """Yields each image with the diameter in pixels that its first tiled pass would target.

        Only global passes are run. The diameter is None for an image that needs no tiled pass.
        """

        def estimate_diameter(image: SourceImage) -> float | None:
            state, plan = self._create_plan(image)
            estimates = self._run_requests_singly([_Request(state, next(plan)[0], True)])
            try:
                tiles = plan.send(estimates)
            except StopIteration:
                return None
            is_triggered = tiles and state.planner.is_triggered
            return tiles[0].stride * self.config.scale.target_diameter if is_triggered else None

        return map_in_threads(
            lambda image: (image, estimate_diameter(image)),
            images,
            lambda image: image.pixels.nbytes,
        )

    def compute_view_sizes(
        self, height: int, width: int, is_tracked: bool = False
    ) -> list[tuple[int, int]]:
        """Returns the input height and width of each global view of a `height` x `width` image."""
        min_scale = max(self._min_scale, self.config.views.least_in_clips if is_tracked else 0)
        if height * width >= LARGE_IMAGE_SIZE**2:
            min_scale = max(min_scale, self.config.views.min_scale_for_large)
        return [
            self.model.backbone.compute_input_size(height, width, max(view.scale, min_scale))
            for view in self.views
        ]

    def _predict_image(self, image: SourceImage) -> tuple[SourceImage, Prediction]:
        if self._example_search:
            prediction = self._example_search.predict(image.pixels)
            roi_crops = self.config.roi_crops
            return image, embed_prediction(self.model, roi_crops, image.pixels, prediction)
        (state,) = self._run_plans([image], self._run_requests_singly)
        return image, self._build_prediction(state)

    def _predict_in_batches(self, images: Iterable[SourceImage]) -> Predictions:
        """Batches the tiles of many images by shape, which keeps a GPU busy."""
        for chunk in prefetch(_chunk_images(images), 1):
            states = self._run_plans(chunk, self._run_requests_in_batches)
            yield from zip(chunk, _map_on_free_cores(self._build_prediction, states), strict=True)

    def _create_plan(self, image: SourceImage) -> tuple[_ImageState, TilePlan]:
        patch_size = self.model.backbone.patch_size
        # A frame's subject comes and goes, and a change of scale would break its tracks.
        scale = self.config.scale.replace(subject_threshold=0) if image.clip else self.config.scale
        state = _ImageState(image, TilePlanner(image.pixels, scale, patch_size))
        height, width = self._compute_global_sizes(image)[-1]
        return state, state.planner.plan_passes(
            grid_size=(height // patch_size, width // patch_size),
            fixed_levels=self._fixed_levels,
            base_patch_count=self.model.config.teacher.patches,
            budget_factor=_BUDGET_FACTORS[self.config.quality],
        )

    def _run_plans(
        self,
        images: list[SourceImage],
        run_requests: Callable[[list[_Request]], list[ScaleEstimate]],
    ) -> list[_ImageState]:
        """Advances the tile plans of all images together, one level at a time."""
        states, pending = [], []
        for state, plan in map(self._create_plan, images):
            states.append(state)
            pending.append((state, plan, next(plan)))
        is_global = True
        while pending:
            requests = [
                _Request(state, tile, is_global) for state, _, tiles in pending for tile in tiles
            ]
            estimates = iter(run_requests(requests))
            completed, pending, is_global = pending, [], False
            for state, plan, tiles in completed:
                try:
                    pending.append((state, plan, plan.send(list(islice(estimates, len(tiles))))))
                except StopIteration:
                    continue
        return states

    def _run_requests_singly(self, requests: list[_Request]) -> list[ScaleEstimate]:
        def run_request(request: _Request) -> ScaleEstimate:
            return self._run_batch([request], [self._resize_views(request)], batch_size=1)[0]

        return _map_on_free_cores(run_request, requests)

    def _run_requests_in_batches(self, requests: list[_Request]) -> list[ScaleEstimate]:
        requests_by_shape = defaultdict(list)
        for request in requests:
            offset = self._get_affinity_offset(request)
            requests_by_shape[offset, *self._compute_input_sizes(request)].append(request)
        estimates: dict[_Request, ScaleEstimate] = {}
        for group in requests_by_shape.values():
            batch_size = max(1, _PATCHES_PER_BATCH // math.prod(group[0].tile.grid_size))
            batches = (
                (list(batch), [self._resize_views(request) for request in batch])
                for batch in batched(group, batch_size)
            )
            for batch, views in prefetch(batches):
                estimates.update(zip(batch, self._run_batch(batch, views, batch_size), strict=True))
        return [estimates[request] for request in requests]

    def _compute_global_sizes(self, image: SourceImage) -> list[tuple[int, int]]:
        height, width = image.pixels.shape[:2]
        return self.compute_view_sizes(height, width, is_tracked=bool(image.clip))

    def _compute_input_sizes(self, request: _Request) -> list[tuple[int, int]]:
        if request.is_global:
            return self._compute_global_sizes(request.state.image)
        row_count, column_count = request.tile.grid_size
        patch_size = self.model.backbone.patch_size
        return [(row_count * patch_size, column_count * patch_size)]

    def _get_affinity_offset(self, request: _Request) -> float:
        if request.state.image.clip:
            return self.config.clip_affinity_offset
        is_crowd = request.state.planner.is_triggered
        return self.config.best_affinity_offset if self._fixed_levels and not is_crowd else 0

    def _resize_views(self, request: _Request) -> list[Pixels]:
        pixels = request.tile.crop_array(request.state.image.pixels)
        return [resize_image(pixels, *size) for size in self._compute_input_sizes(request)]

    @torch.inference_mode()
    def _run_batch(
        self, requests: list[_Request], views: list[list[Pixels]], batch_size: int
    ) -> list[ScaleEstimate]:
        """Runs one forward pass, and stores each request's masks in its image's state."""
        device, threshold = self.model.backbone.device, self._confidence_threshold
        # Rounding depends on the batch size, so a short batch is padded with repeats.
        indices = torch.arange(batch_size, device=device) % len(requests)
        inputs = [
            to_image_tensor(np.stack(view)).to(device)[indices] for view in zip(*views, strict=True)
        ]
        mirror_flags = [view.is_mirrored for view in self.views]
        if not requests[0].is_global:
            mirror_flags = [False]
        query = self._build_query(requests, indices)
        offset = self._get_affinity_offset(requests[0])
        output = self.model(
            inputs, mirror_flags, self.config.grouping, query=query, affinity_offset=offset
        )
        output = tree_map_only(Tensor, Tensor.cpu, output)
        estimates = []
        for index, (state, tile, is_global) in enumerate(requests):
            slots = output.select_image(index)
            if is_global:
                state.global_slots = slots
            else:
                image_shape = state.image.pixels.shape
                state.tile_masks[tile] = extract_tile_masks(tile, slots, image_shape, threshold)
            estimates.append(ScaleEstimate.from_slots(tile, slots, threshold))
        return estimates

    def _build_query(self, requests: list[_Request], indices: Tensor) -> SizeQuery | None:
        """Converts the requested diameter to the patches of the `requests` at `indices`."""
        if not (size := self.config.scale.size):
            return None
        diameters = [size / request.tile.stride for request in requests]
        return SizeQuery(
            diameters=torch.tensor(diameters, device=indices.device)[indices],
            keeps_larger=requests[0].is_global,
        )

    def _build_prediction(self, state: _ImageState) -> Prediction:
        prediction = self._merge_passes(state)
        if size := self.config.scale.size:
            absorb_enclosed_objects(prediction.slot_map, state.image.pixels, size / MAX_SIZE_RATIO)
        stabilities = np.ones(len(prediction.confidences))
        if self._refiner:
            prediction, stabilities = refine_prediction(
                self._refiner, state.image.pixels, prediction, self._confidence_threshold
            )
        if not (state.image.clip or self.config.grouping.slots):
            prediction = rescore_objects(prediction, stabilities, self.config)
        return embed_prediction(self.model, self.config.roi_crops, state.image.pixels, prediction)

    @torch.inference_mode()
    def _merge_passes(self, state: _ImageState) -> Prediction:
        config, threshold = self.config, self._confidence_threshold
        pixels, slots = state.image.pixels, state.global_slots
        (global_estimate,), *tiled_levels = state.planner.levels
        confident_slots = slots.list_confident_slots(threshold)
        masks = slots.logits[confident_slots].softmax(0)
        refined_labels = None
        if config.refine or (config.refine_in_clips and state.image.clip):
            refined_labels = refine_masks(masks, pixels, config.refinement)
        if not (tiled_levels or config.scale.size) and len(confident_slots) == len(slots.logits):
            slot_map = upsample_masks(masks, pixels) if refined_labels is None else refined_labels
            return Prediction(slot_map, slots.embeddings.numpy(), slots.confidences.numpy(), 0)

        tile = global_estimate.tile
        global_masks = extract_tile_masks(tile, slots, pixels.shape, threshold)
        if refined_labels is not None:
            global_masks = [
                *convert_label_map(tile, slots, refined_labels, confident_slots),
                *(tile_mask for tile_mask in global_masks if tile_mask.confidence < threshold),
            ]
        levels = [global_masks]
        for level in tiled_levels:
            levels.append([mask for estimate in level for mask in state.tile_masks[estimate.tile]])
        level_weight = 1 if state.planner.is_triggered else config.merging.untriggered_weight
        candidates = collect_candidates(levels, level_weight, config.merging, config.scale.size)
        shape = pixels.shape[:2]
        return merge_candidates(candidates, slots, shape, config.merging, config.grouping)


def wrap_arrays(arrays: Iterable[Pixels]) -> Iterator[SourceImage]:
    """Turns RGB arrays of shape (height, width, 3) into unnamed inputs for a predictor."""
    return (SourceImage("", "", pixels) for pixels in arrays)


def _map_on_free_cores[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Maps in threads, unless the caller is itself one of several single-core workers."""
    if torch.get_num_threads() == 1:
        return list(map(function, items))
    return list(map_in_threads(function, items, lambda _: 0))


def _chunk_images(images: Iterable[SourceImage]) -> Iterator[list[SourceImage]]:
    chunk, byte_count = [], 0
    for image in images:
        chunk.append(image)
        byte_count += image.pixels.nbytes
        if len(chunk) == _MAX_BUFFERED_IMAGES or byte_count >= MAX_BUFFERED_BYTES:
            yield chunk
            chunk, byte_count = [], 0
    yield chunk
