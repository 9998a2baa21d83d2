"""More than 8 bits a value, in the formats that scientific cameras and their software write."""

import av
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from slotseg.io.images import convert_array_to_rgb, read_image
from slotseg.io.sources import Source
from tests.helpers.images import draw_test_image

COLOR = draw_test_image()
COLOR[0, 0] = 255
GRAY = COLOR[..., :1].repeat(3, 2)
ROTATION_TAGS = [(274, "H", 1, 6)]


def expand_bit_depth(pixels, bit_count):
    return np.rint(pixels * ((2**bit_count - 1) / 255)).astype(np.uint16)


def read_all_pixels(inputs):
    return [image.pixels for image in Source(inputs)]


@pytest.mark.parametrize("bit_count", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("expected", [GRAY, GRAY // 3 + 1], ids=["bright", "dim"])
def test_gray_png_is_scaled_by_the_bits_in_use(tmp_path, bit_count, expected):
    Image.fromarray(expand_bit_depth(expected[..., 0], bit_count)).save(tmp_path / "a.png")
    assert np.array_equal(read_all_pixels(tmp_path), [expected])


@pytest.mark.parametrize("bit_count", [12, 16])
@pytest.mark.parametrize("pixel_format", ["rgb48be", "rgba64be"])
def test_color_png_is_scaled_by_the_bits_in_use(tmp_path, bit_count, pixel_format):
    values = expand_bit_depth(COLOR, bit_count)
    if pixel_format == "rgba64be":
        values = np.dstack([values, np.full_like(values[..., 0], 65535)])
    encoder = av.CodecContext.create("png", "w")
    encoder.height, encoder.width, encoder.pix_fmt = *values.shape[:2], pixel_format
    frame = av.VideoFrame.from_ndarray(values, format=pixel_format)
    (packet,) = [*encoder.encode(frame), *encoder.encode()]
    (tmp_path / "a.png").write_bytes(bytes(packet))
    assert np.array_equal(read_all_pixels([tmp_path, Image.open(tmp_path / "a.png")]), [COLOR] * 2)


@pytest.mark.parametrize(
    ("expected", "stored", "options"),
    [
        (COLOR, COLOR, {}),
        (COLOR, COLOR, {"tile": (32, 32)}),
        (COLOR, COLOR, {"compression": "lzw", "byteorder": ">"}),
        (COLOR, COLOR, {"bigtiff": True}),
        (COLOR, COLOR.transpose(2, 0, 1), {"planarconfig": "separate", "photometric": "rgb"}),
        (COLOR, np.rot90(COLOR), {"extratags": ROTATION_TAGS}),
        (GRAY, np.rot90(GRAY[..., 0]), {"extratags": ROTATION_TAGS}),
        (GRAY, 255 - GRAY[..., 0], {"photometric": "miniswhite"}),
    ],
)
def test_every_page_of_a_12_bit_tiff_is_scaled(tmp_path, expected, stored, options):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([expand_bit_depth(stored, 12)] * 2), **options)
    assert np.array_equal(read_all_pixels(tmp_path), [expected] * 2)


@pytest.mark.parametrize("peak", [1, 1.04, 255, 260, 4095])
def test_floats_may_overshoot_their_nominal_range(peak):
    assert np.array_equal(read_all_pixels(COLOR / 255 * peak), [COLOR])


def test_12_bit_ppm_is_scaled(tmp_path):
    values = expand_bit_depth(COLOR, 12).astype(">u2")
    (tmp_path / "a.ppm").write_bytes(b"P6 64 48 65535\n" + values.tobytes())
    assert np.array_equal(read_all_pixels(tmp_path), [COLOR])


def test_truncated_16_bit_tiff_is_skipped(tmp_path):
    for name, compression in ("plain.tif", None), ("compressed.tif", "lzw"):
        tifffile.imwrite(tmp_path / name, expand_bit_depth(COLOR, 12), compression=compression)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:3000])
    Image.fromarray(COLOR).save(tmp_path / "valid.png")
    source = Source(tmp_path)
    assert len(list(source)) == 1
    assert set(source.skipped) == {"plain.tif", "compressed.tif"}


@pytest.mark.parametrize("seed", range(40))
def test_any_range_keeps_contrast_and_ignores_defective_pixels(seed):
    rng = np.random.default_rng(seed)
    dtype = np.dtype(rng.choice(["u2", "i2", "u4", "i4", "i8", "f4", "f8"]))
    low = rng.uniform(0 if dtype.kind == "u" else -9000, 20_000)
    scale = 10.0 ** rng.integers(-8, 8) if dtype.kind == "f" else 1
    blocks = low + rng.uniform(50, 2000) * rng.permutation(48).reshape(6, 8) / 47
    clean = (blocks.repeat(16, 0).repeat(16, 1) * scale).astype(dtype)
    expected = convert_array_to_rgb(clean)[..., 0]
    assert np.ptp(expected) >= 31
    assert (np.diff(expected.ravel()[clean.argsort(None)].astype(int)) >= 0).all()

    if dtype.kind == "f":
        outliers = [np.nan, np.inf, -np.inf, 1e30, -1e30]
    elif abs(low) > 2000:
        outliers = [np.iinfo(dtype).max, np.iinfo(dtype).min]
    else:
        outliers = [np.iinfo(dtype).max]
    defective = clean.copy()
    defective.flat[rng.choice(clean.size, 20)] = rng.choice(np.array(outliers, dtype), 20)
    defective[:, rng.integers(128)] = outliers[0]
    is_intact = defective == clean
    assert np.array_equal(convert_array_to_rgb(defective)[..., 0][is_intact], expected[is_intact])


@pytest.mark.parametrize("size", [2, 3, 8])
def test_sparse_objects_are_not_treated_as_outliers(size):
    values = np.random.default_rng(0).normal(100, 4, (360, 360)).astype(np.uint16)
    for index in range(128 // size**2):
        values[10 * index : 10 * index + size, 50 : 50 + size] = 4000 if index % 2 else 2000
    values[200, 200] = 65535
    pixels = convert_array_to_rgb(values)
    assert (pixels[0, 50, 0], pixels[10, 50, 0]) == (125, 249)
    assert pixels[:, :40].max() < 10


@pytest.mark.parametrize("pixels", [COLOR, GRAY[..., 0]], ids=["color", "gray"])
@pytest.mark.parametrize("suffix", ["png", "jp2", "ppm"])
def test_files_are_scaled_like_arrays(tmp_path, pixels, suffix):
    values = 3000 + pixels.astype(np.uint16)
    values[5, 5], values[9, 9] = 4095, 0
    content = {
        "png": imagecodecs.png_encode(values),
        "jp2": imagecodecs.jpeg2k_encode(values, 0, bitspersample=12),
        "ppm": b"P%d 64 48 4095\n" % (3 + values.ndim) + values.astype(">u2").tobytes(),
    }
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(content[suffix])
    assert np.array_equal(read_image(path), convert_array_to_rgb(values))
    assert np.ptp(read_image(path)[10:]) > 100


def test_alpha_is_not_stretched():
    values = np.dstack([np.zeros((8, 8, 3)), np.linspace(0.96, 1, 64).reshape(8, 8)])
    assert convert_array_to_rgb(values).max() == 10
