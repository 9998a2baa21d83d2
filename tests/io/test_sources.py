"""Directories, videos and arrays become one ordered stream of images."""

import os

import numpy as np
import pytest
import tifffile
from PIL import Image

from slotseg import SlotsegError
from slotseg.io import decoding
from slotseg.io.images import read_image
from slotseg.io.ownership import DirectoryLayout, write_layout
from slotseg.io.sources import Source
from tests.helpers.images import draw_test_image
from tests.helpers.video import write_video

PIXELS = draw_test_image()


def read_single_image(inputs):
    (image,) = Source(inputs)
    return image.pixels


@pytest.mark.parametrize(
    ("name", "mode", "tolerance"),
    [
        ("a.PNG", "RGBA", 0),
        ("a.bmp", "RGB", 0),
        ("a.tiff", "CMYK", 0),
        ("a.webp", "RGB", 8),
        ("a.heic", "RGB", 8),
        ("a.gif", "RGB", 8),
        ("ä 猫.JPG", "CMYK", 8),
    ],
)
def test_each_format_decodes_to_the_original_pixels(tmp_path, name, mode, tolerance):
    Image.fromarray(PIXELS).convert(mode).save(tmp_path / name)
    assert np.abs(read_single_image(tmp_path).astype(int) - PIXELS).mean() <= tolerance


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_exif_rotation_is_applied(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / name, exif=exif)
    assert np.array_equal(read_single_image(tmp_path), PIXELS)


def test_transparent_pixels_become_white():
    assert (read_single_image(np.dstack([PIXELS, np.zeros_like(PIXELS[..., 0])])) == 255).all()


@pytest.mark.parametrize(
    "inputs",
    [PIXELS / 255, PIXELS.astype(np.float32), Image.fromarray(PIXELS), [PIXELS], PIXELS[None]],
    ids=["unit-floats", "floats", "pil", "list", "batch"],
)
def test_in_memory_images_are_accepted(inputs):
    assert np.array_equal(read_single_image(inputs), PIXELS)


def test_invalid_in_memory_inputs_are_refused():
    with pytest.raises(SlotsegError, match="channels last"):
        read_single_image(PIXELS.transpose(2, 0, 1))
    with pytest.raises(SlotsegError, match="not an image"):
        read_single_image([3])


def test_directory_is_listed_in_natural_order_with_unique_stems(tmp_path):
    expected_names = ["a.jpg", "A.jpg.png", "a.png", "f2.png", "f10.png", "sub/a.png"]
    for name in *expected_names, "._a.png", ".git/b.png":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(PIXELS).save(tmp_path / name)
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    images = list(Source(tmp_path))
    assert [image.name for image in images] == expected_names
    assert len({image.stem.casefold() for image in images}) == 6
    assert [image.stem for image in images][3:] == ["f2", "f10", "sub/a"]


def test_corrupt_files_are_skipped_and_reported(tmp_path, capsys):
    Image.fromarray(PIXELS).save(tmp_path / "valid.jpg")
    (tmp_path / "truncated.jpg").write_bytes((tmp_path / "valid.jpg").read_bytes()[:-300])
    (tmp_path / "[red]\x1b.png").write_text("not an image")
    (tmp_path / "video.mp4").write_text("not a video")
    source = Source(tmp_path)
    assert [image.name for image in source] == ["valid.jpg"]
    assert set(source.skipped) == {"truncated.jpg", "[red]\x1b.png", "video.mp4"}
    assert "Skipped [red]\\x1b.png: it is not an image" in capsys.readouterr().err
    (tmp_path / "valid.jpg").unlink()
    with pytest.raises(SlotsegError, match="None of the inputs"):
        list(Source(tmp_path))


