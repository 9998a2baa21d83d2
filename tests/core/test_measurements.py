"""Measurements equal scikit-image's `regionprops` on the written masks, in the file's units."""

import csv
import pickle

import numpy as np
import pytest
import tifffile
from PIL import Image
from skimage.measure import regionprops

import slotseg
from slotseg.core.measurements import measure_shape
from slotseg.io.sources import Source
from tests.helpers.squares import FRAMES
from tests.helpers.video import write_video

SHAPE_PROPERTIES = {
    "perimeter": "perimeter",
    "major_axis": "axis_major_length",
    "minor_axis": "axis_minor_length",
    "eccentricity": "eccentricity",
    "solidity": "solidity",
}
PLANE = np.zeros((32, 48), np.uint8)


def draw_channels(channel_count=4):
    """Returns uint16 of shape (channels, 60, 80). Only channel 2 shows the three objects."""
    rng = np.random.default_rng(0)
    rows, columns = np.mgrid[:60, :80]
    is_object = np.hypot((rows - 20) / 8, (columns - rows / 2 - 15) / 14) < 1
    is_object[40:55, 45:70] = True
    is_object[40:48, 50:60] = False
    is_object[50:, :6] = True
    channels = rng.integers(100, 60_000, (channel_count, 60, 80), np.uint16)
    channels[1] = np.where(is_object, 3000, 200) + rng.integers(0, 100, (60, 80))
    return channels


