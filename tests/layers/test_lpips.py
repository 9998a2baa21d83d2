"""LPIPS, against its authors' package."""

import pickletools
from array import array
from pathlib import Path

import lpips
import pytest
import torch
from safetensors import safe_open

from slotseg.backbones.hub import TIMM_WEIGHTS_NAME, download_file
from slotseg.core.randomness import SkipInitialization
from slotseg.layers.lpips import Lpips, LpipsConfig, _NormalizeChannels


def read_published_weights():
    """Follows the file's table of contents, without running its pickles."""
    with (Path(lpips.__file__).parent / "weights/v0.1/vgg.pth").open("rb") as file:
        *_, names, storage_keys = (
            [text for _, text, _ in pickletools.genops(file) if isinstance(text, str)]
            for _ in range(5)
        )
        storages = {}
        for key in storage_keys:
            count = int.from_bytes(file.read(8), "little")
            storages[key] = torch.tensor(array("f", file.read(4 * count)))
    layer_names = [name for name in names if name.endswith("weight")]
    weights = [storages[name].view(1, -1, 1, 1) for name in names if name in storages]
    return dict(zip(layer_names, weights, strict=True))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lpips_agrees_with_its_authors_package_on_the_same_trunk():
    with SkipInitialization():
        oracle = lpips.LPIPS(net="vgg", pretrained=False, pnet_rand=True, verbose=False)
    oracle.load_state_dict(read_published_weights(), strict=False)
    with safe_open(download_file("timm/vgg16.tv_in1k", TIMM_WEIGHTS_NAME, "retry"), "pt") as trunk:
        keys = oracle.net.state_dict()
        oracle.net.load_state_dict(
            {key: trunk.get_tensor(f"features.{key.partition('.')[2]}") for key in keys}
        )
    first, second = torch.rand(2, 3, 3, 32, 32, generator=torch.Generator().manual_seed(0)) * 2 - 1
    expected = oracle(first, second).flatten()
    torch.testing.assert_close(Lpips(LpipsConfig())(first, second), expected)
    assert expected.min() > 0


def test_normalization_gradient_matches_finite_differences():
    layer = torch.rand(2, 5, 3, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert torch.autograd.gradcheck(_NormalizeChannels.apply, layer.requires_grad_())
