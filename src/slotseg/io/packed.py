"""Digests of input files, and training images that are decoded once into one cached array."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from slotseg.core.concurrency import prefetch
from slotseg.core.files import compute_file_digest
from slotseg.core.progress import track_progress
from slotseg.core.types import Pixels
from slotseg.io.cache import ArrayCache, hash_value
from slotseg.io.images import resize_image

# Increment this whenever some file comes to be decoded to other pixels.
_DECODER_VERSION = 5


def hash_file_stats(paths: Iterable[Path], *details: object) -> str:
    """Returns a digest that changes whenever a file is replaced or edited, without reading any.

    Args:
        paths: The files.
        *details: Further values that the digest depends on.
    """
    file_stats = []
    for path in dict.fromkeys(paths):
        stat = path.stat()
        file_stats.append((str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return hash_value([_DECODER_VERSION, details, *file_stats])


def hash_file_contents(paths: Iterable[Path]) -> str:
    """Returns a digest of the files' bytes, which also holds for copies of them."""
    return hash_value([compute_file_digest(path) for path in dict.fromkeys(paths)])


def pack_images(
    key: str, read_images: Callable[[], Iterable[Pixels]], max_count: int, size: int
) -> np.ndarray:
    """Returns resized images as one memory-mapped array, from the cache if possible.

    Args:
        key: A digest of the images.
        read_images: Is called only if `key` is not cached at this `size`.
        max_count: An upper bound on the number of images.
        size: The height and width in pixels.

    Returns:
        uint8 of shape (images, size, size, 3).
    """
    cache = ArrayCache("images")
    sized_key = f"{key}-{size}"
    if cache.get(sized_key) is None:
        images = (resize_image(pixels, size, size) for pixels in prefetch(read_images()))
        rows = track_progress(images, "Reading images", max_count)
        cache.put_rows(sized_key, rows, max_count, (size, size, 3))
    return cache.require_array(sized_key)
