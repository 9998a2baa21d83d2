"""Seeds derived from a key such as (seed, "step", 12), so that no generator state is saved."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# Without it, threads would restore each other's seeded state.
_GLOBAL_GENERATOR_LOCK = threading.RLock()
_RANDOM_INITIALIZERS = {"normal_", "uniform_", "erfinv_", "kaiming_normal_", "kaiming_uniform_"}
_RANDOM_FACTORIES = {torch.rand, torch.randn}


def derive_seed(*key: int | str) -> int:
    """Returns a 56-bit hash of `key`. Renaming a string in a key changes the random stream."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())


def create_generator(*key: int | str) -> torch.Generator:
    """Returns a CPU generator whose seed is derived from `key`."""
    return torch.Generator().manual_seed(derive_seed(*key))


@contextmanager
def seed_global_generators(*key: int | str) -> Iterator[None]:
    """Seeds PyTorch's global generators from `key`, and restores their state after the block."""
    seed = derive_seed(*key)
    cuda_devices = [torch.cuda.current_device()] if torch.cuda.is_available() else []
    with _GLOBAL_GENERATOR_LOCK, torch.random.fork_rng(cuda_devices), ExitStack() as stack:
        torch.default_generator.manual_seed(seed)
        if cuda_devices:
            torch.cuda.manual_seed(seed)
        if torch.backends.mps.is_available():
            stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(seed)
        yield


class SkipInitialization(TorchFunctionMode):
    """A context in which this thread's new modules start from zeros and draw no random numbers.

    It is for modules whose weights are about to be loaded.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("generator"):
            return func(*args, **kwargs)
        if getattr(func, "__name__", None) in _RANDOM_INITIALIZERS:
            tensor = args[0] if args else kwargs["tensor"]
            tensor.detach().zero_()
            return tensor
        if func in _RANDOM_FACTORIES:
            return torch.zeros(*args, **kwargs)
        return func(*args, **kwargs)
