"""`slotseg.nn`, against the papers' equations written out plainly."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.ndimage import map_coordinates
from sklearn.metrics import adjusted_rand_score

from slotseg import SlotsegError, nn


@pytest.fixture(autouse=True)
def fix_random_seed():
    torch.manual_seed(0)


def build_two_region_features(batch=1):
    """Features that are orthogonal between the left and the right of a 32 x 32 grid."""
    return F.one_hot(torch.arange(32) // 16, 8).float().expand(batch, 32, 32, 8)


@pytest.mark.parametrize("kind", ["bo-qsa", "gaussian"])
def test_slot_attention_is_the_published_algorithm(kind):
    module, features = nn.SlotAttention(6, 3, 8, kind=kind).eval(), torch.randn(1, 20, 6)
    grouping, update = module.grouping, module.grouping.update
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    inputs, starts = [], []
    grouping.key_and_value.register_forward_hook(lambda *call: inputs.append(call[2]))
    update.query.register_forward_pre_hook(lambda _, args: starts.append(args[0]))
    actual = module(features)
    (keys, values), slots = inputs[0][0, 0].chunk(2, 1), starts[0][0]
    for _ in range(3):
        attention = (keys @ update.query(slots).T / 8**0.5).softmax(1)
        slots = update.gru((attention / attention.sum(0)).T @ values, slots)
        slots = slots + update.mlp(slots)
    torch.testing.assert_close(actual.attention[0], attention.T, atol=1e-4, rtol=0)
    torch.testing.assert_close(actual.vectors[0], slots, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["bo-qsa", "gaussian", "invariant"])
def test_a_set_has_no_order(kind):
    module, features = nn.SlotAttention(6, kind=kind).eval(), torch.randn(2, 20, 6)
    order = torch.randperm(20)
    first, second = module(features), module(features[:, order])
    torch.testing.assert_close(second.vectors, first.vectors, atol=1e-4, rtol=0)
    torch.testing.assert_close(second.attention, first.attention[..., order], atol=1e-4, rtol=0)


def interpolate_unit_vectors(maps, positions):
    """Samples `maps` (channels, height, width) at `positions` (2, count), in [0, 1] as (y, x)."""
    coordinates = positions * np.array(maps.shape[1:])[:, None] - 0.5
    vectors = np.stack([map_coordinates(m, coordinates, order=1, mode="nearest") for m in maps])
    return vectors / np.linalg.norm(vectors, axis=0)


def test_the_prior_loss_is_equation_six_at_continuous_positions():
    features = F.normalize(torch.randn(1, 2, 3, 4), dim=-1)
    masks = (3 * torch.randn(1, 3, 4, 6)).softmax(1)
    first, second = np.random.default_rng(0).random((2, 2, 100_000))
    scores, similarities = (
        (interpolate_unit_vectors(maps, first) * interpolate_unit_vectors(maps, second)).sum(0)
        for maps in (features[0].permute(2, 0, 1).numpy(), masks[0].numpy())
    )
    expected = np.mean(np.clip(10 * (scores - 0.6), -1, 1) * (1 - similarities))
    loss = nn.PredictivePriorLoss(None, threshold=0.6, pairs=4096)
    actual = loss(masks.expand(16, -1, -1, -1), features.expand(16, -1, -1, -1))
    assert actual.item() == pytest.approx(expected, abs=0.005)
    assert abs(expected) > 0.1


@pytest.mark.slow
def test_the_components_together_learn_to_separate_two_regions():
    features, predictor = (
        build_two_region_features(4),
        nn.FeaturePredictor(8, hidden=16, layers=2, weighted=False),
    )
    grouping, prior = nn.SlotAttention(8, slots=2, width=16), nn.PredictivePriorLoss(None, pairs=64)
    optimizer = torch.optim.Adam([*predictor.parameters(), *grouping.parameters()], 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        (predictor.loss(features) + prior(grouping(features).attention, features)).backward()
        optimizer.step()
    labels = grouping(features).attention[0].argmax(0)
    assert adjusted_rand_score(labels.flatten(), features[0].argmax(2).flatten()) == 1
    positions = torch.tensor([[-0.75, 0.25], [0.75, 0.25]])
    assert predictor(features[0, 0, 0], positions).argmax(1).tolist() == [0, 1]
    # Every point now predicts every other, so the prior joins all pairs.
    separated, joined = features[..., :2].permute(0, 3, 1, 2), nn.PredictivePriorLoss(predictor)
    assert joined(separated, features).item() == pytest.approx(0.5, abs=0.05)
    assert prior(separated, features).item() == pytest.approx(-0.5, abs=0.1)


def test_the_prior_trains_the_masks_alone():
    predictor, features = (
        nn.FeaturePredictor(8, hidden=16),
        build_two_region_features().clone().requires_grad_(),
    )
    logits = torch.randn(1, 3, 8, 8, requires_grad=True)
    nn.PredictivePriorLoss(predictor)(logits.softmax(1), features).backward()
    assert logits.grad.any() and features.grad is None
    assert all(weight.grad is None for weight in predictor.parameters())


@pytest.mark.slow
def test_perceptual_slots_read_floats_as_they_read_bytes():
    module, images = nn.PerceptualSlotAttention().eval(), torch.randint(256, (1, 3, 32, 32))
    floats, exact, black = (
        module(batch)["relu3_3"].vectors
        for batch in (images / 255, images.byte(), 0 * images.byte())
    )
    torch.testing.assert_close(floats, exact, atol=1e-3, rtol=0)
    assert not torch.allclose(floats, black, atol=0.01)
    with pytest.raises(SlotsegError, match="Give 0 to 1"):
        module(torch.randn(1, 3, 32, 32))


@pytest.mark.parametrize("kind", ["bo-qsa", "gaussian", "invariant"])
def test_previous_slots_initialize_the_slots(kind):
    module, features = nn.SlotAttention(6, 3, 8, kind=kind).eval(), torch.randn(2, 4, 4, 6)
    previous = module(torch.randn(2, 4, 4, 6))
    starts = []
    module.grouping.update.query.register_forward_pre_hook(lambda _, args: starts.append(args[0]))
    for initial_slots in previous, previous.vectors:
        starts.clear()
        continued = module(features, initial_slots)
        torch.testing.assert_close(starts[0], previous.vectors)
    assert not torch.allclose(continued.vectors, module(features).vectors)


@pytest.mark.parametrize(
    "decoder_class", [nn.MixtureDecoder, nn.TransformerDecoder], ids=lambda cls: cls.__name__
)
def test_image_decoders_learn_an_image(decoder_class):
    decoder = decoder_class(8, image_size=16, widths=(16, 8, 8, 8))
    slots = torch.randn(1, 3, 8, requires_grad=True)
    target = torch.linspace(-1, 1, 16).expand(1, 3, 16, 16)
    optimizer = torch.optim.Adam(decoder.parameters(), 0.01)
    losses = []
    for _ in range(15):
        optimizer.zero_grad()
        pixels, masks = decoder(slots)
        losses.append(F.mse_loss(pixels, target))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 3
    assert masks.shape == (1, 3, 16, 16) and slots.grad.any()


def test_feature_decoder_mixes_its_slots_by_their_masks():
    decoder, slots = nn.FeatureDecoder(8, channels=5, hidden=16), torch.randn(2, 3, 8)
    features, masks = decoder(slots, 4, 6)
    layers = torch.stack([decoder(slots[:, [index]], 4, 6)[0] for index in range(3)], 1)
    torch.testing.assert_close(features, (masks[..., None] * layers).sum(1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.SlotAttention(6)(torch.zeros(2, 5, 7)), r"features has shape \(2, 5, 7\)"),
        (lambda: nn.SlotAttention(6)(torch.zeros(2, 5, 6), 0.5), "initial_slots is 0.5"),
        (
            lambda: nn.SlotAttention(6)(torch.zeros(2, 5, 6), torch.zeros(2, 3, 64)),
            r"initial_slots has shape \(2, 3, 64\); expected \(2, 7, 64\)",
        ),
        (lambda: nn.SlotAttention(6, kind="other"), "'kind' cannot be 'other'"),
        (lambda: nn.MixtureDecoder(8, image_size=20), "image_size=20"),
        (lambda: nn.FeatureDecoder(8, 5, 4)(torch.zeros(3, 8), 2, 2), r"slots has shape \(3, 8\)"),
        (lambda: nn.FeaturePredictor(8, 4).loss(torch.zeros(3, 8)), r"features has shape \(3, 8\)"),
        (
            lambda: nn.PredictivePriorLoss(None)(torch.zeros(3, 4, 4), torch.zeros(1, 4, 4, 8)),
            r"masks has shape \(3, 4, 4\)",
        ),
    ],
)
def test_errors_name_the_argument_and_its_value(call, message):
    with pytest.raises(SlotsegError, match=message):
        call()
