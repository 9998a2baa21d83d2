"""report.html in Chromium."""

from collections import Counter

import pytest
from playwright.sync_api import expect

from slotseg.reporting.review_file import read_review
from tests.helpers.blobs import write_blobs
from tests.helpers.color_squares import write_squares

MARKUP = "</script><img src=x onerror=alert(1)>"
pytestmark = pytest.mark.slow


@pytest.fixture
def report_url(square_results):
    return (square_results.folder / "report.html").as_uri()


def get_control(page, label):
    return page.get_by_label(label, exact=True)


def merge_class(page, source, target_label):
    get_control(page, f"Merge {source} into").select_option(label=target_label)
    get_control(page, f"Merge {source}").click()


def get_outline(page, image_name, object_id):
    card = page.locator(f".image-card[data-name='{image_name}']")
    card.scroll_into_view_if_needed()
    return card.locator(f"path[data-id='{object_id}']")


def count_saved_examples(page, directory):
    """Saves the review, and returns the number of examples that `finetune` gets for each name."""
    with page.expect_download() as download:
        page.locator("#save").click()
    download.value.save_as(directory / "review.json")
    expect(page.locator(".toolbar .message")).to_contain_text("Saved review.json")
    return Counter(read_review(directory / "review.json").examples.names)


def test_a_large_job_gives_a_small_page_that_fits_a_phone(page, segment, tmp_path):
    images = write_blobs(tmp_path / "in", range(120))
    markup = MARKUP.removeprefix("</script>")
    (images / "0.png").rename(images / f"0{markup}{'long' * 40}.png")
    for index in range(250):
        (images / f"{markup}{index}.txt").touch()
    report_path = segment(images, tmp_path / "out").folder / "report.html"
    assert report_path.stat().st_size < 500_000
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(report_path.as_uri())
    page.locator("#search").fill("onerror")
    expect(page.locator(".image-card .open")).to_have_text(f"0{markup}{'long' * 40}.png")
    expect(page.locator(".image-card path")).to_have_count(3)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("td", has_text=markup).count() == 200
    assert page.locator("#save").is_hidden()
    assert requested_urls == [report_path.as_uri()]


def test_a_review_outlives_added_images_and_a_second_tab(page, report_url, segment, tmp_path):
    second_tab = page.context.new_page()
    for tab in page, second_tab:
        tab.goto(report_url)
    get_control(page, "Name of kind-1").fill(MARKUP)
    get_outline(page, "2.png", 2).click()
    get_control(second_tab, "Name of kind-2").fill("lime")
    expect(get_control(second_tab, "Name of kind-1")).to_have_value(MARKUP)
    expect(get_control(page, "Name of kind-2")).to_have_value("lime")

    write_squares(tmp_path / "images/0-added.png", ["green", "red"])
    segment(tmp_path / "images", tmp_path / "out")
    page.reload()
    expect(page.locator("#status")).to_have_text("Keeps 22 of 23 objects")
    expect(get_outline(page, "2.png", 2)).to_contain_class("rejected")
    assert count_saved_examples(page, tmp_path) == {MARKUP: 12, "lime": 7, "kind-3": 3, None: 1}


def test_merges_and_names_hold_through_renaming_chaining_and_dropping(page, report_url, tmp_path):
    page.goto(report_url)
    merge_class(page, "kind-2", "kind-1")
    get_control(page, "Name of kind-1").fill("fruit")
    assert count_saved_examples(page, tmp_path) == {"fruit": 18, "kind-3": 3}

    get_control(page, "Drop kind-1").check()
    page.reload()
    expect(get_control(page, "Name of kind-1")).to_have_value("fruit")
    assert count_saved_examples(page, tmp_path) == {None: 18, "kind-3": 3}

    get_control(page, "Drop kind-1").uncheck()
    merge_class(page, "kind-1", "kind-3")
    get_control(page, "Name of kind-3").fill("thing")
    assert count_saved_examples(page, tmp_path) == {"thing": 21}
    get_control(page, "Unmerge kind-1").click()
    assert count_saved_examples(page, tmp_path) == {"fruit": 18, "thing": 3}


def test_counts_equal_the_examples_that_finetune_gets(page, report_url, tmp_path):
    page.goto(report_url)
    for object_id in 1, 3, 4:
        get_outline(page, "0.png", object_id).click()
    get_control(page, "Drop kind-2").check()
    expect(page.locator("#status")).to_have_text("Keeps 13 of 21 objects")
    expect(page.locator(".class-card .count")).to_have_text(["11 objects", "dropped", "2 objects"])
    assert count_saved_examples(page, tmp_path) == {"kind-1": 11, "kind-3": 2, None: 8}

    page.locator("#state-filter").select_option("edited")
    expect(page.locator(".image-card path:not(.excluded)")).to_have_count(3)
    page.locator("#confidence").press("End")
    expect(page.locator("#status")).to_have_text("Keeps 0 of 21 objects")


def test_search_keyboard_and_undo_give_feedback(page, report_url):
    page.goto(report_url)
    page.locator("#search").fill(" 3.PNG ")
    expect(page.locator("#match-count")).to_have_text("1 of 6 images")
    page.keyboard.press("Enter")
    expect(page.locator(".image-card")).to_be_focused()
    expect(page.locator(".image-card .crops button")).to_have_count(3)
    for key in "Tab", "Tab", "Space":
        page.keyboard.press(key)
    expect(page.locator(".toolbar .message")).to_have_text("Rejected object #1.")
    page.keyboard.press("z")
    expect(page.locator("#status")).to_have_text("Keeps 21 of 21 objects")

    page.locator(".open").click()
    expect(page.locator("#canvas")).to_be_focused()
    for key in "n", "n", "Delete":
        page.keyboard.press(key)
    expect(page.locator("#canvas .rejected")).to_have_attribute("data-id", "2")
    page.keyboard.press("Escape")
    page.locator("#search").fill("absent")
    expect(page.locator("#no-match")).to_be_visible()
