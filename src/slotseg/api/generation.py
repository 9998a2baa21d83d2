"""Generates synthetic data sets."""

from pathlib import Path

from slotseg.exporters.scenes import ScenesConfig, write_scenes


def scenes(
    out: str | Path,
    *,
    count: int = 200,
    size: int = 256,
    seed: int = 0,
    frames: int | None = None,
    style: str = "shaded",
) -> Path:
    """Writes a synthetic data set with ground-truth masks, attributes and questions.

    Args:
        out: The output directory.
        count: The number of images or clips.
        size: Image width and height in pixels.
        seed: Selects the series of scenes.
        frames: Makes each scene a clip of this length, in which an arm pushes the objects.
        style: "shaded" for multi-part objects, "flat" for three tetrominoes on black, or "turns"
            for clips of a ball that turns left or right at random.

    Returns:
        The output directory.

    Raises:
        SlotsegError: An argument is out of range, or `out` holds other scenes.
    """
    config = ScenesConfig.parse(
        {"count": count, "size": size, "seed": seed, "frames": frames, "style": style}
    )
    directory = Path(out).expanduser()
    write_scenes(config, directory)
    return directory
