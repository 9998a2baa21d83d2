"""From files as users have them to the masks on disk."""

import json
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

import slotseg
from slotseg.synthetic.scenes.render import generate_scene
from tests.helpers.video import write_video

pytestmark = pytest.mark.slow
PALETTE_IMAGE = Image.fromarray(generate_scene(0, 1, 160).image[:120]).quantize()
RGB_IMAGE = PALETTE_IMAGE.convert("RGB")


def read_mask(output_directory, stem):
    return np.array(Image.open(output_directory / f"masks/{stem}.png"))


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in (directory, *directory.rglob("*"))}


def test_every_encoding_in_a_read_only_directory_gets_the_same_masks(tmp_path):
    photos, output_directory = tmp_path / "my photos", tmp_path / "out"
    (photos / "día 2").mkdir(parents=True)
    exif = Image.Exif()
    exif[0x0112] = 6
    rotated = RGB_IMAGE.transpose(Image.Transpose.ROTATE_90)
    RGB_IMAGE.save(photos / "reference.png")
    RGB_IMAGE.save(photos / "día 2/猫.BMP")
    RGB_IMAGE.convert("CMYK").save(photos / "cmyk.TIF")
    RGB_IMAGE.convert("RGBA").save(photos / "rgba.png")
    PALETTE_IMAGE.save(photos / "palette.gif")
    rotated.save(photos / "rotated.webp", exif=exif, lossless=True)
    rotated.save(photos / "phone.JPG", exif=exif, quality=95)
    rotated.save(photos / "iphone.HEIC", exif=exif.tobytes(), quality=95)
    write_video(photos / "video.MOV", [np.array(rotated)], rotation=-90)
    for name in ".DS_Store", "._reference.png", "notes.txt":
        (photos / name).write_text("not an image")
    modification_times = get_modification_times(photos)
    for path in modification_times:
        path.chmod(0o555)
    results = slotseg.segment(photos, output_directory, track=False)
    assert (len(results), list(results.skipped)) == (9, ["notes.txt"])
    assert get_modification_times(photos) == modification_times
    expected = read_mask(output_directory, "reference")
    assert expected.max() >= 3
    for stem in "día 2/猫", "cmyk", "rgba", "palette", "rotated", "video/000000":
        assert np.array_equal(read_mask(output_directory, stem), expected), stem
    for lossy_stem in "phone", "iphone":
        assert np.mean((read_mask(output_directory, lossy_stem) > 0) == (expected > 0)) > 0.95


def test_masks_have_the_size_of_their_image(tmp_path):
    sizes = [(1, 1), (2, 3), (3, 9000), (70_000, 2), (6000, 4000)]
    images = [RGB_IMAGE.resize(size, Image.Resampling.NEAREST) for size in sizes]
    slotseg.segment(images, tmp_path, yolo=True)
    assert [Image.open(path).size for path in sorted(tmp_path.glob("masks/*"))] == sizes
    assert len(list(tmp_path.glob("yolo/images/*/*"))) == len(sizes)


def test_colliding_names_of_any_length_and_normalization_get_separate_masks(tmp_path):
    composed, decomposed = (unicodedata.normalize(form, "é") for form in ("NFC", "NFD"))
    for name in "n" * 251 + ".png", "n" * 251 + ".bmp", f"{composed}.png", f"{decomposed}.bmp":
        RGB_IMAGE.save(tmp_path / name)
    slotseg.segment(tmp_path, tmp_path / "out")
    mask_names = {unicodedata.normalize("NFC", path.name) for path in tmp_path.glob("out/masks/*")}
    assert len(mask_names) == 4


@pytest.mark.parametrize("edited_name", ["masks/a.png", "annotations.json"])
def test_edited_results_are_never_replaced(tmp_path, edited_name):
    RGB_IMAGE.save(tmp_path / "a.png")
    slotseg.segment(tmp_path / "a.png", tmp_path / "first")
    output_directory = shutil.copytree(tmp_path / "first", tmp_path / "copy")
    edited_path = output_directory / edited_name
    original_content = edited_path.read_bytes()
    edited_path.write_bytes(original_content + b" ")
    with pytest.raises(slotseg.SlotsegError, match="was edited after"):
        slotseg.segment(tmp_path / "a.png", output_directory)
    assert edited_path.read_bytes() == original_content + b" "
    edited_path.unlink()
    slotseg.segment(tmp_path / "a.png", output_directory)
    assert edited_path.read_bytes() == original_content


def test_one_object_among_many_empty_images_gives_no_warning():
    blank = Image.new("RGB", (64, 64), "gray")
    results = slotseg.segment([blank, RGB_IMAGE, *[blank] * 48])
    assert results[1].objects
    assert results.warnings == []


def test_annotations_match_windows_and_macos_spellings_of_a_file_name(tmp_path):
    RGB_IMAGE.save(tmp_path / "cafe\u0301.PNG")
    image = {"id": 0, "file_name": "C:\\set\\Caf\u00e9.png", "width": 160, "height": 120}
    square = {"image_id": 0, "segmentation": [[40, 20, 90, 20, 90, 70, 40, 70]]}
    text = json.dumps({"images": [image], "annotations": [square]}, ensure_ascii=False)
    (tmp_path / "instances.json").write_text(text, encoding="utf-16")
    assert slotseg.eval("shipped", tmp_path).images == 1
