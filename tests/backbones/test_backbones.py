import copy
import subprocess
import sys

import pytest
import timm
import torch
import torch.nn.functional as F
from timm.layers import Attention
from torch import nn

import slotseg
from slotseg.backbones import pretrained
from slotseg.backbones.cpu_layers import ChunkedAttention, Int8Linear, PatchProjection
from slotseg.backbones.vit import VitBackbone, VitConfig
from slotseg.core.hardware import Hardware


@pytest.mark.parametrize("option", ["qk_norm", "scale_norm", "gated", "qkv_bias"])
def test_chunked_attention_equals_timm(option):
    torch.manual_seed(0)
    attention = Attention(32, 4, norm_layer=nn.LayerNorm, **{option: True})
    tokens = torch.randn(2, 9, 32)
    torch.testing.assert_close(ChunkedAttention(attention)(tokens), attention(tokens))


def test_the_patch_projection_equals_its_convolution():
    torch.manual_seed(0)
    convolution, pixels = nn.Conv2d(3, 8, 4, stride=4), torch.randn(2, 3, 12, 22)
    torch.testing.assert_close(PatchProjection(convolution)(pixels), convolution(pixels))


@pytest.mark.parametrize("bias", [True, False])
def test_int8_linear_approximates_the_float_layer(bias):
    torch.manual_seed(0)
    linear, rows = nn.Linear(32, 16, bias), torch.randn(2, 20, 32)
    torch.testing.assert_close(Int8Linear(linear)(rows), linear(rows), atol=0.03, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_vit_with_query_and_key_norms_matches_timm(precision):
    torch.manual_seed(0)
    vit = timm.create_model("test_vit", qk_norm=True, qkv_bias=False, dynamic_img_size=True).eval()
    for block in vit.blocks:
        nn.init.constant_(block.attn.q_norm.weight, 3)
        nn.init.normal_(block.attn.proj.weight, std=0.5)
    images = torch.randint(256, (2, 3, 96, 96), dtype=torch.uint8)
    hardware = Hardware(torch.device("cpu"), precision)
    backbone = VitBackbone(copy.deepcopy(vit), VitConfig(), hardware)
    expected = vit.forward_features(backbone.normalise(images))[:, 1:]
    tokens = backbone(images)[..., 0, :].flatten(1, 2).float()
    assert F.cosine_similarity(tokens, expected, dim=2).mean() > 0.98


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "key"),
    [("quick", "teacher.name"), ("adapt", "teacher.name"), ("movi-c/bo-qsa", "encoder.name")],
)
def test_convolutional_backbone_is_refused_before_any_download(
    recipe, key, three_scenes, tmp_path, monkeypatch
):
    monkeypatch.delattr(pretrained, "download_file")
    with pytest.raises(slotseg.SlotsegError, match=f"not a plain ViT. Set {key}"):
        slotseg.train(recipe, three_scenes, tmp_path, settings={key: "resnet18.a1_in1k"})


@pytest.mark.slow
def test_default_backbone_has_the_state_dict_of_timm():
    config = VitConfig()
    expected = pretrained.load_pretrained(config.name, None, "teacher").state_dict()
    actual = config.load_vit().state_dict()
    assert list(actual) == list(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.slow
def test_segment_imports_no_unused_slow_library(three_scenes, tmp_path):
    script = "import slotseg, sys; slotseg.segment(*sys.argv[1:]); print(*sys.modules)"
    command = sys.executable, "-c", script, three_scenes / "images/000000.png", tmp_path
    module_names = set(subprocess.check_output(command, text=True).split())
    assert "torch" in module_names
    assert not module_names & {
        "scipy.optimize",
        "timm",
        "torchvision",
        "torch._dynamo",
        "lightning_fabric",
        "matplotlib",
    }
