"""Steps on PyTorch's meta device, which shows without a GPU what would fail or stall on one."""

import copy
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import slotseg
from slotseg.backbones.vit import VitBackbone
from slotseg.training import trainer
from tests.helpers.settings import build_toy_settings

META = torch.device("meta")


class TransferRecorder(TorchDispatchMode):
    """Records operations that copy CPU tensors to the device. A copy back raises by itself."""

    def __init__(self):
        super().__init__()
        self.operations = set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        tensors = list(filter(torch.is_tensor, tree_leaves([arguments, options, result])))
        has_cpu_array = any(tensor.is_cpu and tensor.ndim for tensor in tensors)
        if has_cpu_array and any(tensor.is_meta for tensor in tensors):
            self.operations.add(str(operation))
        return result


@pytest.mark.slow
@pytest.mark.usefixtures("fp32_cpu")  # Packed int8 weights cannot be moved.
@pytest.mark.parametrize(
    "name",
    [
        "shipped",
        "movi-c/dinosaur",
        "movi-c/bo-qsa",
        "super-clevr/vqa",
        "scenes/invariant-sa",
        "quick-video",
        "scenes/perceptual-slots",
    ],
)
def test_step_copies_nothing_between_devices(name, three_scenes, clips, tmp_path, monkeypatch):
    original_train_task, recorder, checked_tasks = trainer.train_task, TransferRecorder(), []

    def check_and_train_task(task, *arguments):
        batch = task.load_batch([0, 0], torch.Generator())
        batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(META), batch)
        meta_task = copy.deepcopy(task).to(META)
        for module in meta_task.modules():
            if isinstance(module, VitBackbone):
                module.device, module._position_embeddings = META, {}
        # The meta device does not support autocast.
        with recorder, mock.patch("torch.autocast"):
            sum(meta_task(batch, torch.zeros((), device=META)).values()).backward()
        checked_tasks.append(task)
        original_train_task(task, *arguments)

    monkeypatch.setattr(trainer, "train_task", check_and_train_task)
    data = three_scenes if name.endswith("vqa") else three_scenes / "images"
    if name.endswith(("video", "slots")):
        data = clips / "videos/000000.mp4"
    slotseg.train(name, data, tmp_path, settings=build_toy_settings(name), device="cpu")
    assert checked_tasks
    assert not recorder.operations
