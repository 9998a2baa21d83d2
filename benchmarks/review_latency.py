"""The latency of `slotseg review` in Chromium: to open the page, an image, and to add an object.

python benchmarks/review_latency.py RESULTS

RESULTS is an output directory of `segment`. The benchmark undoes the edits that it makes.
"""

import argparse
import random
import re
import shutil
import subprocess
import sys
import time
from statistics import median

from playwright.sync_api import expect, sync_playwright

TRIAL_COUNT = 5
CLICK_COUNT = 20


def measure_seconds(action, locator):
    """Returns the seconds from the start of `action` until `locator` is visible."""
    start = time.perf_counter()
    action()
    locator.wait_for()
    return time.perf_counter() - start


def measure_clicks(page):
    """Returns the seconds of each click with the Add tool, at seeded random positions."""
    page.keyboard.press("a")
    bounds = page.locator("#pixels").bounding_box()
    rng = random.Random(0)
    durations = []
    for _ in range(1 + CLICK_COUNT):
        x = bounds["x"] + rng.uniform(0.02, 0.98) * bounds["width"]
        y = bounds["y"] + rng.uniform(0.02, 0.98) * bounds["height"]
        page.mouse.move(x, y)
        start = time.perf_counter()
        with page.expect_response(re.compile("/edits$")) as response:
            page.mouse.click(x, y)
        durations.append(time.perf_counter() - start)
        if not response.value.ok:
            sys.exit(response.value.json()["error"])
        page.keyboard.press("z")
        expect(page.locator("#viewer .message")).to_have_text("Undone.")
    return durations


def print_latencies(page, url):
    """Prints the latencies of the server at `url`."""
    first_preview = page.locator(".image-card image").first
    durations = [measure_seconds(lambda: page.goto(url), first_preview) for _ in range(TRIAL_COUNT)]
    print(f"{page.locator('#match-count').text_content()}")
    print(
        f"Page with its first preview: first {durations[0]:.2f} s, median {median(durations):.2f} s"
    )
    seconds = measure_seconds(page.locator(".open").first.click, page.locator("#masks path").first)
    print(f"Viewer: {seconds:.2f} s")
    if not page.locator("body.promptable").count():
        print("These results are not from an instance model, so no click is timed.")
        return
    first_click, *later_clicks = measure_clicks(page)
    print(
        f"Add by click: first {first_click:.2f} s, then at other positions median "
        f"{median(later_clicks):.2f} s, maximum {max(later_clicks):.2f} s"
    )


def main():
    """Starts the server and the browser."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results")
    command = [sys.executable, "-m", "slotseg", "review", parser.parse_args().results, "--port=0"]
    start = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = server.stderr.readline()
            match = re.search(r"http://\S+", line) or sys.exit(line)
            print(f"Server start: {time.perf_counter() - start:.1f} s")
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
                print_latencies(
                    browser.new_page(viewport={"width": 1280, "height": 1200}), match[0]
                )
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
