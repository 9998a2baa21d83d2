"""Drives the page of `slotseg review` through Playwright."""

from playwright.sync_api import expect


class MouseDriver:
    """Edits with the mouse alone. Points are pixel indices (x, y)."""

    def __init__(self, page):
        self.page = page

    def get_screen_point(self, point):
        script = """(canvas, [x, y]) => {
          const point = new DOMPoint(x + 0.5, y + 0.5).matrixTransform(canvas.getScreenCTM());
          return [point.x, point.y];
        }"""
        return self.page.locator("#canvas").evaluate(script, list(point))

    def run_command(self, label, key):
        self.page.locator("#viewer button", has_text=label).click()

    def click_at(self, point, with_shift=False):
        if with_shift:
            self.page.keyboard.down("Shift")
        self.page.mouse.click(*self.get_screen_point(point))
        self.page.keyboard.up("Shift")

    def drag_between(self, start, end):
        self.page.mouse.move(*self.get_screen_point(start))
        self.page.mouse.down()
        self.page.mouse.move(*self.get_screen_point(end), steps=3)
        self.page.mouse.up()


class KeyboardDriver:
    """Edits with the keyboard alone. Points are pixel indices (x, y)."""

    def __init__(self, page):
        self.page = page

    def move_cursor(self, point):
        cursor = self.page.locator("#cursor")
        for attribute, target, keys in zip(
            ("cx", "cy"), point, (("Left", "Right"), ("Up", "Down")), strict=True
        ):
            distance = target - int(float(cursor.get_attribute(attribute)))
            self.page.keyboard.down("Shift")
            for _ in range(abs(distance)):
                self.page.keyboard.down(f"Arrow{keys[distance > 0]}")
            self.page.keyboard.up("Shift")

    def run_command(self, label, key):
        self.page.keyboard.press(key)

    def click_at(self, point, with_shift=False):
        self.move_cursor(point)
        self.page.keyboard.press("Shift+Enter" if with_shift else "Enter")

    def drag_between(self, start, end):
        for point in start, end:
            self.move_cursor(point)
            self.page.keyboard.press("Space")


def open_image(page, url, name):
    """Loads the page at `url`, and opens the image `name` in the viewer."""
    page.goto(url)
    expect(page.locator(".image-card").first).to_be_visible()
    page.locator("#search").fill(name)
    for _ in range(2):
        page.keyboard.press("Enter")
    expect(page.locator("#canvas")).to_be_focused()


def read_outline_boxes(page):
    """Returns the sorted boxes of the viewer's masks."""
    script = """paths => paths.map(path => {
      const { x, y, width, height } = path.getBBox();
      return [x, y, width, height];
    })"""
    return sorted(map(tuple, page.locator("#masks path").evaluate_all(script)))


def export_edits(page):
    page.locator("#export").click()
    expect(page.locator("#task")).to_contain_text("Exported")
