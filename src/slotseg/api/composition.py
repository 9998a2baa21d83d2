"""`slotseg.compose`: new images from the slots of others."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from slotseg.api.methods import open_method
from slotseg.api.options import PathLike, expand_output_path, resolve_run
from slotseg.core.drawing import concatenate_horizontally, concatenate_vertically, draw_overlay
from slotseg.core.errors import SlotsegError, format_option
from slotseg.core.hardware import select_hardware
from slotseg.core.palette import build_label_image
from slotseg.core.types import resize_labels
from slotseg.io.entries import Inputs
from slotseg.io.managed_files import ManagedFiles
from slotseg.io.output_guard import lock_directory_locally
from slotseg.io.ownership import DirectoryLayout
from slotseg.io.sources import Source
from slotseg.methods.slots.composer import Composer, require_image_decoder
from slotseg.methods.slots.segmenter import SlotSegmenter

MAX_COMPOSITIONS = 5000
_SHEET_COLUMNS = 12
_DIRECTORIES = "sources", "masks", "images"
_SHEET = "sheet.png"
_LAYOUT = DirectoryLayout("compose", (*_DIRECTORIES, _SHEET), images=("sources", "images", _SHEET))


class _SourceImage(NamedTuple):
    pixels: np.ndarray
    """At the model's size."""
    labels: np.ndarray
    slots_by_label: dict[int, int]


def compose(
    run: PathLike,
    data: Inputs,
    out: PathLike | None = None,
    *,
    count: int = 12,
    seed: int = 0,
    remove: int | None = None,
    swap: tuple[int, int] | None = None,
    device: str = "auto",
) -> list[np.ndarray]:
    """Generates images from the slots of up to `count` images of `data`.

    By default, slot k of each new image is slot k of a random source. Segment ids are those of
    `segment`: 0 for the background, then by decreasing area.

    Args:
        run: A slot run with an image decoder, or the name of a packaged one.
        data: The source images.
        out: If given, a new directory for `images/`, `sources/`, `masks/` and `sheet.png`.
        count: The number of mixtures, and the largest number of sources.
        seed: Seeds the choice of sources.
        remove: Instead of mixtures, renders each source without this segment.
        swap: Instead of mixtures, replaces each source's segment `swap[0]` with segment `swap[1]`
            of the next source.
        device: The device to run on.

    Returns:
        uint8 images of shape (size, size, 3), at the model's size.

    Raises:
        SlotsegError: If the run generates no images, an argument is invalid, a source lacks the
            segment, or `out` holds earlier compositions.
    """
    if not 1 <= count <= MAX_COMPOSITIONS:
        raise SlotsegError(
            f"{format_option('count', count)} is out of range. Give 1 to {MAX_COMPOSITIONS}."
        )
    if remove is not None and swap:
        raise SlotsegError(f"Give {format_option('remove')} or {format_option('swap')}, not both.")
    source = Source(data)
    segmenter = open_method(resolve_run(run), select_hardware(device)).load({})
    require_image_decoder(segmenter)
    assert isinstance(segmenter, SlotSegmenter)
    with _open_output(out, source, count) as files:
        sources = _segment_sources(segmenter, source, count)
        composer = Composer(segmenter, np.stack([image.pixels for image in sources]))
        if swap:
            images = _render_edits(composer, sources, *swap)
        elif remove is not None:
            images = _render_edits(composer, sources, remove, None)
        else:
            images = list(composer.render_mixtures(count, seed))
        if files is not None:
            with files.replace_atomically() as directory:
                _write_images(directory, sources, images)
    return images


@contextmanager
def _open_output(out: PathLike | None, source: Source, count: int) -> Iterator[ManagedFiles | None]:
    if out is None:
        yield None
        return
    directory = expand_output_path(out)
    with lock_directory_locally(directory, _LAYOUT, source.entries):
        if (directory / _SHEET).exists():
            raise SlotsegError(
                f"{directory} holds earlier compositions. Choose another {format_option('out')}."
            )
        files = ManagedFiles(directory, _LAYOUT.names)
        files.require_unedited()
        files.require_writable(
            f"{name}/{index}.png" for name in _DIRECTORIES for index in range(count)
        )
        yield files


def _segment_sources(segmenter: SlotSegmenter, source: Source, count: int) -> list[_SourceImage]:
    sources = []
    for image, prediction in segmenter.predict(source.subsample(count)):
        pixels = segmenter.resize_to_input(image.pixels)
        labels = resize_labels(prediction.to_segmentation(image.name).labels, *pixels.shape[:2])
        slots_by_label = {label: slot for slot, label in prediction.assign_labels().items()}
        sources.append(_SourceImage(pixels, labels, slots_by_label))
    return sources


def _render_edits(
    composer: Composer, sources: list[_SourceImage], removed_label: int, added_label: int | None
) -> list[np.ndarray]:
    images = []
    for index in range(len(sources)):
        slot_index = _find_slot(sources, index, removed_label)
        replacement = None
        if added_label is not None:
            next_index = (index + 1) % len(sources)
            replacement = next_index, _find_slot(sources, next_index, added_label)
        images.append(composer.render_edit(index, slot_index, replacement))
    return images


def _find_slot(sources: list[_SourceImage], index: int, label: int) -> int:
    slots_by_label = sources[index].slots_by_label
    if label not in slots_by_label:
        raise SlotsegError(
            f"Image {index} has no segment {label}. Choose from 0 to {max(slots_by_label)}."
        )
    return slots_by_label[label]


def _write_images(directory: Path, sources: list[_SourceImage], images: list[np.ndarray]) -> None:
    for name in _DIRECTORIES:
        (directory / name).mkdir(exist_ok=True)
    for index, source in enumerate(sources):
        Image.fromarray(source.pixels).save(directory / "sources" / f"{index}.png")
        build_label_image(source.labels).save(directory / "masks" / f"{index}.png")
    for index, pixels in enumerate(images):
        Image.fromarray(pixels).save(directory / "images" / f"{index}.png")
    shown = sources[:_SHEET_COLUMNS]
    rows = [
        [source.pixels for source in shown],
        [np.asarray(draw_overlay(source.pixels, source.labels)) for source in shown],
        images[:_SHEET_COLUMNS],
    ]
    concatenate_vertically([concatenate_horizontally(row) for row in rows]).save(directory / _SHEET)
