"""Whole review workflows in Chromium, with the shipped model and the real commands."""

import re
import shlex
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import slotseg
from slotseg.core.segmentation import compute_box
from tests.helpers.color_squares import read_exported_objects
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.review_page import MouseDriver, open_image, read_outline_boxes
from tests.helpers.settings import build_toy_settings
from tests.helpers.toy_scenes import (
    collect_predicted_names,
    generate_scenes,
    write_coco,
    write_examples,
    write_images,
)

TRAINING_TIMEOUT_MS = 900_000
pytestmark = pytest.mark.slow


def list_tutorial_commands():
    text = (REPOSITORY_ROOT / "docs/finetuning.md").read_text("utf-8")
    return [shlex.split(line) for line in re.findall(r"^slotseg (.*)$", text, re.MULTILINE)]


def reject_first_object(page, class_name):
    """Rejects an object of `class_name` by keyboard, saves the review, and returns its image."""
    page.locator("#class-filter").select_option(label=class_name)
    card = page.locator(".image-card").first
    card.locator(".crops button:not(.excluded)").first.press("Space")
    with page.expect_download() as download:
        page.keyboard.press("s")
    download.value.save_as("review.json")
    return card.get_attribute("data-name")


def count_exported_objects(directory):
    objects = read_exported_objects(Path(directory))
    return Counter({name: len(image_objects) for name, image_objects in objects.items()})


@contextmanager
def run_server(directory):
    """Yields the URL of `slotseg review` in a subprocess, which is killed afterwards."""
    command = [sys.executable, "-m", "slotseg", "review", directory, "--port=0", "--minutes=0.02"]
    log_path = directory.parent / "server.log"
    with log_path.open("w") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (match := re.search(r"http://127\.0\.0\.1:\d+/", log_path.read_text())):
                with pytest.raises(subprocess.TimeoutExpired):
                    process.wait(0.2)
            yield match[0]
        finally:
            process.kill()


def test_the_tutorial_and_a_second_review(page, run_command, tmp_path, monkeypatch):
    def run_successfully(*arguments):
        status, _, errors = run_command(*arguments)
        assert status == 0, errors

    categories = ["duck", "car", "truck", "teapot"]
    scenes = generate_scenes(categories, 8)
    monkeypatch.chdir(tmp_path)
    write_images(Path("photos"), scenes)
    first_command, *later_commands = list_tutorial_commands()
    run_successfully(*first_command)
    results = slotseg.segment("photos", "found")
    cluster_names = collect_predicted_names(scenes, results)
    (duck,), (car,), (truck,), (teapot,) = (cluster_names[category] for category in categories)

    page.goto((tmp_path / "found/report.html").as_uri())
    expect(page.locator(".image-card")).to_have_count(8)
    states = page.locator(".image-card .state").all_text_contents()
    assert states == sorted(states)
    page.get_by_label(f"Name of {duck}", exact=True).fill("duck")
    page.get_by_label(f"Name of {car}", exact=True).fill("véhicule")
    page.get_by_label(f"Merge {truck} into").select_option(label="véhicule")
    page.get_by_label(f"Merge {truck}", exact=True).press("Enter")
    page.get_by_label(f"Drop {teapot}", exact=True).press("Space")
    expected_counts = Counter(
        result.name for result in results for segment in result.objects if segment.name != teapot
    )
    expected_counts[reject_first_object(page, "duck")] -= 1

    write_examples(Path("examples"), scenes[:2], {"duck": "duck"})
    write_coco(Path("labelled"), scenes[:1], {"duck": "duck"})
    one_step = "--set=train.steps=1", "--set=train.batch_size=1", "--set=minutes=null"
    for arguments in later_commands:
        run_successfully(*arguments, *(one_step if arguments[0] == "finetune" else ()))
    assert count_exported_objects("dataset") == expected_counts
    new_scenes = generate_scenes(categories, 3, seed=1)
    new_results = slotseg.load("named")([scene.image for scene in new_scenes])
    assert collect_predicted_names(new_scenes, new_results) == {
        "duck": {"duck"},
        "car": {"véhicule"},
        "truck": {"véhicule"},
        "teapot": {None},
    }
    assert "--model" in run_command("finetune", "review.json", "--out=other", "--model=named")[2]

    # The second review rejects an object that the first one kept.
    page.goto((tmp_path / "dataset/report.html").as_uri())
    expected_counts[reject_first_object(page, "véhicule")] -= 1
    _, *arguments = shlex.split(page.locator("#finetune-command").text_content())
    run_successfully(*arguments)
    run_successfully("segment", "photos", "--model", arguments[-1], "--out", "final")
    assert count_exported_objects("final") == expected_counts


