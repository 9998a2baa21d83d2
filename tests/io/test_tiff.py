"""TIFFs are read by the axes, pyramid levels and tags that they declare."""

import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
import tifffile
from PIL import Image

from slotseg.core.errors import UnreadableError
from slotseg.datasets import open_dataset
from slotseg.io import decoding
from slotseg.io.frames import count_frames, read_frames
from slotseg.io.images import decode_image, read_image, read_label_map
from slotseg.io.sources import Source

PLANES = np.random.default_rng(0).integers(0, 256, (12, 32, 48), np.uint8)
PLANES_16_BIT = PLANES.astype(np.uint16) * 257
COLOR = np.dstack(PLANES[:3])
GRAY_OPTIONS = {"photometric": "minisblack"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


def read_all_frames(path):
    """Also checks that the frame count and the still-image readers agree."""
    frames = [frame.pixels for frame in read_frames(path, range(100))]
    assert count_frames(path) == (len(frames) if len(frames) > 1 else None)
    assert np.array_equal(read_image(path), frames[0])
    assert np.array_equal(decode_image(path.read_bytes(), "a"), frames[0])
    return frames


def convert_gray_to_rgb(plane):
    return np.dstack([plane] * 3)


def composite_planes(channel_count):
    if channel_count == 1:
        return convert_gray_to_rgb(PLANES[0])
    colors = np.zeros((32, 48, 3))
    for primary in range(min(channel_count, 3)):
        colors[..., primary] = PLANES[primary:channel_count:3].mean(0).round()
    return colors


def write_pages(path, pages, **options):
    with tifffile.TiffWriter(path) as file:
        for page in pages:
            file.write(page, **options)


def get_clip_names(path, track=None):
    return [image.clip and image.clip.name for image in Source(path, track)]


@pytest.mark.parametrize("channel_count", [1, 2, 3, 4, 6])
@pytest.mark.parametrize("layout", ["ome", "imagej", "shaped", "last", "contig", "separate"])
def test_declared_channels_form_one_image(path, channel_count, layout):
    stored = PLANES_16_BIT[:channel_count]
    if layout in ("contig", "separate"):
        stored = (np.dstack(stored) if layout == "contig" else stored).squeeze()
        options = {"planarconfig": layout if channel_count > 1 else None, "metadata": None}
    elif layout == "last":
        stored, options = np.dstack(stored), {"metadata": {"axes": "YXC"}}
    else:
        options = {"metadata": {"axes": "CYX"}, layout: True}
    tifffile.imwrite(path, stored, **GRAY_OPTIONS, **options)
    assert np.array_equal(read_all_frames(path), [composite_planes(channel_count)])


@pytest.mark.parametrize("channel_count", [1, 2, 5, 8])
def test_undeclared_short_last_axis_holds_channels(path, channel_count):
    tifffile.imwrite(path, np.dstack(PLANES_16_BIT[:channel_count]))
    assert np.array_equal(read_all_frames(path), [composite_planes(channel_count)])
    tifffile.imwrite(path, np.stack([np.dstack(PLANES_16_BIT[:channel_count])] * 2))
    assert np.array_equal(read_all_frames(path), [composite_planes(channel_count)] * 2)


@pytest.mark.parametrize("planar_configuration", ["separate", "contig"])
def test_fourth_plane_that_tifffile_tags_as_alpha_is_a_channel(path, planar_configuration):
    def write_planes(planes):
        stored = planes if planar_configuration == "separate" else np.dstack(planes)
        tifffile.imwrite(path, stored, photometric="rgb", planarconfig=planar_configuration)

    write_planes(PLANES_16_BIT[:4])
    assert np.array_equal(read_all_frames(path), [composite_planes(4)])
    for constant in 0, 65535:
        write_planes(np.stack([*PLANES_16_BIT[:3], np.full((32, 48), constant, np.uint16)]))
        assert np.array_equal(read_all_frames(path), [COLOR])


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("TZCYX", {"imagej": True}),
        ("TZCYX", {"imagej": True, "truncate": True, "byteorder": ">"}),
        ("TCZYX", {"ome": True, "compression": "zlib"}),
        ("CTZYX", {}),
    ],
)
def test_each_depth_of_a_hyperstack_is_a_clip_along_time(path, axes, options):
    stack = PLANES.reshape(2, 2, 3, 32, 48)
    stored = stack.transpose(["TZCYX".index(axis) for axis in axes]).astype(np.uint16) * 257
    tifffile.imwrite(path, stored, metadata={"axes": axes}, **GRAY_OPTIONS, **options)
    expected = [np.dstack(stack[t, z]) for z in range(2) for t in range(2)]
    assert np.array_equal(read_all_frames(path), expected)
    for track in None, True:
        assert get_clip_names(path, track) == ["a.tif/z0"] * 2 + ["a.tif/z1"] * 2
    last_clip = list(Source(path))[-1].clip
    assert (last_clip.stem, last_clip.length) == ("a/z1", 2)
    assert np.array_equal(list(last_clip.read([0, 1])), expected[2:])


