"""The page of `slotseg review` in Chromium."""

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.helpers.color_squares import read_exported_objects, write_squares
from tests.helpers.review_page import (
    KeyboardDriver,
    MouseDriver,
    export_edits,
    open_image,
    read_outline_boxes,
)

MARKUP = "<img src=x onerror=alert(1)>"
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("driver_class", [MouseDriver, KeyboardDriver])
def test_each_edit_reaches_the_exports(driver_class, page, server_url, segment, tmp_path):
    write_squares(tmp_path / "images/0.png", ["red", "dim", "dim", "dim"])
    out = segment(tmp_path / "images", tmp_path / "out").folder
    open_image(page, server_url, "0.png")
    driver = driver_class(page)
    red, first, second, third = (
        (5, 10, 20, 20),
        (33, 10, 18, 18),
        (61, 10, 16, 16),
        (89, 10, 14, 14),
    )

    def assert_boxes(message, *expected_boxes):
        expect(page.locator("#viewer .message")).to_contain_text(message)
        assert read_outline_boxes(page) == sorted(expected_boxes)

    driver.run_command("Add", "a")
    driver.click_at((40, 20))
    assert_boxes("Added object #2", red, first)
    driver.drag_between((60, 9), (78, 27))
    assert_boxes("Added object #3", red, first, second)
    driver.run_command("Find similar", "f")
    assert_boxes("Added 1 similar object", red, first, second, third)
    driver.run_command("Find similar", "f")
    assert_boxes("Added 0 similar objects, and selected 3", red, first, second, third)
    driver.run_command("Invert", "i")
    driver.run_command("Delete", "Delete")
    assert_boxes("Deleted 1 object", first, second, third)
    driver.run_command("Undo", "z")
    assert_boxes("Undone", red, first, second, third)

    driver.run_command("Select", "v")
    driver.click_at((40, 20))
    driver.click_at((70, 20), with_shift=True)
    driver.run_command("Merge", "m")
    merged = 33, 10, 44, 18
    assert_boxes("Merged 2 objects", red, merged, third)

    driver.run_command("Split", "x")
    driver.drag_between((15, 5), (15, 35))
    expect(page.locator("#viewer .message")).to_contain_text("Split into 2 objects")
    halves = read_outline_boxes(page)[:2]
    assert [box[2] for box in halves] in ([10, 10], [11, 9], [9, 11])
    driver.run_command("Delete", "Delete")
    assert_boxes("Deleted 2 objects", merged, third)
    driver.run_command("Undo", "z")
    assert_boxes("Undone", *halves, merged, third)

    driver.run_command("Brush", "b")
    driver.drag_between((20, 48), (60, 48))
    expect(page.locator("#viewer .message")).to_contain_text("Added object")
    driver.run_command("Erase", "e")
    driver.drag_between((62, 40), (62, 57))
    expect(page.locator("#viewer .message")).to_contain_text("Erased from 1 object")
    (stroke,) = (box for box in read_outline_boxes(page) if box[1] > 40)
    assert stroke == pytest.approx((16, 44, 42, 8), abs=1)
    driver.run_command("Class", "c")
    page.keyboard.type(MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator("#viewer .message")).to_have_text(f"Assigned 1 object to {MARKUP}.")

    driver.run_command("Close", "Escape")
    export_edits(page)
    expected = [("kind-1", box) for box in (*halves, merged, third)] + [(MARKUP, stroke)]
    assert sorted(read_exported_objects(out)["0.png"]) == sorted(expected)
    (label_file,) = (out / "yolo/labels").rglob("0.txt")
    assert [line[0] for line in label_file.read_text().splitlines()] == list("00003")


def test_previews_are_updated_only_after_the_viewer_closes(page, server_url):
    open_image(page, server_url, "0.png")
    page.wait_for_load_state("networkidle")
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    for key in "n", "Delete":
        page.keyboard.press(key)
    expect(page.locator("#viewer .message")).to_contain_text("Deleted 1 object")
    assert not [url for url in urls if url.endswith("/preview")]
    remaining_count = page.locator("#masks path").count()
    page.keyboard.press("Escape")
    expect(page.locator('.image-card[data-name="0.png"] svg path')).to_have_count(remaining_count)


def test_a_second_tab_follows_the_first(page, server_url):
    second_tab = page.context.new_page()
    for tab in page, second_tab:
        open_image(tab, server_url, "0.png")
    for key in "n", "Delete", "d":
        page.keyboard.press(key)
    expect(second_tab.locator("[data-command=toggleDone]")).to_have_attribute(
        "aria-pressed", "true"
    )
    expect(second_tab.locator("#masks path")).to_have_count(3)

    for tab, class_name, name in (page, "kind-1", "cherry"), (second_tab, "kind-2", "lime"):
        tab.keyboard.press("Escape")
        tab.get_by_label(f"Name of {class_name}").fill(name)
    for tab in page, second_tab:
        options = tab.locator("#class-filter option")
        expect(options).to_have_text(["All classes", "cherry", "lime", "kind-3"])
        expect(tab.locator("#retrain")).to_have_text("Retrain on 1 done image")


def test_every_image_and_object_is_reachable_with_exact_masks(page, server_url, segment, tmp_path):
    for index in range(99):
        write_squares(tmp_path / f"images/more-{index}.png", ["red"])
    crowd = np.zeros((600, 1500), bool)
    crowd[5:245, 5:585] = np.kron(np.ones((12, 29), bool), np.pad(np.tri(12, dtype=bool), 4))
    Image.fromarray(crowd).save(tmp_path / "images/z-crowd.png")
    results = segment(tmp_path / "images", tmp_path / "out")
    page.goto(server_url)
    expect(page.locator("#match-count")).to_have_text("106 of 106 images")
    names = []
    for page_number in range(1, 6):
        expect(page.locator("#page-number")).to_have_text(f"Page {page_number} of 5")
        names += page.locator(".image-card .open").all_text_contents()
        page.locator("#next-page").dispatch_event("click" if page_number < 5 else "focus")
    assert sorted(names) == sorted(result.name for result in results)

    open_image(page, server_url, "z-crowd.png")
    expect(page.locator("#masks path")).to_have_count(348)
    expect(page.locator("#pixels")).to_have_attribute("width", "1500")
    drawn_pixels = page.evaluate(
        """() => {
          const context = new OffscreenCanvas(1500, 600).getContext("2d");
          for (const path of document.querySelectorAll("#masks path")) {
            context.fill(new Path2D(path.getAttribute("d")), "evenodd");
          }
          const { data } = context.getImageData(0, 0, 1500, 600);
          return [...Array(1500 * 600).keys()].filter(index => data[4 * index + 3]).join();
        }"""
    )
    assert drawn_pixels == ",".join(map(str, np.flatnonzero(crowd)))

    driver = MouseDriver(page)
    fitted_position = driver.get_screen_point((100, 100))
    page.mouse.move(*fitted_position)
    page.mouse.wheel(0, -800)
    expect(page.locator("#canvas")).to_contain_class("magnified")
    assert driver.get_screen_point((100, 100)) == pytest.approx(fitted_position, abs=10)
    target_position = driver.get_screen_point((110, 120))
    driver.drag_between((100, 100), (110, 120))
    assert driver.get_screen_point((100, 100)) == pytest.approx(target_position, abs=2)
    page.keyboard.press("h")
    expect(page.locator("#masks path").first).to_have_css("opacity", "0")