@pytest.mark.parametrize("rotation", [0, 90, -90])
def test_video_frames_are_upright_and_in_order(tmp_path, rotation):
    frames = [np.roll(PIXELS, shift, 1) for shift in range(6)]
    stored_frames = [np.rot90(frame, -rotation // 90).copy() for frame in frames]
    write_video(tmp_path / "clip.mp4", stored_frames, rotation)
    source = Source(tmp_path / "clip.mp4")
    assert np.array_equal([image.pixels for image in source], frames)
    assert [image.stem for image in source.subsample(2)] == ["clip/000000", "clip/000003"]


def test_truncated_video_is_reported(tmp_path):
    write_video(tmp_path / "clip.mp4", [np.roll(PIXELS, 7 * shift, 1) for shift in range(20)])
    content = (tmp_path / "clip.mp4").read_bytes()
    (tmp_path / "clip.mp4").write_bytes(content[: len(content) // 2])
    assert "truncated" in Source(tmp_path).skipped["clip.mp4"]


def test_every_page_of_a_stack_is_an_image(tmp_path):
    pages = [Image.fromarray(PIXELS), Image.fromarray(255 - PIXELS)]
    pages[0].save(tmp_path / "stack.tif", save_all=True, append_images=pages[1:])
    assert np.array_equal([image.pixels for image in Source(tmp_path)], pages)


def test_odd_size_and_variable_frame_rate_give_each_frame_once(tmp_path):
    frames = [np.roll(PIXELS, shift, 1)[:47, :33].copy() for shift in range(5)]
    write_video(tmp_path / "clip.mp4", frames, times=[0, 1, 7, 8, 30])
    assert np.array_equal([image.pixels for image in Source(tmp_path)], frames)


@pytest.mark.parametrize("suffix", ["mp4", "gif", "png", "webp", "tif"])
def test_frame_limit_applies_to_every_format(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(decoding, "MAX_FRAMES", 2)
    path = tmp_path / f"clip.{suffix}"
    frames = [np.roll(PIXELS, shift, 1) for shift in range(3)]
    if suffix == "mp4":
        write_video(path, frames)
    else:
        first, *others = map(Image.fromarray, frames)
        first.save(path, save_all=True, append_images=others)
    assert "limit of 2 frames" in Source(tmp_path).skipped[path.name]


def test_input_past_a_limit_gives_one_line_before_the_model_loads(
    run_command, tmp_path, monkeypatch
):
    monkeypatch.setattr(decoding, "MAX_FRAMES", 2)
    write_video(tmp_path / "clip.mp4", [PIXELS] * 3)
    arguments = "--model", tmp_path / "missing", "--out", tmp_path / "out"
    status, _, errors = run_command("segment", tmp_path / "clip.mp4", *arguments)
    (line,) = errors.splitlines()
    assert status == 1
    assert "clip.mp4: it exceeds the limit of 2 frames" in line
    assert not (tmp_path / "out").exists()


def test_pixel_limit_applies_to_images_frames_and_later_pages(tmp_path, monkeypatch):
    write_video(tmp_path / "clip.mp4", [PIXELS])
    small, large = Image.fromarray(PIXELS[:8, :8]), Image.fromarray(PIXELS)
    small.save(tmp_path / "stack.tif", save_all=True, append_images=[large])
    large.save(tmp_path / "a.png")
    monkeypatch.setattr(decoding, "MAX_PIXELS", 100)
    assert Source(tmp_path).skipped == dict.fromkeys(["clip.mp4", "stack.tif"], decoding.TOO_LARGE)
    with pytest.raises(SlotsegError, match="exceeds the limit"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize("thumbnail_index", [0, 1])
def test_tiff_thumbnail_is_not_a_frame(tmp_path, thumbnail_index):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        for page_index in 0, 1:
            stride = 4 if page_index == thumbnail_index else 1
            file.write(PIXELS[::stride, ::stride], subfiletype=int(stride > 1))
    assert np.array_equal(read_single_image(tmp_path), PIXELS)


def test_inaccessible_subdirectory_is_reported_and_the_other_files_are_read(tmp_path, monkeypatch):
    def deny_access(function):
        def call_function(path, *arguments):
            if os.fspath(path).endswith("lost+found"):
                raise PermissionError(13, "Permission denied", path)
            return function(path, *arguments)

        return call_function

    (tmp_path / "lost+found").mkdir()
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    monkeypatch.setattr(os, "scandir", deny_access(os.scandir))
    monkeypatch.setattr(Image, "open", deny_access(Image.open))
    source = Source(tmp_path)
    assert [image.name for image in source] == ["a.png"]
    assert source.skipped == {"lost+found": "Permission denied"}
    with pytest.raises(PermissionError):
        Source(tmp_path / "lost+found")


def test_outputs_of_a_command_inside_the_input_are_not_read(tmp_path):
    output_directory = tmp_path / "out"
    for name in "masks/a.png", "frames/0.png", "user.png":
        (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS).save(output_directory / name)
    write_layout(output_directory, DirectoryLayout("x", ("masks", "frames"), images=("frames",)))
    source = Source(tmp_path)
    assert ([image.name for image in source], source.skipped) == (["out/user.png"], {})
    assert [image.name for image in Source(output_directory)] == ["frames/0.png", "user.png"]
