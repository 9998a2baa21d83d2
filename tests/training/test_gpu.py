"""CUDA graphs, and every task on a GPU with random weights."""

import pytest
import timm
import torch
from safetensors.torch import save_file

import slotseg
from slotseg.api.methods import load_recipe
from slotseg.backbones import dinov2, vgg
from slotseg.core.config import flatten_settings
from slotseg.core.hardware import Hardware
from slotseg.training import executors
from slotseg.training.loop import TrainingSession
from tests.helpers.settings import build_toy_settings
from tests.helpers.tasks import (
    NETWORK_CONFIG,
    NetworkTask,
    start_run,
    train_in_directory,
    train_interleaved,
    train_with_resume,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]

CUDA = Hardware(torch.device("cuda"), "fp32")
GRAPH_CONFIG = NETWORK_CONFIG.replace(cuda_graph=True)


@pytest.mark.parametrize("muon", [False, True])
def test_graph_steps_equal_eager_steps(tmp_path, muon):
    config = NETWORK_CONFIG.replace(muon=muon)
    eager = train_in_directory(tmp_path / "eager", NetworkTask(), config, CUDA)
    graph_config = config.replace(cuda_graph=True)
    graphed = train_in_directory(tmp_path / "graph", NetworkTask(), graph_config, CUDA)
    torch.testing.assert_close(graphed.read_weights(), eager.read_weights(), rtol=0, atol=1e-3)
    assert graphed.read_metrics() == [pytest.approx(row, rel=1e-2) for row in eager.read_metrics()]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_graph_in_bf16_reduces_the_loss_as_eager_steps_do(tmp_path, is_compiled):
    hardware, config = CUDA._replace(precision="bf16"), NETWORK_CONFIG.replace(steps=100)
    eager = train_in_directory(tmp_path / "eager", NetworkTask(), config, hardware)
    config = config.replace(cuda_graph=True, compile=is_compiled)
    graphed = train_in_directory(tmp_path / "graph", NetworkTask(), config, hardware)
    first_row, *_, last_row = graphed.read_metrics()
    assert last_row["error"] < 0.85 * first_row["error"]
    assert last_row["error"] == pytest.approx(eager.read_metrics()[-1]["error"], rel=0.3)


def test_graph_resume_equals_an_uninterrupted_run(tmp_path):
    expected = train_in_directory(tmp_path / "expected", NetworkTask(), GRAPH_CONFIG, CUDA)
    resumed = train_with_resume(tmp_path / "resumed", GRAPH_CONFIG, CUDA, stop_step=5)
    torch.testing.assert_close(resumed.read_weights(), expected.read_weights())


def test_interleaved_graphs_equal_separate_graphs(tmp_path):
    config = GRAPH_CONFIG.replace(steps=50)
    for seed, run in enumerate(train_interleaved(tmp_path, config, CUDA, seeds=range(4))):
        expected = train_in_directory(tmp_path / f"{seed}", NetworkTask(), config, CUDA, seed)
        torch.testing.assert_close(run.read_weights(), expected.read_weights())


def test_graph_replay_never_synchronizes(tmp_path):
    config = GRAPH_CONFIG.replace(steps=40)
    run = start_run(tmp_path, config)
    session = TrainingSession(NetworkTask(), config, run, CUDA, seed=0, log_interval=20)
    for _ in range(20):
        session.step()
    session.save_checkpoint()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(19):
            session.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
        session.close()
    assert session.step_count == 39


@pytest.fixture(scope="module")
def weights_paths(tmp_path_factory):
    """Random weights files for the ViT and the VGG, by timm name."""
    directory = tmp_path_factory.mktemp("weights")
    paths = {name: directory / name for name in (dinov2.NAME, vgg.NAME)}
    for name, path in paths.items():
        save_file(timm.create_model(name).state_dict(), path)
    return paths


@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "shipped",
        "quick",
        "movi-c/predictive-prior",
        "ptr/predictive-prior",
        "ptr/dinosaur",
        "ptr/invariant-sa",
        "scenes/smooseg",
        "quick-video",
        "bair/svg-lp",
        "scenes/perceptual-slots",
    ],
)
def test_recipe_trains_without_synchronizing_and_its_run_works_on_a_cpu(
    name, cuda_graph, weights_paths, scenes, clips, tmp_path, monkeypatch, recwarn
):
    original_execute = executors.StepExecutor.execute

    def execute_with_sync_warnings(self, step, micro_batches):
        # The first step may copy constants to the device.
        torch.cuda.set_sync_debug_mode("warn" if step else "default")
        try:
            return original_execute(self, step, micro_batches)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(executors.StepExecutor, "execute", execute_with_sync_warnings)
    recipe, settings = load_recipe(name), build_toy_settings(name)
    for key in flatten_settings(recipe.model_dump()):
        if key.endswith("teacher.weights"):
            settings[key] = weights_paths[dinov2.NAME]
        elif key.endswith(("lpips.weights", "perception.weights")):
            settings[key] = weights_paths[vgg.NAME]
        elif key.endswith(".cuda_graph"):
            settings[key] = cuda_graph
    is_video = recipe.task == "video"
    data = clips / "videos/000000.mp4" if is_video else scenes / "images"
    slotseg.train(name, data, tmp_path, settings=settings, device="cuda")
    assert not {
        f"{warning.filename}:{warning.lineno}"
        for warning in recwarn
        if "a synchronizing" in str(warning.message)
    }
    if is_video:
        on_gpu, on_cpu = (slotseg.predict(tmp_path, data, device=d) for d in ("cuda", "cpu"))
        assert abs(on_gpu.astype(int) - on_cpu).mean() < 10
    else:
        for device in "cuda", "cpu":
            results = slotseg.segment(data, model=tmp_path, device=device)
            assert [result.labels.shape for result in results] == [(128, 128)] * 10
