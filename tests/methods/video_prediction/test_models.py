"""The video prediction networks, untrained."""

import pytest
import torch

import slotseg
from slotseg.core.randomness import seed_global_generators
from slotseg.core.types import FeatureGrid, compute_grid_positions
from slotseg.layers.slot_attention import SlotAttentionConfig
from slotseg.methods.video_prediction.flow import FlowConfig
from slotseg.methods.video_prediction.perceptual import PerceptualConfig
from slotseg.methods.video_prediction.recipes import RECIPES
from slotseg.methods.video_prediction.svg import SvgConfig

SMALL_SVG = SvgConfig(image_size=16, context=3, width=4, embedding_dim=8, lstm_hidden_dim=8)
RECURRENT_SLOTS = PerceptualConfig(grouping=SlotAttentionConfig(slots=3, width=8), recurrent=True)


@pytest.fixture(autouse=True)
def fixed_seed():
    with seed_global_generators(0):
        yield


def generate_noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def build_sensitive_svg(**fields):
    """Returns a model with enlarged weights, whose output depends visibly on its LSTM state."""
    model = SMALL_SVG.replace(**fields).build().eval()
    for weight in model.predictor.parameters():
        weight.data *= 8
    for name, weight in model.decoder.named_parameters():
        if name.startswith(("from_embedding", "from_condition")):
            weight.data *= 1000
    return model


@pytest.mark.slow
def test_perceptual_slots_depend_only_on_their_own_image():
    module, images = slotseg.PerceptualSlotAttention().eval(), generate_noise(2, 3, 32, 32)
    images[1, :, 8:20, 8:20] = 255
    layers, single_image_layers = module(images), module(images[:1])
    assert {name: slots.attention.shape[1:] for name, slots in layers.items()} == {
        "relu1_2": (7, 32, 32),
        "relu2_2": (7, 16, 16),
        "relu3_3": (7, 8, 8),
        "relu4_3": (7, 4, 4),
    }
    for name, (vectors, attention, _) in layers.items():
        assert (vectors[0] - vectors[1]).abs().mean() > 0.01
        torch.testing.assert_close(attention.sum(1), torch.ones_like(attention[:, 0]))
        expected = single_image_layers[name].vectors[0]
        torch.testing.assert_close(vectors[0], expected, atol=1e-3, rtol=0)
    assert not any("vgg" in name for name in module.state_dict())


@pytest.mark.slow
def test_recurrent_slots_of_a_clip_equal_those_computed_frame_by_frame():
    perception, clips = RECURRENT_SLOTS.build().eval(), generate_noise(2, 3, 3, 16, 16)
    _, clip_layers = perception.summarize_features(
        perception.extract_features(clips.flatten(0, 1)), 2
    )
    previous_slots = None
    for frames in clips.unbind(1):
        _, layers = perception.summarize_features(
            perception.extract_features(frames), 2, previous_slots
        )
        previous_slots = [slots.vectors for slots in layers]
    _, independent_layers = perception.summarize_features(
        perception.extract_features(clips[:, -1]), 2
    )
    for index, expected in enumerate(previous_slots):
        torch.testing.assert_close(clip_layers[index].vectors[2::3], expected, atol=1e-3, rtol=0)
        assert (independent_layers[index].vectors - expected).abs().max() > 0.01


def test_the_published_temperature_flattens_attention():
    features, peaks = torch.randn(1, 32, 32, 8), {}
    for temperature in "width", "inputs":
        with seed_global_generators(1):
            config = SlotAttentionConfig(kind="gaussian", width=16, temperature=temperature)
            slots = config.build(8)(FeatureGrid(features, compute_grid_positions(features)))
        peaks[temperature] = slots.attention.amax(1).mean()
    assert peaks["inputs"] < peaks["width"] / 2


@pytest.mark.parametrize("decoder", ["flow", "pixels"])
def test_teacher_forcing_reads_no_frame_after_its_target(decoder):
    model, clips = build_sensitive_svg(decoder=decoder), generate_noise(2, 6, 3, 16, 16)
    altered_clips = torch.cat([clips[:, :4], 255 - clips[:, 4:]], 1)
    outputs = []
    for frames in clips, altered_clips:
        with seed_global_generators(1):
            outputs.append(model(frames).pixels)
    assert torch.equal(outputs[0][:, :-2], outputs[1][:, :-2])
    assert not torch.equal(outputs[0][:, -2:], outputs[1][:, -2:])