def test_corrections_survive_a_kill_and_retraining(page, tmp_path):
    # The clicked object is a car, since a click on a duck can also mean its body alone.
    scenes = generate_scenes(["car", "teapot"], 2)
    out = tmp_path / "out"
    result = slotseg.segment(write_images(tmp_path / "photos", scenes), out, yolo=True)[0]
    true_mask = scenes[0].mask == 1
    rows, columns = np.nonzero(true_mask)
    center = int(np.median(columns)), int(np.median(rows))
    driver = MouseDriver(page)
    message = page.locator("#viewer .message")

    with run_server(out) as url:
        open_image(page, url, "0.png")
        driver.click_at(center)
        driver.run_command("Delete", "Delete")
        expect(message).to_have_text("Deleted 1 object.")

    with run_server(out) as url:
        open_image(page, url, "0.png")
        expect(page.locator("#masks path")).to_have_count(len(result.objects) - 1)
        driver.run_command("Add", "a")
        driver.click_at(center)
        expect(message).to_contain_text("Added object", timeout=TRAINING_TIMEOUT_MS)
        driver.run_command("Class", "c")
        page.keyboard.type("car\n")
        driver.run_command("Done", "d")
        expect(message).to_have_text("Marked as done.")
        corrected_boxes = read_outline_boxes(page)
        driver.run_command("Close", "Escape")
        page.locator("#retrain").click()
        expect(page.locator("#task progress")).to_be_visible()
        expect(page.locator("#task progress")).to_be_hidden(timeout=TRAINING_TIMEOUT_MS)
        assert "retrained-1 on 1 image" in page.locator("#task").text_content()

    objects = read_exported_objects(out)["0.png"]
    assert sorted(box for _, box in objects) == corrected_boxes
    assert [name for name, _ in objects].count("car") == 1
    (label_file,) = (out / "yolo/labels").rglob("0.txt")
    assert len(label_file.read_text().splitlines()) == len(objects)
    labels = np.asarray(Image.open(out / "masks/0.png"))
    added_mask = labels == labels[center[::-1]]
    assert np.array_equal(added_mask, slotseg.load()(scenes[0].image, points=[center]).labels > 0)
    assert (added_mask & true_mask).sum() / (added_mask | true_mask).sum() > 0.7
    retrained_model = slotseg.load(out / "retrained-1")
    assert "car" in retrained_model.names
    unedited_labels = np.asarray(Image.open(out / "masks/1.png"))
    assert np.array_equal(unedited_labels, retrained_model(scenes[1].image).labels)
    assert "model <b>retrained-1</b>" in (out / "report.html").read_text("utf-8")


def test_one_boxed_object_restores_the_others_of_its_class(page, tmp_path):
    (scene,) = generate_scenes(["car", "duck"], 1)
    out = tmp_path / "out"
    slotseg.segment(write_images(tmp_path / "photos", [scene]), out)
    car_boxes = [compute_box(scene.mask == label) for label in (1, 3)]
    left, top, width, height = car_boxes[0]
    driver = MouseDriver(page)
    message = page.locator("#viewer .message")
    with run_server(out) as url:
        open_image(page, url, "0.png")
        driver.run_command("Invert", "i")
        driver.run_command("Delete", "Delete")
        expect(page.locator("#masks path")).to_have_count(0)
        driver.run_command("Add", "a")
        driver.drag_between((left, top), (left + width - 1, top + height - 1))
        expect(message).to_have_text("Added object #1.")
        driver.run_command("Find similar", "f")
        expect(message).to_contain_text("Added 1 similar object")
        assert np.abs(np.subtract(read_outline_boxes(page), sorted(car_boxes))).max() <= 4


def test_the_comparison_of_trained_runs_renders(page, clips, tmp_path):
    names = ["<i>first", "実験"]
    for steps, name in enumerate(names, 2):
        settings = build_toy_settings("quick-video") | {"train.steps": steps, "lpips": None}
        slotseg.train("quick-video", clips, tmp_path / name, settings=settings)
    path = slotseg.report(*(tmp_path / name for name in names), out=tmp_path / "page.html")
    page.goto(path.as_uri())
    expect(page.locator("td:first-child")).to_have_text(names)
    headings = page.locator("h2").all_text_contents()
    assert headings[:2] == ["Future frames", "Scores by prediction horizon"]
    assert headings[-2:] == [f"Training of {name}" for name in names]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