@pytest.mark.parametrize("layout", ["depth", "undeclared", "series"])
def test_stack_without_a_time_axis_is_tracked_only_on_request(path, layout):
    if layout == "depth":
        tifffile.imwrite(path, PLANES[:5], imagej=True, metadata={"axes": "ZYX"})
    elif layout == "undeclared":
        tifffile.imwrite(path, PLANES[:5])
    else:
        write_pages(path, PLANES[:5])
    assert get_clip_names(path) == [None] * 5
    assert get_clip_names(path, track=True) == ["a.tif"] * 5


def test_each_time_series_is_a_separate_clip(path):
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(PLANES[:2], metadata={"axes": "TYX"}, **GRAY_OPTIONS)
        file.write(PLANES[2], **GRAY_OPTIONS)
        file.write(PLANES[3:5], metadata={"axes": "TYX"}, **GRAY_OPTIONS)
    assert get_clip_names(path) == ["a.tif/s0", "a.tif/s0", None, "a.tif/s2", "a.tif/s2"]
    assert get_clip_names(path, track=False) == [None] * 5
    assert [indices for _, indices in Source(path).locate_clips()] == [range(2), range(3, 5)]


@pytest.mark.parametrize(
    ("file_type", "metadata", "expected"),
    [
        ("imagej", {"finterval": 0.1}, [0, Fraction(1, 10), Fraction(2, 10)]),
        ("imagej", {"finterval": 2.5, "tunit": "min"}, [0, 150, 300]),
        ("imagej", {"fps": 10}, [None] * 3),
        ("ome", {"TimeIncrement": 500, "TimeIncrementUnit": "ms"}, [0, 0.5, 1]),
        ("ome", {"Plane": {"DeltaT": [3.0, 4.0, 9.5]}}, [0, 1, 6.5]),
        ("ome", {}, [None] * 3),
    ],
)
def test_frame_times_come_from_the_metadata(path, file_type, metadata, expected):
    options = {file_type: True, "metadata": metadata | {"axes": "TYX"}}
    tifffile.imwrite(path, PLANES[:3], **GRAY_OPTIONS, **options)
    assert [frame.time for frame in read_frames(path, range(3))] == expected
    assert get_clip_names(path) == ["a.tif"] * 3


def test_dim_channel_has_its_own_intensity_range(path):
    stored = (PLANES[:3] * np.array([257, 1, 257])[:, None, None]).astype(np.uint16)
    tifffile.imwrite(path, stored, imagej=True, metadata={"axes": "CYX"})
    assert np.array_equal(read_all_frames(path), [COLOR])


def test_volume_in_one_page_gives_its_slices(path):
    options = {"volumetric": True, "tile": (16, 16), "metadata": None}
    tifffile.imwrite(path, PLANES[:5], **GRAY_OPTIONS, **options)
    assert np.array_equal(read_all_frames(path), list(map(convert_gray_to_rgb, PLANES[:5])))


@pytest.mark.parametrize("ome", [True, False])
def test_every_series_is_read_without_its_smaller_levels(path, ome):
    with tifffile.TiffWriter(path, ome=ome) as file:
        for pixels in COLOR, 255 - COLOR:
            file.write(pixels, subifds=1, tile=(16, 16))
            file.write(pixels[::2, ::2], subfiletype=1, tile=(16, 16))
    assert np.array_equal(read_all_frames(path), [COLOR, 255 - COLOR])


@pytest.mark.parametrize("name", ["a.ome.btf", "a.svs"])
@pytest.mark.parametrize("compression", [None, "jpeg"])
def test_oversized_pyramid_is_read_at_the_largest_level_that_fits(
    tmp_path, monkeypatch, capsys, name, compression
):
    pixels = np.full((256, 384, 3), (200, 90, 40), np.uint8)
    options = {"tile": (16, 16), "compression": compression}
    with tifffile.TiffWriter(tmp_path / name, bigtiff=name.endswith("btf")) as file:
        if name.endswith("svs"):
            options |= {"description": "Aperio Image Library\n|MPP = 0.5", "metadata": None}
            file.write(pixels, **options)
            file.write(pixels[::16, ::16], **options | {"tile": None})
        else:
            metadata = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
            file.write(pixels, subifds=2, metadata=metadata, **options)
            options["subfiletype"] = 1
        for stride in 2, 4:
            file.write(pixels[::stride, ::stride], **options)
    (image,) = Source(tmp_path)
    assert image.pixels.shape == (256, 384, 3)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(decoding, "MAX_PIXELS", 50_000)
    (image,) = Source(tmp_path)
    assert image.pixels.shape == (128, 192, 3)
    assert np.abs(image.pixels.astype(int) - (200, 90, 40)).max() <= 2
    assert image.raw_image.pixel_size == (1, 1, "um")
    assert "level of 192 x 128 pixels is read" in capsys.readouterr().err


