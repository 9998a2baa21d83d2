"""Runs decoders so that they raise one error type, and leave the caller's process unchanged."""

import logging
import threading
import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import av
from PIL import Image, UnidentifiedImageError

from slotseg.core.errors import SlotsegError, UnreadableError

MAX_PIXELS = 250_000_000
MAX_FRAMES = 1_000_000
TOO_LARGE = f"it exceeds the limit of {MAX_PIXELS // 10**6} megapixels; scale it down"

_IS_DECODING = ContextVar("is_decoding", default=False)
_TIFF_LOGGER = logging.getLogger("tifffile")


def is_within_pixel_limit(pixel_count: int) -> bool:
    """Returns whether an image of `pixel_count` pixels may be decoded."""
    return pixel_count <= MAX_PIXELS


def check_pixel_count(pixel_count: int) -> None:
    """Raises OSError if `pixel_count` exceeds `MAX_PIXELS`."""
    if not is_within_pixel_limit(pixel_count):
        raise OSError(TOO_LARGE)


def check_frame_count(frame_count: int) -> None:
    """Raises OSError if `frame_count` exceeds `MAX_FRAMES`."""
    if frame_count > MAX_FRAMES:
        raise OSError(f"it exceeds the limit of {MAX_FRAMES:,} frames; split it")


class _DecodingFilter:
    """Suppresses warnings and log records, only on the threads that are decoding."""

    def match(self, message: str) -> bool:
        """Stands in for the message pattern of a `warnings` filter."""
        return _IS_DECODING.get()

    def filter(self, record: logging.LogRecord) -> bool:
        """Returns whether `logging` should emit the record."""
        return not _IS_DECODING.get()


@contextmanager
def guard_decoding(name: object) -> Iterator[None]:
    """Silences the decoders inside the block, and translates their exceptions.

    Args:
        name: What error messages call the input.

    Raises:
        UnreadableError: In place of any exception that is not a `SlotsegError`.
    """
    # `catch_warnings` swaps the whole list, so threads would restore each other's filters.
    warning_filters: Any = warnings.filters
    decoding_filter = _DecodingFilter()
    warning_filter = ("ignore", decoding_filter, Warning, None, 0)
    token = _IS_DECODING.set(True)
    warning_filters.insert(0, warning_filter)
    _TIFF_LOGGER.addFilter(decoding_filter)
    try:
        yield
    except SlotsegError:
        raise
    except Exception as error:
        raise UnreadableError(str(name), _describe_error(error)) from None
    finally:
        _IS_DECODING.reset(token)
        _TIFF_LOGGER.removeFilter(decoding_filter)
        with suppress(ValueError):
            warning_filters.remove(warning_filter)


def guard_generator[Item](name: object, generator: Generator[Item]) -> Iterator[Item]:
    """Advances `generator` under `guard_decoding`, which does not cover the consumer's work.

    Args:
        name: What error messages call the input.
        generator: Yields anything but None. It is closed when the consumer stops.
    """
    try:
        while True:
            with guard_decoding(name):
                item = next(generator, None)
            if item is None:
                return
            yield item
    finally:
        generator.close()


class _PillowLimit:
    """Pillow's pixel limit, which is global and below the resolution of phone cameras."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reader_count = 0
        self._original_limit: int | None = None

    @contextmanager
    def raise_to(self, pixel_count: int) -> Iterator[None]:
        """Raises the limit if Pillow would refuse `pixel_count`, until the last reader exits."""
        with self._lock:
            if not self._reader_count:
                self._original_limit = Image.MAX_IMAGE_PIXELS
            # Up to twice its limit, Pillow only warns.
            is_raised = self._original_limit is not None and pixel_count > 2 * self._original_limit
            if is_raised:
                self._reader_count += 1
                Image.MAX_IMAGE_PIXELS = max(pixel_count, Image.MAX_IMAGE_PIXELS or 0)
        try:
            yield
        finally:
            if is_raised:
                with self._lock:
                    self._reader_count -= 1
                    if not self._reader_count:
                        Image.MAX_IMAGE_PIXELS = self._original_limit


raise_pillow_limit = _PillowLimit().raise_to


def _describe_error(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "it is not an image in a supported format, or its header is corrupt"
    if isinstance(error, av.FFmpegError):
        return f"the video is corrupt ({error.strerror})"
    if isinstance(error, MemoryError):
        return "it does not fit in memory"
    if isinstance(error, OSError) and str(error):
        return error.strerror or str(error)
    return f"it is corrupt or in an unsupported format ({str(error) or type(error).__name__})"
