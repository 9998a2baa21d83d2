"""Each input keeps its identity, and every file is accounted for."""

import io
import pickle

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageSequence

from slotseg import SlotsegError
from slotseg.datasets.clips import find_clips, raise_unless_too_short
from slotseg.io.sources import Source


def save_gray_image(path, gray_level=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (8, 8), gray_level).save(path, "PNG")
    return path


def get_gray_levels(images):
    return [int(image.pixels[0, 0, 0]) for image in images]


@pytest.mark.parametrize(
    ("directories", "prefixes"),
    [
        (["camA", "camB"], ["camA", "camB"]),
        (["x/a/images", "x/b/images"], ["a/images", "b/images"]),
    ],
)
@pytest.mark.parametrize("as_files", [False, True])
def test_colliding_names_get_a_directory_prefix(tmp_path, directories, prefixes, as_files):
    paths = [
        save_gray_image(tmp_path / directory / f"{index}.png", 10 * camera_index + index)
        for camera_index, directory in enumerate(directories)
        for index in range(3)
    ]
    inputs = paths if as_files else [tmp_path / directory for directory in directories]
    images = list(Source(inputs, track=True))
    expected_names = [f"{prefix}/{index}.png" for prefix in prefixes for index in range(3)]
    assert [image.name for image in images] == expected_names
    assert [image.clip.name for image in images] == [prefixes[0]] * 3 + [prefixes[1]] * 3
    assert get_gray_levels(images) == [0, 1, 2, 10, 11, 12]


def test_numbering_that_continues_in_another_directory_starts_a_new_clip(tmp_path):
    for index in range(4):
        save_gray_image(tmp_path / "ab"[index // 2] / f"f{index}.png")
    directories = [tmp_path / "a", tmp_path / "b"]
    assert [image.name for image in Source(directories)] == ["f0.png", "f1.png", "f2.png", "f3.png"]
    clip_names = [image.clip.name for image in Source(directories, track=True)]
    assert clip_names == ["a/f", "a/f", "b/f", "b/f"]
    assert [clip.length for clip in find_clips(directories, raise_unless_too_short)] == [2, 2]


def test_corrupt_files_with_equal_names_are_both_reported(tmp_path):
    for directory in "ab":
        save_gray_image(tmp_path / directory / "valid.png")
        (tmp_path / directory / "empty.png").touch()
    source = Source([tmp_path / "a", tmp_path / "b"])
    assert len(list(source)) == 2
    assert list(source.skipped) == ["a/empty.png", "b/empty.png"]


def test_generators_may_reuse_their_buffer():
    def refill_buffer():
        buffer = np.zeros((8, 8, 3), np.uint8)
        for gray_level in 10, 20, 30:
            buffer[:] = gray_level
            yield buffer

    first, *others = (Image.new("L", (8, 8), gray_level) for gray_level in (10, 20, 30))
    gif = io.BytesIO()
    first.save(gif, "GIF", save_all=True, append_images=others)
    assert get_gray_levels(Source(refill_buffer())) == [10, 20, 30]
    assert get_gray_levels(Source(ImageSequence.Iterator(Image.open(gif)))) == [10, 20, 30]


def test_torch_dataset_is_read_lazily_and_keeps_its_exceptions():
    class FailingDataset(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            if index:
                raise KeyError("missing label")
            return torch.full((3, 8, 8), 7, dtype=torch.uint8), "target"

    source = Source(FailingDataset())
    assert get_gray_levels(source.read([0])) == [7]
    with pytest.raises(KeyError, match="missing label"):
        list(source)


@pytest.mark.parametrize("input_type", ["tif", "png", "bytes", "arrays", "pil", "stack"])
def test_16_bit_frames_share_the_intensity_range_of_their_clip(tmp_path, input_type):
    frames = np.full((4, 16, 16), 2000, np.uint16)
    frames[:, :4, :4] = 0
    frames[:, 8:, 8:] = np.array([4000, 4200, 4000, 4000])[:, None, None]
    for index, frame in enumerate(frames):
        if input_type == "tif":
            tifffile.imwrite(tmp_path / f"{index}.tif", frame)
        else:
            Image.fromarray(frame).save(tmp_path / f"{index}.png")
    inputs = {
        "bytes": [path.read_bytes() for path in sorted(tmp_path.iterdir())],
        "arrays": list(frames),
        "pil": list(map(Image.fromarray, frames)),
        "stack": [frames[..., None]],
    }.get(input_type, tmp_path)
    # 4,200 needs 14 bits, and 4,000 fits in 12.
    level_at_14_bits = round(2000 / 16383 * 255)
    level_at_12_bits = round(2000 / 4095 * 255)
    images = list(Source(inputs, track=True))
    assert [image.pixels[0, -1, 0] for image in images] == [level_at_14_bits] * 4
    assert pickle.loads(pickle.dumps(images[0].entry)).read_pixels()[0, -1, 0] == level_at_14_bits
    if input_type != "stack":
        assert next(iter(Source(inputs))).pixels[0, -1, 0] == level_at_12_bits


def test_every_file_is_read_or_has_a_skip_reason(tmp_path, capsys):
    expected_reasons = {
        "notes.txt": "suffix",
        "raw/a.cr2": "suffix",
        ".a.png": "hidden",
        ".old/nested/a.png": "hidden",
        "SegmentationObject/a.png": "masks",
    } | {f"masks/{index}.png": "masks" for index in range(50)}
    system_files = ".DS_Store", "images/._a.png", "Thumbs.db", "__MACOSX/a.png"
    for name in "images/a.png", *expected_reasons, *system_files:
        save_gray_image(tmp_path / name)
    source = Source(tmp_path)
    assert [image.name for image in source] == ["images/a.png"]
    assert source.skipped.keys() == expected_reasons.keys()
    assert all(word in source.skipped[name] for name, word in expected_reasons.items())
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 3
    assert "Skipped masks/0.png (and 50 more like it)" in lines[1]
    (tmp_path / "images/a.png").write_text("corrupt")
    with pytest.raises(SlotsegError, match=r"images/a\.png: it is not an image"):
        list(Source(tmp_path))


def test_hidden_symlink_does_not_hide_its_target(tmp_path):
    save_gray_image(tmp_path / "photos/a.png")
    (tmp_path / ".link").symlink_to(tmp_path / "photos")
    assert [image.name for image in Source(tmp_path)] == ["photos/a.png"]


def test_generated_scenes_have_no_skipped_files(scenes):
    source = Source(scenes)
    assert (len(source), source.skipped) == (10, {})
