"""Times a training step of the papers' recipes, against a baseline in their authors' style."""

import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest import mock

import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch.distributions import kl_divergence
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import slotseg
from slotseg.api.methods import load_recipe
from slotseg.core.hardware import Hardware
from slotseg.io.sources import Source
from slotseg.layers.blocks import UpsamplingConv2d, normalize_pixels
from slotseg.methods.instance.config import InstanceConfig
from slotseg.methods.instance.model import SHIPPED_RUN, InstanceModel
from slotseg.methods.instance.training.pseudo_labels import label_with_instance_model
from slotseg.methods.instance.training.task import InstanceTask
from slotseg.methods.slots.training.task import SlotsTask
from slotseg.methods.training_data import TrainingData
from slotseg.methods.video_prediction.training import SvgTask
from slotseg.reporting.tables import Table
from slotseg.training import loop, trainer
from slotseg.training.loop import measure_step_seconds
from slotseg.training.schedule import TrainConfig
from slotseg.training.task import Task

# The batch size on a CPU, and on a GPU.
RECIPES = {
    "movi-c/predictive-prior": (4, 48),
    "super-clevr/predictive-prior": (4, 48),
    "bair/svg-lp": (16, 100),
}
_SVG_CONTEXT_LENGTH = 5


class _TaskCaptured(BaseException):
    """Carries the last stage's task out of `slotseg.train`."""


def write_random_weights(model_name: str, directory: Path) -> Path:
    """Returns a file with random weights for the timm model `model_name`."""
    path = directory / f"{model_name}.safetensors"
    if not path.exists():
        save_file(timm.create_model(model_name).state_dict(), path)
    return path


def build_final_task(name: str, directory: Path, hardware: Hardware) -> Task:
    """Returns the last stage's task of the recipe `name`, after one step of each earlier stage."""
    config = load_recipe(name)
    settings: dict[str, object] = {}
    if config.task == "video":
        frame_count = config.model.window_length
        data = slotseg.scenes(directory / "clips", count=2, size=64, frames=frame_count)
    else:
        data = slotseg.scenes(directory / "scenes", count=4) / "images"
        settings["lpips.weights"] = write_random_weights("vgg16.tv_in1k", directory)
        for stage in "mae", "predictor":
            settings |= {f"{stage}.train.steps": 1, f"{stage}.train.batch_size": 2}
        if config.model.encoder.kind == "vit":
            weights = write_random_weights(config.model.teacher.name, directory)
            settings |= {"teacher.weights": weights, "encoder.weights": weights}
    return capture_task(name, data, directory / name / hardware.precision, settings, hardware)


def capture_task(name: str, data: Path, out: Path, settings: dict, hardware: Hardware) -> Task:
    """Calls `slotseg.train` with these arguments, and returns its last task, untrained."""
    train_task = trainer.train_task

    def train_or_capture(task: Task, *arguments: object, **options: object) -> None:
        if isinstance(task, SlotsTask | SvgTask):
            raise _TaskCaptured(task)
        train_task(task, *arguments, **options)

    with (
        mock.patch.object(trainer, "train_task", train_or_capture),
        mock.patch("slotseg.core.distributed.select_hardware", lambda _: hardware),
    ):
        try:
            slotseg.train(name, data, out, settings=settings)
        except _TaskCaptured as captured:
            return captured.args[0]
    raise AssertionError(f"{name} never reached its last stage")


def compute_sequential_losses(
    task: SvgTask, batch: tuple, progress: torch.Tensor
) -> dict[str, torch.Tensor]:
    """Replaces `SvgTask.forward` with SVG's loop, which encodes two frames at each time step."""
    model = task.model
    frames = batch[0].unbind(1)
    posterior_state = prior_state = predictor_state = None
    pixel_loss = divergence = 0
    for time_step in range(1, len(frames)):
        embedding, current_skips = model.encoder(normalize_pixels(frames[time_step - 1]))
        target, _ = model.encoder(normalize_pixels(frames[time_step]))
        if time_step <= _SVG_CONTEXT_LENGTH:
            skips, source_frame = current_skips, frames[time_step - 1]
        posterior, posterior_state = model.posterior(target[:, None], posterior_state)
        prior, prior_state = model.prior(embedding[:, None], prior_state)
        posterior, prior = (
            model._build_distribution(parameters, parameters[..., :0])
            for parameters in (posterior, prior)
        )
        inputs = torch.cat([embedding[:, None], posterior.rsample()], 2)
        prediction, predictor_state = model.predictor(inputs, predictor_state)
        projected_skips = model.decoder.project_skips(skips)
        decoded = model.decoder(prediction[:, 0].tanh(), projected_skips, source_frame)
        pixel_loss += F.mse_loss(decoded, frames[time_step] / 255)
        divergence += kl_divergence(posterior, prior).sum(2).mean()
    return {"pixels": pixel_loss, "kl": 1e-4 * divergence}


