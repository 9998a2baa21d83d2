"""A small photo-like image for tests of file formats."""

from slotseg.synthetic.scenes.render import generate_scene


def draw_test_image():
    """Returns uint8 RGB of shape (48, 64, 3)."""
    return generate_scene(0, 0, 64).image[:48].copy()
