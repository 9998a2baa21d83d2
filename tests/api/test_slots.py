"""`Model.encode` and `Model.decode`, on the packaged slot model."""

import numpy as np
import pytest
import torch
from PIL import Image

import slotseg
from slotseg import SlotsegError
from slotseg.synthetic.scenes.render import generate_scene


@pytest.fixture(scope="module")
def model():
    return slotseg.load("slots-scenes", device="cpu")


@pytest.fixture(scope="module")
def pixels(model):
    size = model.module.input_size
    return np.stack([generate_scene(11, index, size).image for index in range(2)])


def test_every_input_type_and_batch_size_gives_the_same_slots(model, pixels):
    tensor = torch.from_numpy(pixels).permute(0, 3, 1, 2)
    expected = model.encode(tensor).vectors
    for images in tensor / 255, pixels, [Image.fromarray(image) for image in pixels]:
        torch.testing.assert_close(model.encode(images).vectors, expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(model.encode(tensor[1]).vectors, expected[1:], atol=1e-3, rtol=0)


def test_decoding_gives_the_images_of_compose_and_the_masks_of_segment(model, pixels):
    decoded = model.decode(model.encode(pixels[:1]))
    (composed,) = slotseg.compose("slots-scenes", pixels[0], count=1, device="cpu")
    assert decoded.images.dtype == torch.uint8
    assert np.abs(decoded.images[0].permute(1, 2, 0).numpy().astype(int) - composed).max() <= 1
    torch.testing.assert_close(decoded.masks.sum(1), torch.ones(1, *pixels.shape[1:3]))
    unrefined_model = slotseg.load("slots-scenes", device="cpu", settings={"always_refine": False})
    slot_map, labels = decoded.masks[0].argmax(0).numpy(), unrefined_model(pixels[0]).labels
    label_pairs = np.unique(np.stack([slot_map.ravel(), labels.ravel()]), axis=1)
    assert label_pairs.shape[1] == len(np.unique(labels)) == len(np.unique(slot_map))


def test_gradients_reach_the_images_and_the_weights(model, pixels):
    images = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255).requires_grad_()
    decoded = model.decode(model.encode(images))
    weights = list(model.module.parameters())
    loss = decoded.pixels.square().mean() + decoded.masks.square().mean()
    assert all(gradient.any() for gradient in torch.autograd.grad(loss, [images, *weights]))


def test_select_gathers_vectors_attention_and_poses(model, pixels):
    slots = model.encode(pixels)
    selected = slots.select([[1, 0]], [[4, 2]])
    for actual, source in zip(
        (selected.vectors, selected.attention, *selected.pose),
        (slots.vectors, slots.attention, *slots.pose),
        strict=True,
    ):
        assert torch.equal(actual[0], torch.stack([source[1, 4], source[0, 2]]))
    assert model.decode(selected).masks.shape[:2] == (1, 2)


def test_errors_name_the_argument_and_its_value(model, pixels):
    slots = model.encode(pixels)
    for call, message in (
        (lambda: model.encode(torch.zeros(2, 8, 8, 3)), r"images has shape \(2, 8, 8, 3\)"),
        (lambda: model.encode(torch.full((1, 3, 8, 8), 200.0)), "images runs from 200 to 200"),
        (lambda: model.encode(torch.zeros(1, 3, 8, 8).long()), "images has dtype torch.int64"),
        (lambda: model.decode(torch.zeros(2, 11, 5)), r"slots.vectors has shape \(2, 11, 5\)"),
        (lambda: model.decode(slots.vectors), "slots.pose is None"),
        (lambda: model.decode(slots._replace(vectors=slots.vectors[:, :3])), "slots.pose.centers"),
        (lambda: model.decode("slots"), "slots is a str"),
    ):
        with pytest.raises(SlotsegError, match=message):
            call()


@pytest.mark.slow
def test_the_instance_model_has_no_slots_to_encode(pixels):
    with pytest.raises(SlotsegError, match="model='shipped' is no slot model"):
        slotseg.load().encode(pixels)
