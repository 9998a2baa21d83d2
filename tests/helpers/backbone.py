"""A tiny backbone whose weights are the same on every machine, so they need not be stored."""

import numpy as np
import timm
import torch
from safetensors.torch import save_file

NAME = "test_vit.r160_in1k"


def write_backbone(path):
    weights = {}
    for name, value in timm.create_model(NAME).state_dict().items():
        noise = (np.arange(value.numel()) ** 3 % 1021).reshape(value.shape) / 512 - 1
        is_gain = value.ndim == 1 and name.endswith("weight")
        weights[name] = torch.from_numpy(is_gain + noise / 16).float()
    save_file(weights, path)
    return path
