"""The encoders and decoders, and their agreement with the authors' sizes."""

import pytest
import torch
import torch.nn.functional as F

from slotseg.api.methods import load_recipe
from slotseg.core.randomness import seed_global_generators
from slotseg.core.types import Slots
from slotseg.methods.slots.context import BuildContext
from slotseg.methods.slots.decoders.blocks import AdaptiveInstanceNorm
from slotseg.methods.slots.decoders.mixture import MixtureDecoderConfig
from slotseg.methods.slots.decoders.transformer import TransformerDecoderConfig
from slotseg.methods.slots.encoders.resnet import ResNetEncoderConfig
from slotseg.methods.slots.mae import Mae, MaeConfig
from slotseg.methods.slots.model import SlotModel


@pytest.fixture(autouse=True)
def fix_random_seed():
    with seed_global_generators(0):
        yield


def generate_images(size):
    return torch.randint(256, (2, 3, size, size), dtype=torch.uint8)


@pytest.mark.slow
def test_encoder_stages_compute_what_timms_resnet_34_does():
    import timm

    def build_norm(channels, **_):
        return torch.nn.GroupNorm(1, channels)

    oracle = timm.create_model("resnet34", norm_layer=build_norm, zero_init_last=False)
    encoder = ResNetEncoderConfig().build(BuildContext(128))
    expected = actual = torch.randn(1, 64, 16, 16)
    for index, stage in enumerate(encoder.stages):
        oracle_stage = getattr(oracle, f"layer{index + 1}")
        weights = oracle_stage.state_dict()
        stage.load_state_dict({key.replace("bn", "norm"): weights[key] for key in weights})
        expected, actual = oracle_stage(expected), stage(actual)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("recipe", "expected_count"),
    [("super-clevr/predictive-prior", 4.96e6), ("movi-c/predictive-prior", 15.8e6)],
)
def test_paper_size_decoders_have_about_the_authors_weight_count(recipe, expected_count):
    model = load_recipe(recipe).model
    with torch.device("meta"):
        decoder = model.decoder.build(BuildContext(model.image_size, None, model.grouping.width))
    count = sum(weight.numel() for weight in decoder.parameters())
    assert count == pytest.approx(expected_count, rel=0.05)


def test_paper_size_recipes_use_raw_keys_and_the_authors_thresholds():
    for dataset, threshold, slope in (
        ("movi-c", 0.3, 10),
        ("super-clevr", 0.9, 30),
        ("ptr", 0.9, 30),
    ):
        recipe = load_recipe(f"{dataset}/predictive-prior")
        prior, predictor = recipe.training.prior, recipe.training.predictor.model
        assert recipe.model.basis.raw and recipe.model.teacher.layers == ("keys",)
        assert (prior.threshold, prior.slope) == (threshold, slope)
        assert (predictor.kind, predictor.weighted, predictor.hidden) == ("additive", True, 768)


def test_compared_priors_share_their_model_pairs_and_schedule():
    recipes = [load_recipe(f"scenes/{row}") for row in ("predictive-prior", "stego", "smooseg")]
    conditions = {
        (recipe.model, recipe.training.pair_loss.pairs, recipe.training.train) for recipe in recipes
    }
    assert len(conditions) == 1
    control = load_recipe("scenes/bo-qsa")
    assert control.model == recipes[0].model.replace(branch=None)
    assert control.training.train == recipes[0].training.train


def test_adaptive_instance_norm_agrees_with_pytorch():
    norm = AdaptiveInstanceNorm(4, 6)
    maps, slots = torch.randn(2, 4, 5, 5), torch.randn(2, 6)
    gain, shift = norm.modulation(slots)[..., None, None].chunk(2, 1)
    expected = F.instance_norm(maps, eps=1e-4) * (1 + gain) + shift
    torch.testing.assert_close(norm(maps, slots), expected)


@pytest.mark.parametrize("block", ["residual", "plain"])
@pytest.mark.parametrize(
    "config", [MixtureDecoderConfig(widths=(8, 8, 8)), TransformerDecoderConfig(widths=(8,) * 4)]
)
def test_decoders_ignore_the_order_of_slots(config, block):
    decoder = config.replace(block=block).build(BuildContext(16, slot_width=6))
    vectors, order = torch.randn(2, 3, 6), [2, 0, 1]
    pixels, masks = decoder.render_slots(Slots(vectors, None))
    shuffled_pixels, shuffled_masks = decoder.render_slots(Slots(vectors[:, order], None))
    assert pixels.shape == (2, 3, 16, 16)
    torch.testing.assert_close(masks.sum(1), torch.ones(2, 16, 16))
    torch.testing.assert_close(shuffled_pixels, pixels, atol=1e-4, rtol=0)
    torch.testing.assert_close(shuffled_masks, masks[:, order], atol=1e-4, rtol=0)


def test_texture_loss_trains_neither_slots_nor_masks():
    model = SlotModel(load_recipe("scenes/neighbour-prior").model)
    model(generate_images(64)).decoded.losses["texture"].backward()
    trained = {
        name.split(".")[1]
        for name, weight in model.named_parameters()
        if weight.grad is not None and weight.grad.any()
    }
    assert trained == {"to_embedding", "from_embedding"}


@pytest.mark.slow
def test_mae_encoder_sees_a_quarter_of_the_patches():
    mae = Mae(MaeConfig(width=64, layers=2, decoder_width=32, decoder_layers=1), 32)
    token_counts = []
    mae.vit.blocks.register_forward_pre_hook(lambda _, args: token_counts.append(args[0].shape[1]))
    assert mae(generate_images(32)) > 0
    assert token_counts == [4]
