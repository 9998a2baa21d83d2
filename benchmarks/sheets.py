"""Image grids for the docs."""

from PIL import Image, ImageDraw

from slotseg.core.drawing import concatenate_vertically

_LABEL_WIDTH = 190


def stack_labelled_rows(rows: list[tuple[str, Image.Image]]) -> Image.Image:
    """Stacks images, with each one's name on its left."""
    labelled_rows = []
    for name, row in rows:
        canvas = Image.new("RGB", (row.width + _LABEL_WIDTH, row.height), "white")
        canvas.paste(row, (_LABEL_WIDTH, 0))
        ImageDraw.Draw(canvas).text((4, row.height // 2), name, "black", anchor="lm", font_size=15)
        labelled_rows.append(canvas)
    return concatenate_vertically(labelled_rows)
