"""The frozen ViT's layers, against timm."""

import pytest
import timm
import torch
import torch.nn.functional as F

from slotseg.backbones.hub import TIMM_WEIGHTS_NAME, download_file
from slotseg.backbones.vit import VitConfig
from slotseg.core.hardware import Hardware
from slotseg.synthetic.scenes.render import generate_scene


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "min_cosine"), [("fp32", 0.99999), ("bf16", 0.998), ("int8", 0.98)]
)
def test_teacher_agrees_with_timm(precision, min_cosine):
    config = VitConfig(precision=precision)
    weights = {"file": download_file(f"timm/{config.name}", TIMM_WEIGHTS_NAME, "retry")}
    oracle = timm.create_model(
        config.name, pretrained=True, pretrained_cfg_overlay=weights, dynamic_img_size=True
    ).eval()
    qkv_outputs = []
    oracle.blocks[-1].attn.qkv.register_forward_hook(lambda *call: qkv_outputs.append(call[2]))
    image = torch.from_numpy(generate_scene(0, 0, 168).image[:112]).permute(2, 0, 1)[None]
    mean, std = (torch.tensor(oracle.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    with torch.no_grad():
        tokens = oracle.forward_features((image / 255 - mean) / std)
    expected = torch.stack([tokens, qkv_outputs[0][..., 384:768]], 2)[:, 5:].unflatten(1, (8, 12))
    actual = config.build(Hardware(torch.device("cpu"), "fp32"))(image)[..., :2, :].float()
    assert F.cosine_similarity(actual, expected, dim=-1).mean() > min_cosine