def read_rows(output_directory):
    with (output_directory / "objects.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def build_geotiff_tags(geo_keys, scale=(0.5, 0.25)):
    entries = [value for key, code in geo_keys.items() for value in (key, 0, 1, code)]
    return [
        (33550, "d", 3, (*scale, 0)),
        (33922, "d", 6, (0, 0, 0, 500_000, 4_000_000, 0)),
        (34735, "H", 4 + len(entries), (1, 1, 0, len(geo_keys), *entries)),
    ]


@pytest.mark.parametrize("seed", range(40))
def test_shape_of_any_mask_equals_regionprops(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(1, 20, 2)) < rng.uniform(0.02, 0.9)
    mask[0, 0] = True
    (region,) = regionprops(mask.astype(np.uint8))
    measurements = measure_shape(mask, None)
    for column, name in SHAPE_PROPERTIES.items():
        # The sums run in another order, and a square root turns 1e-16 near zero into 1e-8.
        assert measurements[column] == pytest.approx(region[name], abs=1e-7), column


@pytest.mark.parametrize("spacing", [(0.325, 0.325), (0.2, 0.5)], ids=["square", "non-square"])
def test_table_equals_regionprops_on_the_written_mask(segment, tmp_path, spacing):
    channels = draw_channels()
    metadata = {"axes": "CYX", "PhysicalSizeY": spacing[0], "PhysicalSizeX": spacing[1]}
    path = tmp_path / "a.ome.tif"
    tifffile.imwrite(path, channels, photometric="minisblack", metadata=metadata)
    results = segment(path, tmp_path / "out", channels=2)
    labels = np.array(Image.open(next(tmp_path.glob("out/masks/*.png"))))
    regions = regionprops(labels, np.dstack(channels))
    physical_regions = regionprops(labels, spacing=spacing)
    rows = read_rows(tmp_path / "out")
    assert [(row["touches_border"], row["unit"]) for row in rows] == [
        ("0", "um"),
        ("0", "um"),
        ("1", "um"),
    ]
    for row, region, physical in zip(rows, regions, physical_regions, strict=True):
        expected = {column: region[name] for column, name in SHAPE_PROPERTIES.items()} | {
            "id": region.label,
            "area": region.area,
            "eccentricity": physical.eccentricity,
            "physical_area": physical.area,
            "physical_diameter": physical.equivalent_diameter_area,
            "physical_major_axis": physical.axis_major_length,
            "physical_minor_axis": physical.axis_minor_length,
        }
        if spacing[0] == spacing[1]:
            expected["physical_perimeter"] = physical.perimeter
        else:
            assert row["physical_perimeter"] == ""
        for index in range(4):
            expected[f"mean_intensity_{index + 1}"] = region.intensity_mean[index]
            expected[f"total_intensity_{index + 1}"] = region.image_intensity[..., index].sum()
        assert {column: float(row[column]) for column in expected} == pytest.approx(expected)
    table = results[0].table()
    assert [{k: "" if v is None else str(v) for k, v in row.items()} for row in table] == rows
    assert list(table[0]) == list(rows[0])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"ome": True, "metadata": {"PhysicalSizeX": 2.0, "PhysicalSizeY": 3.0}}, (2, 3, "um")),
        ({"ome": True}, None),
        ({"imagej": True, "resolution": (4, 2), "metadata": {"unit": "um"}}, (0.25, 0.5, "um")),
        (
            {"imagej": True, "resolution": (4, 4), "metadata": {"unit": "micron"}},
            (0.25, 0.25, "um"),
        ),
        ({"imagej": True, "resolution": (2, 2), "metadata": {"unit": "nm"}}, (5e-4, 5e-4, "um")),
        ({"imagej": True, "resolution": (72, 72), "metadata": {"unit": "inch"}}, None),
        ({"imagej": True}, None),
        ({"resolution": (300, 300), "resolutionunit": "inch"}, None),
        ({"resolution": (118, 118), "resolutionunit": "centimeter", "metadata": None}, None),
        ({"extratags": build_geotiff_tags({1024: 1, 3076: 9001})}, (0.5, 0.25, "m")),
        ({"extratags": build_geotiff_tags({1024: 1, 3076: 9002})}, (0.5, 0.25, "foot")),
        ({"extratags": build_geotiff_tags({1024: 1, 3072: 32633})}, (0.5, 0.25, "m")),
        ({"extratags": build_geotiff_tags({1024: 1, 3072: 3857, 3076: 9001})}, None),
        ({"extratags": build_geotiff_tags({1024: 2, 2048: 4326})}, None),
        (
            {"extratags": [*build_geotiff_tags({1024: 1, 3076: 9001}), (274, "H", 1, 6)]},
            (0.25, 0.5, "m"),
        ),
    ],
)
def test_pixel_size_comes_from_the_file(tmp_path, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", PLANE, **options)
    (image,) = Source(tmp_path)
    assert image.raw_image.pixel_size == (expected and pytest.approx(expected))


def test_changed_options_are_not_served_from_the_cache(segment, tmp_path):
    Image.fromarray(FRAMES[0]).save(tmp_path / "a.png")
    arguments = tmp_path / "a.png", tmp_path / "out"
    segment(*arguments, channels=1, pixel_size=2, yolo=True)
    assert [row["physical_area"] for row in read_rows(tmp_path / "out")] == ["256.0"]
    assert len(segment(*arguments, channels=[1], pixel_size=2)) == 1
    with pytest.raises(slotseg.SlotsegError, match="pixel_size"):
        segment(*arguments, channels=1, pixel_size=3)
    segment(*arguments, channels=2, pixel_size=3, overwrite=True)
    assert [row["physical_area"] for row in read_rows(tmp_path / "out")] == ["324.0"]
    copy = np.array(Image.open(next(tmp_path.glob("out/yolo/images/*/a.jpg"))))
    assert (copy[8, 6, 0] < 30, copy[29, 33, 0] > 225) == (True, True)


def test_arrays_with_equal_pixels_keep_their_own_intensities(segment, tmp_path):
    segment([FRAMES[0] * np.uint16(257), FRAMES[0]], tmp_path)
    rows = read_rows(tmp_path)
    assert [float(row["mean_intensity_1"]) for row in rows] == [65535, 0, 255, 0]


@pytest.mark.parametrize("channel_count", [2, 5])
def test_array_may_have_any_small_number_of_channels(segment, channel_count):
    (result,) = segment(np.dstack(draw_channels(channel_count)), channels=2)
    assert [len(segment.intensity.means) for segment in result.objects] == [channel_count] * 3


def test_gray_and_rgb_images_have_the_same_columns(segment):
    gray, rgb = (result.table()[0] for result in segment([FRAMES[0].max(2), FRAMES[0]]))
    assert list(gray) == list(rgb)
    assert (gray["total_intensity_1"], gray["total_intensity_2"]) == (64 * 255, None)
    assert (rgb["total_intensity_1"], rgb["total_intensity_2"]) == (64 * 255, 0)
    assert rgb["unit"] is None


def test_intensity_skips_no_data_and_follows_the_orientation(segment, tmp_path):
    values = np.zeros((2, 20, 30), np.float32)
    values[0, 2:6, 3:8] = 1
    values[1, 2:6, 3:8] = 7
    values[1, 2, 3:5] = -9999, np.nan
    tags = [(42113, "s", 0, "-9999"), (274, "H", 1, 6)]
    tifffile.imwrite(tmp_path / "a.tif", values, metadata={"axes": "CYX"}, extratags=tags)
    (result,) = segment(tmp_path / "a.tif", channels=1)
    assert result.labels.shape == (30, 20)
    assert result.objects[0].intensity == ((1, 7), (20, 7 * 18))


def test_moving_objects_keep_their_measurements(segment, tmp_path):
    write_video(tmp_path / "clip.mp4", FRAMES)
    segment(tmp_path / "clip.mp4", tmp_path / "out", moving=True, pixel_size=0.5)
    rows = read_rows(tmp_path / "out")
    assert [(row["physical_area"], row["mean_intensity_1"]) for row in rows] == [
        ("16.0", "255.0")
    ] * 12


def test_loaded_model_and_its_tracker_take_the_options(blob_run):
    model = pickle.loads(pickle.dumps(slotseg.load(blob_run, channels=2, pixel_size=2)))
    for result in model(FRAMES[0]), model.tracker().update(FRAMES[0]):
        assert [(row["physical_area"], row["mean_intensity_2"]) for row in result.table()] == [
            (144, 255)
        ]


def test_command_takes_a_list_of_channels(run_command, blob_run, tmp_path):
    Image.fromarray(FRAMES[0]).save(tmp_path / "a.png")
    command = "segment", tmp_path / "a.png", "--model", blob_run, "--out", tmp_path / "out"
    for option, value, message in [
        ("--channels", "4", "has 3 channels, and channel 4 was requested"),
        ("--channels", "0", "channels"),
        ("--channels", "red", "channels"),
        ("--pixel-size", "-1", "pixel"),
    ]:
        status, _, errors = run_command(*command, option, value)
        assert status == 1
        assert message in " ".join(errors.split())
    assert not run_command(*command, "--channels", "2,3", "--pixel-size", "0.5")[0]
    assert [row["physical_area"] for row in read_rows(tmp_path / "out")] == ["9.0"]