def test_each_file_of_an_ome_set_gives_its_own_planes(tmp_path):
    blocks = "".join(
        f'<TiffData FirstT="{index}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="{index}.ome.tif">urn:uuid:{index}</UUID></TiffData>'
        for index in range(2)
    )
    paths = [tmp_path / f"{index}.ome.tif" for index in range(2)]
    for index, path in enumerate(paths):
        description = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{index}"><Image>'
            '<Pixels DimensionOrder="XYCZT" Type="uint8" SizeX="48" SizeY="32" SizeC="1" '
            f'SizeZ="1" SizeT="2">{blocks}</Pixels></Image></OME>'
        )
        tifffile.imwrite(path, PLANES[index], description=description, metadata=None)
    for path, plane in zip(paths, PLANES, strict=False):
        assert np.array_equal(read_all_frames(path), [convert_gray_to_rgb(plane)])


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ('SizeT="2"', 'SizeT="100000000"', "limit of 1,000,000 frames"),
        ('SizeZ="1"', 'SizeZ="100000000"', "limit of 1,000,000 frames"),
        ('SizeC="1"', 'SizeC="100000000"', "limit is 4,096"),
        ('PlaneCount="2"', 'PlaneCount="100000000"', "limit of 8,000,000 pages"),
    ],
)
def test_excessive_declared_counts_are_refused_before_allocation(
    path, original, replacement, message
):
    tifffile.imwrite(path, PLANES[:2], ome=True, metadata={"axes": "TYX"}, **GRAY_OPTIONS)
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace(original, replacement))
    tracemalloc.start()
    try:
        with pytest.raises(UnreadableError, match=message):
            count_frames(path)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_aborted_acquisition_gives_the_frames_that_were_stored(path):
    tifffile.imwrite(path, PLANES[:2], ome=True, metadata={"axes": "TYX"}, **GRAY_OPTIONS)
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace('SizeT="2"', 'SizeT="50"'))
    assert np.array_equal(read_all_frames(path), list(map(convert_gray_to_rgb, PLANES[:2])))


@pytest.mark.parametrize(("options", "level_count"), [({"tile": (16, 16)}, 2), ({}, 3)])
def test_unmarked_pyramid_levels_are_not_frames(path, options, level_count):
    levels = [COLOR[:: 2**index, :: 2**index] for index in range(level_count)]
    write_pages(path, levels, metadata=None, **options)
    assert np.array_equal(read_all_frames(path), [COLOR])


@pytest.mark.parametrize("second_page", [COLOR[:20, :30], COLOR[:16, :24]], ids=["any", "half"])
@pytest.mark.parametrize("page_count", [2, 3])
def test_pages_of_several_sizes_keep_their_order(path, second_page, page_count):
    pages = [COLOR, second_page, 255 - COLOR][:page_count]
    write_pages(path, pages, metadata=None)
    assert [frame.tolist() for frame in read_all_frames(path)] == [page.tolist() for page in pages]


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("1", "group4"), ("P", "tiff_lzw"), ("CMYK", None), ("YCbCr", "jpeg"), ("LA", None)],
)
def test_other_color_models_match_pillow(path, mode, compression):
    first, second = (Image.fromarray(pixels).convert(mode) for pixels in (COLOR, 255 - COLOR))
    first.save(path, save_all=True, append_images=[second], compression=compression)
    with Image.open(path) as image:
        image.seek(1)
        assert np.array_equal(read_all_frames(path)[1], image.convert("RGB"))


@pytest.mark.parametrize(
    ("dtype", "scale"), [("f2", 1), ("f4", 1 / 255), ("f8", 1 / 255), ("i2", 1), ("u8", 257)]
)
def test_rgb_is_read_in_any_numeric_type(path, dtype, scale):
    tifffile.imwrite(path, COLOR.astype(dtype) * scale, photometric="rgb")
    assert np.array_equal(read_all_frames(path), [COLOR])


