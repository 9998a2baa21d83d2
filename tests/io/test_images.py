"""Unusual and corrupt images, and the state in which reading leaves the caller's process."""

import io
import logging
import struct
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from slotseg.core.errors import UnreadableError
from slotseg.io.frames import count_frames, read_frames
from slotseg.io.images import convert_array_to_rgb, decode_image, read_image, read_label_map
from slotseg.io.pillow_decoder import open_image

pytestmark = pytest.mark.filterwarnings("error")
PIXELS = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)
FORMATS = {"png": "PNG", "jpg": "JPEG", "gif": "GIF", "webp": "WEBP", "avif": "AVIF", "tif": "TIFF"}


def encode_image(image_format, frame_count=1, **options):
    first, *others = (Image.fromarray(np.roll(PIXELS, shift, 0)) for shift in range(frame_count))
    buffer = io.BytesIO()
    first.save(buffer, image_format, append_images=others, **options)
    return buffer.getvalue()


def build_exif(*entries):
    """Each entry is a tag, a type, a count, and four bytes of value or offset."""
    table = b"".join(struct.pack(">HHI4s", *entry) for entry in entries)
    return b"Exif\0\0MM\0*" + struct.pack(">IH", 8, len(entries)) + table + bytes(4)


def get_global_state():
    return Image.MAX_IMAGE_PIXELS, [*warnings.filters], [*logging.getLogger("tifffile").filters]


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("exif", "quarter_turns"),
    [
        (build_exif((274, 3, 1, b"\0\6"), (282, 2, 3, b"72")), -1),
        (build_exif((274, 3, 1, b"\0\6"), (305, 2, 999, b"\0\0\1\0")), -1),
        (build_exif((274, 2, 2, b"8")), 1),
        (build_exif((274, 1, 1, b"\3")), 2),
        (build_exif((274, 3, 2, b"\0\6\0\6")), -1),
        (build_exif((274, 3, 1, b"\0\x63")), 0),
        (b"Exif\0\0nonsense", 0),
    ],
    ids=range(7),
)
def test_malformed_exif_is_tolerated(image_format, exif, quarter_turns):
    expected = np.rot90(decode_image(encode_image(image_format), "plain"), quarter_turns)
    assert np.array_equal(decode_image(encode_image(image_format, exif=exif), "a"), expected)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_every_orientation_matches_pillow(tmp_path, orientation, dtype):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / "a.png"
    Image.fromarray(PIXELS[..., 0].astype(dtype)).save(path, exif=exif)
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    assert np.array_equal(read_image(path)[..., 0], expected)
    assert np.array_equal(read_label_map(path), expected)


@pytest.mark.parametrize("suffix", FORMATS)
def test_any_corruption_raises_only_unreadable_error(tmp_path, suffix):
    rng = np.random.default_rng(0)
    path = tmp_path / f"a.{suffix}"
    valid = np.frombuffer(encode_image(FORMATS[suffix], 1 if suffix == "jpg" else 2), np.uint8)
    error_count = 0
    for _ in range(40):
        content = valid[: rng.choice([len(valid), rng.integers(1, len(valid))])].copy()
        content[rng.integers(min(200, len(content)))] ^= 1 << rng.integers(3)
        path.write_bytes(content.tobytes())
        for read in count_frames, read_image, lambda path: list(read_frames(path, range(2))):
            try:
                read(path)
            except UnreadableError:
                error_count += 1
    assert error_count > 0


def test_text_is_not_an_image():
    with pytest.raises(UnreadableError, match="upload cannot be read: it is not an image"):
        decode_image(b"words", "upload")


@pytest.mark.parametrize("limit", [50, 300])
def test_pillow_pixel_limit_neither_applies_nor_changes(tmp_path, monkeypatch, limit):
    for suffix, image_format in FORMATS.items():
        frame_count = 1 if suffix == "jpg" else 2
        (tmp_path / f"a.{suffix}").write_bytes(encode_image(image_format, frame_count))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    expected_state = get_global_state()
    paths = list(tmp_path.iterdir())
    for path in paths:
        for _ in read_frames(path, range(count_frames(path) or 1)):
            assert get_global_state() == expected_state
    with ThreadPoolExecutor(4) as pool:
        assert {pixels.shape for pixels in pool.map(read_image, paths * 20)} == {PIXELS.shape}
    assert get_global_state() == expected_state


@pytest.mark.parametrize("size", [16_000, 60_000])
def test_oversized_image_is_refused_by_its_header(size):
    content = bytearray(encode_image("JPEG"))
    struct.pack_into(">HH", content, content.index(b"\xff\xc0") + 5, size, size)
    with pytest.raises(UnreadableError, match="exceeds the limit of 250 megapixels"):
        decode_image(content, "large")


@pytest.mark.slow
def test_200_megapixel_photo_is_within_the_limit(tmp_path):
    Image.new("1", (16320, 12240)).save(tmp_path / "a.tif", compression="group4")
    with open_image(tmp_path / "a.tif") as image:
        assert image.crop((0, 0, *image.size)).getextrema() == (0, 0)


@pytest.mark.slow
def test_heic_is_read_without_registering_a_pillow_plugin(tmp_path):
    pillow_heif.from_pillow(Image.fromarray(PIXELS)).save(tmp_path / "a.heic")
    script = """
import pathlib, sys
from PIL import Image
limit = Image.MAX_IMAGE_PIXELS
from slotseg.io.images import read_image
assert read_image(pathlib.Path(sys.argv[1])).shape == (16, 24, 3)
assert Image.MAX_IMAGE_PIXELS == limit and "HEIF" not in Image.OPEN
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.heic"], check=True)


@pytest.mark.parametrize("array", [PIXELS, PIXELS[..., 0].copy(), np.dstack([PIXELS] * 2)[..., :4]])
def test_arrays_are_copied(array):
    pixels = convert_array_to_rgb(array)
    assert pixels.flags.writeable
    assert not np.shares_memory(pixels, array)


def test_label_map_is_read_from_any_frame_of_an_animation(tmp_path):
    first, *others = (Image.fromarray(PIXELS[..., index]) for index in range(3))
    first.save(tmp_path / "a.png", append_images=others)
    assert np.array_equal(read_label_map(tmp_path / "a.png", 2), PIXELS[..., 2])
    with pytest.raises(UnreadableError, match="no frame 3"):
        read_label_map(tmp_path / "a.png", 3)
