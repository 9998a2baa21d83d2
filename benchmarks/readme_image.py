"""Draws the README's figure: the last frame of each panel of `slotseg demo`.

python benchmarks/readme_image.py docs/images/demo.jpg
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from slotseg.api.demonstration import build_demo_sections
from slotseg.core.drawing import concatenate_horizontally, concatenate_vertically
from slotseg.reporting.demo_page import Panel

PANEL_SIZE = 200
CAPTION_HEIGHT = 22
ROW_WIDTH = 6
# The indices of the shown panels, by section.
SHOWN_PANELS = {"Objects": (0, 1, 2, 3), "Tracks": (2, 3), "Slots": (1, 2, 3), "Futures": (0, 1, 2)}


def draw_panel(title: str, panel: Panel) -> np.ndarray:
    """Returns the centre square of the panel's last frame, above its caption."""
    canvas = Image.new("RGB", (PANEL_SIZE, PANEL_SIZE + CAPTION_HEIGHT), "white")
    canvas.paste(ImageOps.fit(Image.fromarray(panel.frames[-1]), (PANEL_SIZE, PANEL_SIZE)))
    caption = panel.caption if title == "Objects" else f"{title}: {panel.caption.lower()}"
    ImageDraw.Draw(canvas).text((2, PANEL_SIZE + 3), caption, "black", font_size=12)
    return np.asarray(canvas)


def main() -> None:
    """Writes the figure."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    panels = [
        draw_panel(section.title, section.panels[index])
        for section in build_demo_sections()
        for index in SHOWN_PANELS[section.title]
    ]
    rows = [panels[:ROW_WIDTH], panels[ROW_WIDTH:]]
    concatenate_vertically(list(map(concatenate_horizontally, rows))).save(output, quality=88)


if __name__ == "__main__":
    main()