@pytest.mark.parametrize(("sample_type", "expected"), [(0, 40), (1, 193), (2, 169)])
def test_fourth_sample_is_alpha_only_if_declared(path, sample_type, expected):
    stored = np.full((8, 8, 4), [40, 40, 40, 102], np.uint8)
    tifffile.imwrite(path, stored, photometric="rgb", extrasamples=[sample_type])
    assert np.abs(read_image(path).astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("dtype", "no_data"), [("i2", "-32768"), ("u2", "65535"), ("f4", "-9999.9"), ("f4", "nan")]
)
def test_no_data_pixels_are_black(path, dtype, no_data):
    elevations = PLANES[0].astype(dtype)
    elevations[:, :40] = float(no_data)
    tifffile.imwrite(path, elevations, extratags=[(42113, "s", 0, no_data)])
    expected = convert_gray_to_rgb(PLANES[0] * (np.arange(48) >= 40))
    assert np.array_equal(read_all_frames(path), [expected])


def build_brightening_pages():
    pages = np.full((50, 8, 8), 900, np.uint16)
    pages[:, :4, :4] = np.linspace(950, 4000, 50)[:, None, None]
    return pages


def test_intensity_range_of_a_stack_is_independent_of_the_frames_read(path):
    write_pages(path, build_brightening_pages(), metadata=None)
    (frame,) = read_frames(path, {3})
    assert frame.time is None
    assert {pixels[7, 7, 0] for pixels in [frame.pixels, *read_all_frames(path)]} == {56}


def test_separate_series_share_an_intensity_range_only_when_tracked(path):
    pages = build_brightening_pages()
    write_pages(path, pages)
    expected = [image.pixels for image in Source(list(pages))]
    assert np.array_equal(read_all_frames(path), expected)
    assert {image.pixels[7, 7, 0] for image in Source(path, track=True)} == {56}


@pytest.mark.parametrize(
    ("dtype", "step"), [("u1", 1), ("u2", 200), ("u4", 2**22 + 1), ("i8", -70_001), ("f4", 3)]
)
def test_label_ids_are_exact(path, dtype, step):
    ids = PLANES[0].astype(int) * step
    tifffile.imwrite(path, np.rot90(ids).astype(dtype), extratags=[(274, "H", 1, 6)])
    assert np.array_equal(read_label_map(path), ids)


def test_label_ids_come_from_palette_indices_and_colors(path):
    tifffile.imwrite(path, PLANES[0], colormap=np.zeros((3, 256), np.uint16))
    assert np.array_equal(read_label_map(path), PLANES[0])
    tifffile.imwrite(path, np.uint8([[[0, 0, 0], [1, 2, 3]]]), photometric="rgb")
    assert read_label_map(path).tolist() == [[0, 0x010203]]
    tifffile.imwrite(path, np.uint16([[[0, 0, 0], [300, 0, 1], [300, 0, 2]]]), photometric="rgb")
    assert read_label_map(path).tolist() == [[0, 1, 2]]
    tifffile.imwrite(path, np.float32([[0, 0.5]]))
    with pytest.raises(UnreadableError, match="not integers"):
        read_label_map(path)


@pytest.mark.parametrize("declaring_files", [["images"], ["masks"], ["images", "masks"]])
def test_hyperstack_slices_get_their_own_masks(tmp_path, declaring_files):
    stack = PLANES[:10].reshape(5, 2, 32, 48)
    for name in "images", "masks":
        (tmp_path / name).mkdir()
        metadata = {"axes": "TZYX"} if name in declaring_files else {}
        tifffile.imwrite(tmp_path / name / "a.tif", stack, metadata=metadata, **GRAY_OPTIONS)
    samples = open_dataset(tmp_path).samples
    assert len(samples) == 10
    for sample in samples:
        assert np.array_equal(sample.read_ground_truth(), sample.read_image()[..., 0])


def test_every_slice_of_a_mask_stack_is_readable(path):
    tifffile.imwrite(path, PLANES, imagej=True, metadata={"axes": "ZYX"})
    assert np.array_equal([read_label_map(path, index) for index in range(12)], PLANES)


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"ome": True}, {"compression": "lzw"}])
@pytest.mark.parametrize("fraction", [0.0005, 0.4, 0.9])
def test_truncated_stack_is_refused_without_library_logs(path, options, fraction, caplog):
    tifffile.imwrite(path, PLANES, **GRAY_OPTIONS, **options)
    content = path.read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(UnreadableError, match=r"truncated|corrupt"):
        read_all_frames(path)
    assert not caplog.records