def upsample_then_convolve(layer: UpsamplingConv2d, maps: torch.Tensor) -> torch.Tensor:
    """Replaces the fused `UpsamplingConv2d.forward` with two separate operations."""
    return F.conv2d(F.interpolate(maps, scale_factor=2), layer.weight, layer.bias, padding=1)


def measure_baseline_seconds(
    name: str, train: TrainConfig, directory: Path, device: torch.device
) -> float:
    """Returns the step time of the recipe `name` in fp32, without slotseg's optimisations."""
    hardware = Hardware(device, "fp32")
    is_video = load_recipe(name).task == "video"
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch, "channels_last", torch.contiguous_format))
        stack.enter_context(mock.patch.object(SvgTask, "forward", compute_sequential_losses))
        stack.enter_context(mock.patch.object(UpsamplingConv2d, "forward", upsample_then_convolve))
        stack.enter_context(mock.patch.object(loop, "retain_freed_memory", nullcontext))
        stack.callback(torch.set_float32_matmul_precision, "highest")
        torch.set_float32_matmul_precision("highest" if is_video else "medium")
        task = build_final_task(name, directory, hardware)
        return measure_step_seconds(task, train.replace(compile=not is_video), hardware)


def count_flops(task: Task, hardware: Hardware) -> float:
    """Returns the forward and backward FLOPs of one example, including any uncached teacher."""
    # Per-module counts are not needed, and their hooks fail in iterations without gradients.
    without_hooks = mock.patch("torch.utils.module_tracker.register_multi_grad_hook")
    with without_hooks, FlopCounterMode(display=False) as counter:
        batch = task.load_batch([0, 1], torch.Generator())
        batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(hardware.device), batch)
        with hardware.autocast():
            losses = task(batch, torch.zeros((), device=hardware.device))
        sum(losses.values()).backward()
    return counter.get_total_flops() / 2


def measure_peak_flops(hardware: Hardware) -> float:
    """Returns the FLOP/s of the fastest of ten large matrix products."""
    dtype = torch.bfloat16 if hardware.precision == "bf16" else torch.float32
    size = 8192 if hardware.device.type == "cuda" else 2048
    matrix = torch.rand(size, size, dtype=dtype, device=hardware.device)
    durations = []
    for _ in range(10):
        start = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        durations.append(time.perf_counter() - start)
    return 2 * size**3 / min(durations)


def time_steps(names: list[str], directory: Path, hardware: Hardware) -> Table:
    """Compares the throughput of each recipe in `names` with its baseline's."""
    rows = []
    for name in names:
        cpu_batch_size, gpu_batch_size = RECIPES[name]
        batch_size = gpu_batch_size if hardware.device.type == "cuda" else cpu_batch_size
        train = load_recipe(name).training.train.replace(batch_size=batch_size)
        task = build_final_task(name, directory, hardware)
        baseline_seconds = measure_baseline_seconds(name, train, directory, hardware.device)
        seconds = measure_step_seconds(task, train, hardware)
        flop_rate = batch_size * count_flops(task, hardware) / seconds
        utilization = flop_rate / measure_peak_flops(hardware)
        values = batch_size / seconds, batch_size / baseline_seconds, baseline_seconds / seconds
        cells = [f"{value:.2f}" for value in values]
        rows.append([name, str(batch_size), *cells, f"{utilization:.0%}"])
        print(*rows[-1], flush=True)
    header = ["Recipe", "Batch", "Examples/s", "Baseline", "Ratio", "FLOP utilisation"]
    return Table("A training step", header, rows)


def time_muon(photos: Path, hardware: Hardware) -> Table:
    """Times Muon and AdamW on the same batches, as the minimum of two interleaved rounds."""
    config = InstanceConfig().apply_overrides({"max_images": 4})
    model = InstanceModel.from_run(SHIPPED_RUN, config.model, hardware)
    examples = label_with_instance_model(model, config, TrainingData(Source([photos])))
    task, train = InstanceTask(config, examples, SHIPPED_RUN, hardware), config.training.train
    rounds = [
        [measure_step_seconds(task, train.replace(muon=muon), hardware) for muon in (True, False)]
        for _ in range(2)
    ]
    muon_seconds, adamw_seconds = map(min, zip(*rounds, strict=True))
    row = [f"{value:.2f}" for value in (muon_seconds, adamw_seconds, muon_seconds / adamw_seconds)]
    return Table("A step of the instance model", ["With Muon, s", "With AdamW, s", "Ratio"], [row])