@pytest.mark.parametrize("decoder", ["flow", "pixels"])
def test_selected_targets_equal_those_frames_of_the_whole_reconstruction(decoder):
    model, clips = build_sensitive_svg(decoder=decoder, latent=0), generate_noise(2, 6, 3, 16, 16)
    selected = model(clips, target_times=torch.tensor([[5, 3], [4, 5]])).pixels
    whole = model(clips).pixels
    expected = torch.stack([whole[0, [-1, -3]], whole[1, [-2, -1]]])
    torch.testing.assert_close(selected, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("recurrent", [False, True])
def test_slots_keep_their_values_and_have_a_gradient_only_at_the_given_times(recurrent):
    perception = RECURRENT_SLOTS.replace(recurrent=recurrent).build().eval()
    grids = perception.extract_features(generate_noise(6, 3, 16, 16))
    with torch.no_grad():
        expected, _ = perception.summarize_features(grids, 2)
    grids[0].requires_grad_()
    summary, _ = perception.summarize_features(grids, 2, gradient_times=torch.tensor([[2], [0]]))
    summary.square().sum().backward()
    torch.testing.assert_close(summary, expected, atol=1e-4, rtol=0)
    assert grids[0].grad.flatten(1).any(1).tolist() == [False, False, True, True, False, False]


@pytest.mark.parametrize(
    "fields",
    [
        {"decoder": "flow"},
        {"decoder": "pixels"},
        {"decoder": "pixels", "feedback": False, "copies": True},
        pytest.param({"perception": RECURRENT_SLOTS}, marks=pytest.mark.slow),
    ],
)
def test_a_rollout_equals_teacher_forcing_on_its_own_frames(fields):
    model, context = build_sensitive_svg(latent=0, **fields), generate_noise(2, 3, 3, 16, 16)
    samples = model.predict(context, 4, sample_count=3).unflatten(0, (3, 2))
    reconstructions = 255 * model(torch.cat([context, samples[0]], 1)).pixels[:, -4:].clamp(0, 1)
    assert (reconstructions - samples).abs().max() <= 0.52
    assert (reconstructions[:, 0] - reconstructions[:, 1]).abs().max() > 1


def test_the_latent_translation_follows_the_measured_motion():
    """With an opaque foreground and no learned offsets, samples continue the last motion."""
    model = SMALL_SVG.replace(image_size=32).build().eval()
    for parameter in (*model.decoder.parameters(), *model.prior.output.parameters()):
        parameter.data.zero_()
    model.decoder.splitter.to_logits.bias.data[0] = 5
    positions = torch.arange(32.0)
    centers = torch.tensor([10.0, 11.0, 12.0])[:, None, None]
    blobs = (-((positions - centers) ** 2 + (positions[:, None] - 16) ** 2) / 18).exp()
    context = (255 * blobs).byte()[None, :, None].expand(1, 3, 3, 32, 32)
    profiles = model.predict(context, 1, sample_count=64)[:, 0].float().sum((1, 2))
    predicted_centers = (profiles * positions).sum(1) / profiles.sum(1)
    assert float(predicted_centers.mean()) == pytest.approx(13, abs=0.2)
    assert float(predicted_centers.std()) == pytest.approx(0.25, abs=0.08)


@pytest.mark.parametrize("config", [FlowConfig(context=3, future=2), SMALL_SVG])
def test_an_untrained_warping_model_repeats_a_static_frame(config):
    context = generate_noise(2, 1, 3, 1, 1).expand(-1, 3, -1, 16, 16)
    future = config.build().eval().predict(context, 5)
    assert future.shape == (2, 5, 3, 16, 16)
    assert (future.int() - context[:, -1:]).abs().float().mean() < 2


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("scenes/svg-lp", {"image_size": 40}, "image_size=40 is not a multiple of 16"),
        ("scenes/svg-lp", {"model.feedback": False}, "need decoder=pixels"),
        ("scenes/svg-lp", {"model.latent": 1}, "latent=0 or at least 2"),
        ("scenes/svg-lp", {"whole_frames": 4096}, "squares only"),
        ("scenes/vgg-control", {"pair_loss": {}}, "pair_loss needs model.perception.kind=slots"),
        ("scenes/perceptual-slots", {"model.perception.recurrent": True}, "grouping.kind=bo-qsa"),
        ("quick-video", {"lpips.weight": 1}, "leave lpips.weight unset"),
    ],
)
def test_inconsistent_settings_are_rejected(recipe, overrides, message):
    with pytest.raises(slotseg.SlotsegError, match=message):
        RECIPES[recipe]().apply_overrides(overrides)


def test_the_perception_weights_path_is_expanded_and_absolute(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for path in "~/vgg.safetensors", "vgg.safetensors":
        config = RECIPES["scenes/vgg-control"]().apply_overrides({"model.perception.weights": path})
        assert config.model.perception.weights == tmp_path.resolve() / "vgg.safetensors"
