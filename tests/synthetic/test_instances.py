"""Synthetic instance images and their label maps."""

import numpy as np
import pytest
from PIL import Image

from slotseg.synthetic.instances.clutter import generate_assemblies
from slotseg.synthetic.instances.defocused import generate_defocused_instances
from slotseg.synthetic.instances.render import composite_instances, generate_instances
from slotseg.synthetic.instances.shapes import rasterize_outline, sample_shape_family
from slotseg.synthetic.instances.sprites import Sprite
from slotseg.synthetic.instances.terrain import generate_terrain_instances
from slotseg.synthetic.instances.translucent import generate_translucent_crowd


def test_instance_counts_range_from_zero_to_hundreds():
    samples = [generate_instances(np.random.default_rng(seed), 112) for seed in range(80)]
    counts = [len(np.unique(labels[labels > 0])) for _, labels in samples]
    assert min(counts) == 0
    assert max(counts) > 150
    for pixels, labels in samples:
        assert (pixels.shape, labels.shape) == ((112, 112, 3), (112, 112))


def test_the_seed_determines_the_image():
    first, repeated, other = (
        generate_instances(np.random.default_rng(seed), 112)[0] for seed in (7, 7, 8)
    )
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("seed", range(12))
def test_labels_match_the_rendered_pixels(seed):
    rng = np.random.default_rng(seed)
    mask = rasterize_outline(sample_shape_family(rng)(rng), 64)
    sprite = Sprite(Image.new("RGB", (64, 64), "white"), mask)
    image = Image.new("RGB", (200, 100))
    labels = Image.new("I", (200, 100))
    layout = [(50 + 50j, 15), (150 + 50j, 15)]
    composite_instances(rng, image, labels, [sprite], layout, is_upright=False, is_flat=True)
    foreground = np.asarray(image)[..., 0] > 127
    labels = np.asarray(labels)
    assert (foreground != (labels > 0)).sum() < 0.03 * foreground.sum()
    assert (labels[:, :100].max(), labels[:, 100:].max()) == (1, 2)


def sample_gray_texture(size, rng):
    return Image.new("RGB", (size, size), "gray")


@pytest.mark.slow
@pytest.mark.parametrize(
    "generate",
    [
        lambda rng: generate_terrain_instances(rng, 112, sample_gray_texture),
        lambda rng: generate_translucent_crowd(rng, 112),
        lambda rng: generate_assemblies(rng, 112, sample_gray_texture, None),
        lambda rng: generate_defocused_instances(rng, 112),
    ],
    ids=["terrain", "translucent", "assemblies", "defocused"],
)
def test_hard_images_have_their_edges_on_the_label_boundaries(generate):
    aligned_count = 0
    for seed in range(20):
        pixels, labels = generate(np.random.default_rng(seed))
        assert (pixels.shape, pixels.dtype, labels.shape) == ((112, 112, 3), np.uint8, (112, 112))
        edges = np.abs(np.diff(pixels.astype(int), axis=1)).sum(2)
        is_boundary = np.diff(labels, axis=1) != 0
        aligned_count += edges[is_boundary].sum() > edges[np.roll(is_boundary, 4, 1)].sum()
    assert aligned_count >= 18
    assert np.array_equal(generate(np.random.default_rng(seed))[0], pixels)
