"""Renders the outputs that need an image's pixels as well as its masks, unless they are cached."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import batched
from typing import NamedTuple

from slotseg.core.files import write_atomically
from slotseg.core.segmentation import Segmentation
from slotseg.core.types import Pixels
from slotseg.exporters import yolo
from slotseg.exporters.overlays import FrameWriter, open_overlay_writer
from slotseg.exporters.yolo_splits import encode_thumbnail
from slotseg.io.cache import hash_value
from slotseg.io.sources import Clip
from slotseg.io.video_writer import concatenate_videos
from slotseg.pipeline.cache import MediaCache, ResultCache
from slotseg.pipeline.infer import SegmentedImage
from slotseg.pipeline.plan import WorkItem, group_by_clip

_FRAMES_PER_CHUNK = 48


class Product(NamedTuple):
    """A small record that is rendered from an image and its result, and kept in the cache.

    Attributes:
        name: The prefix of its cache keys.
        render: Takes the uint8 pixels, of shape (height, width, 3), and the result.
    """

    name: str
    render: Callable[[Pixels, Segmentation], bytes]

    def get_key(self, item: WorkItem) -> str:
        """Returns the cache key of this product for `item`."""
        return f"{self.name}:{item.key}"


ProductRequests = Mapping[Product, Sequence[WorkItem]]
"""The work items for which each product is needed."""


def _encode_polygons(_: Pixels, result: Segmentation) -> bytes:
    lines = "\n".join(yolo.format_polygon(result, segment) for segment in result.objects)
    return zlib.compress(lines.encode(), 1)


_POLYGONS = Product("polygons", _encode_polygons)
THUMBNAIL = Product("thumbnail", lambda pixels, _: encode_thumbnail(pixels))


def read_polygons(item: WorkItem, cache: ResultCache) -> list[str]:
    """Returns the YOLO polygon of each object of `item`."""
    return zlib.decompress(cache[_POLYGONS.get_key(item)]).decode().splitlines()


def get_copy_key(item: WorkItem) -> str:
    """Returns the media key of the JPEG copy of `item`, which does not depend on the model."""
    return f"copy-{hash_value((item.digest, item.frame, item.stem, item.entry.options.channels))}"


class _Chunk(NamedTuple):
    """A part of an overlay video. Chunks are encoded separately, so that a job can resume."""

    key: str
    frames: list[WorkItem]


class _OverlayVideo(NamedTuple):
    key: str
    clip: Clip
    chunks: list[_Chunk]


class Renderer:
    """Renders products, YOLO's image copies and overlay videos into the caches.

    Args:
        plan: All work items of the job.
        items: Those of them that have a result, or that may still get one.
        cache: Receives the products.
        media: Receives the image copies and videos.
        requests: The products that the report needs.
        has_yolo: Whether the job exports a YOLO data set.
    """

    def __init__(
        self,
        plan: list[WorkItem],
        items: list[WorkItem],
        cache: ResultCache,
        media: MediaCache,
        requests: ProductRequests,
        has_yolo: bool,
    ) -> None:
        self._items = items
        self._cache = cache
        self._media = media
        yolo_items = items if has_yolo else []
        self._requests = {**requests, _POLYGONS: yolo_items, THUMBNAIL: yolo_items}
        self._missing_products = {
            product: {item.position for item in requested if product.get_key(item) not in cache}
            for product, requested in self._requests.items()
        }
        self._missing_copies = {
            item.position for item in yolo_items if get_copy_key(item) not in media
        }
        self._videos = _plan_overlay_videos(plan, {item.position for item in items})
        self._missing_frames = {
            frame.position: (video, chunk)
            for video in self._videos
            if video.key not in media
            for chunk in video.chunks
            if chunk.key not in media
            for frame in chunk.frames
        }

    def list_missing_items(self) -> list[WorkItem]:
        """Returns the items for which something has yet to be rendered, in order."""
        positions = self._missing_copies.union(
            self._missing_frames, *self._missing_products.values()
        )
        return [item for item in self._items if item.position in positions]

    def render_images(self, images: Iterable[SegmentedImage]) -> None:
        """Renders what is missing for `images`. A video chunk needs all frames from its first."""
        current_chunk = None
        write_frame = None
        with ExitStack() as chunk_stack:
            for item, pixels, result in images:
                for product, positions in self._missing_products.items():
                    if item.position in positions:
                        self._cache[product.get_key(item)] = product.render(pixels, result)
                if item.position in self._missing_copies:
                    yolo.write_image_copy(self._media.get_path(get_copy_key(item)), pixels)

                video, chunk = self._missing_frames.get(item.position, (None, None))
                if video and video.clip.is_time_lapse:
                    result = replace(result, time=None)
                if chunk is not current_chunk:
                    chunk_stack.close()
                    current_chunk = chunk
                    write_frame = None
                    if video and chunk and chunk.frames[0].position == item.position:
                        write_frame = self._open_chunk(chunk_stack, video, chunk, result.time)
                if write_frame:
                    write_frame(pixels, result)

    def finish_videos(self) -> dict[Clip, str]:
        """Concatenates the chunks of each overlay video, and returns the videos' media keys."""
        for video in self._videos:
            if video.key in self._media:
                continue
            chunks = [
                (
                    self._media.get_path(chunk.key),
                    self._cache.read_record(chunk.frames[0]).metadata["time"],
                )
                for chunk in video.chunks
            ]
            if video.clip.is_time_lapse:
                chunks = [(path, None) for path, _ in chunks]
            with write_atomically(self._media.get_path(video.key)) as partial_path:
                concatenate_videos(partial_path, chunks)
        return {video.clip: video.key for video in self._videos}

    def iterate_product_keys(self) -> Iterator[str]:
        """Yields the cache key of every requested product."""
        for product, items in self._requests.items():
            yield from map(product.get_key, items)

    def _open_chunk(
        self, stack: ExitStack, video: _OverlayVideo, chunk: _Chunk, start_time: float | None
    ) -> FrameWriter:
        """Starts to encode `chunk` at the size of the video's first readable frame."""
        frames = (frame for video_chunk in video.chunks for frame in video_chunk.frames)
        first_frame = next(frame for frame in frames if frame.key in self._cache)
        shape = self._cache.read_record(first_frame).metadata["shape"]
        path = self._media.get_path(chunk.key)
        return stack.enter_context(open_overlay_writer(path, video.clip.rate, shape, start_time))


def _plan_overlay_videos(plan: list[WorkItem], readable_positions: set[int]) -> list[_OverlayVideo]:
    """Splits each clip into chunks, whose boundaries do not depend on which frames are readable."""
    videos = []
    for clip, frames in group_by_clip(plan).items():
        chunks = []
        for batch in batched(frames, _FRAMES_PER_CHUNK):
            if readable := [item for item in batch if item.position in readable_positions]:
                chunks.append(_Chunk(f"chunk-{batch[-1].key}", readable))
        if chunks:
            videos.append(_OverlayVideo(f"overlay-{frames[-1].key}", clip, chunks))
    return videos
