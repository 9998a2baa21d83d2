"""Published networks with their published weights."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from slotseg.backbones import dinov2
from slotseg.backbones.hub import (
    TIMM_WEIGHTS_NAME,
    download_file,
    find_cached_file,
    is_recording_downloads,
    register_download,
)
from slotseg.core.errors import SlotsegError, format_setting, summarize_exception
from slotseg.core.randomness import SkipInitialization, seed_global_generators

TIMM_NAME_PATTERN = r"^\w+\.\w+$"


class Normalize(nn.Module):
    """Standardises pixels with the "mean" and "std" of a timm model's `pretrained_cfg`."""

    mean: Tensor
    std: Tensor

    def __init__(self, pretrained_cfg: Mapping[str, Any]) -> None:
        super().__init__()
        for name in "mean", "std":
            values = 255 * torch.tensor(pretrained_cfg[name])[:, None, None]
            self.register_buffer(name, values, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Maps (batch, 3, height, width) values from 0 to 255 to channels-last floats."""
        return ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)


class Backbone(nn.Module):
    """A frozen network that maps pixels from 0 to 255 to the features of some layers.

    Args:
        network: The frozen module, whose weights are hashed.
        pretrained_cfg: timm's description of the weights, with their input statistics.
        config_key: The dotted key of the backbone's config in a recipe.

    Attributes:
        digest: Identifies the weights.
    """

    def __init__(
        self, network: nn.Module, pretrained_cfg: Mapping[str, Any], config_key: str
    ) -> None:
        super().__init__()
        self.normalise = Normalize(pretrained_cfg)
        self.digest = _compute_weights_digest(network)
        self.config_key = config_key


def create_timm_model(name: str, **options: Any) -> Any:
    """Returns `timm.create_model(name, **options)`, and imports timm only now, as that is slow."""
    import timm

    return timm.create_model(name, **options)


def require_timm_model(name: str) -> None:
    """Checks that timm has pretrained weights called `name`.

    Raises:
        SlotsegError: It has none.
    """
    import timm

    if name not in timm.list_pretrained():
        raise SlotsegError(f"timm has no model {name!r}. Give the full name of one of its models.")


def load_pretrained(name: str, weights: Path | None, config_key: str, **options: Any) -> nn.Module:
    """Returns a timm model with its published weights.

    Args:
        name: The model's full name in timm.
        weights: A local safetensors file, or None to download the weights.
        config_key: The dotted key of the config that has this `weights` field, for messages.
        **options: Arguments of `timm.create_model`.

    Raises:
        SlotsegError: The name is unknown, or the weights cannot be downloaded or do not fit.
    """
    require_timm_model(name)
    with open_weights(name, weights, config_key) as tensors, SkipInitialization():
        # Given the tensors, timm never unpickles a file.
        overlay = {"state_dict": tensors}
        return create_timm_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **options)


def load_dinov2(weights: Path | None, config_key: str) -> dinov2.Dinov2:
    """Returns the default backbone without importing timm; see `load_pretrained`."""
    with open_weights(dinov2.NAME, weights, config_key) as tensors:
        with SkipInitialization(), torch.device("meta"):
            vit = dinov2.Dinov2()
        # Copies, so that the model does not depend on a memory-mapped file.
        copies = {key: tensor.to(torch.float32, copy=True) for key, tensor in tensors.items()}
        vit.load_state_dict(copies, assign=True)
    return vit


@contextmanager
def open_weights(name: str, weights: Path | None, config_key: str) -> Iterator[dict[str, Tensor]]:
    """Yields the tensors of the timm model `name`; see `load_pretrained` for the arguments.

    Inside `record_downloads`, random tensors stand in for weights that are not cached.

    Raises:
        SlotsegError: The file cannot be read, or loading its tensors fails inside the block.
    """
    repository = f"timm/{name}"
    # Packaged runs are bound to the default backbone's real weights, so a dry run needs those.
    is_replaceable = weights is None and name != dinov2.NAME and is_recording_downloads()
    if is_replaceable and not find_cached_file(repository, TIMM_WEIGHTS_NAME):
        with seed_global_generators("placeholder weights"):
            tensors = create_timm_model(name).state_dict()
        register_download(repository, round(sum(t.nbytes for t in tensors.values()) / 1e6))
        yield tensors
        return
    remedy = f"pass {format_setting(f'{config_key}.weights', 'FILE')}"
    path = weights or download_file(repository, TIMM_WEIGHTS_NAME, remedy)
    try:
        yield load_file(path)
    except (OSError, SafetensorError, RuntimeError, KeyError) as error:
        raise SlotsegError(
            f"{path} does not hold the weights of {name} ({summarize_exception(error)}). "
            f"Replace it with {TIMM_WEIGHTS_NAME} from huggingface.co/timm/{name}."
        ) from None


def _compute_weights_digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
