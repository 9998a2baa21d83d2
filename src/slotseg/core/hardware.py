"""Selects the device, and the fastest precision that it supports natively."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Literal, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from slotseg.core.concurrency import get_thread_count
from slotseg.core.errors import SlotsegError, format_option
from slotseg.core.progress import log_message

Precision = Literal["fp32", "bf16", "int8"]

_DEVICE_NAMES = ("auto", "cpu", "cuda", "mps")
_IMPORTING_PROCESS_ID = os.getpid()
# Values of ONEDNN_MAX_CPU_ISA under which oneDNN does not use an instruction set.
_ISA_LIMITS_WITHOUT_VNNI = {"SSE41", "AVX", "AVX2", "AVX512_CORE"}
_ISA_LIMITS_WITHOUT_AVX512_VNNI = _ISA_LIMITS_WITHOUT_VNNI | {"AVX2_VNNI", "AVX2_VNNI_2"}
_ISA_LIMITS_WITHOUT_BF16 = _ISA_LIMITS_WITHOUT_AVX512_VNNI | {"AVX512_CORE_VNNI"}


class Hardware(NamedTuple):
    """A device and the precision to compute in.

    Attributes:
        device: Where models run.
        precision: int8 applies to frozen backbones only; everything else then runs in fp32.
    """

    device: torch.device
    precision: Precision

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Enables mixed precision inside the block if `precision` is bf16."""
        is_mixed = self.precision == "bf16"
        # On a CPU in bf16, unfused attention is several times as fast as the fused kernel.
        is_unfused = is_mixed and self.device.type == "cpu"
        with (
            torch.autocast(self.device.type, torch.bfloat16, enabled=is_mixed),
            sdpa_kernel(SDPBackend.MATH) if is_unfused else nullcontext(),
        ):
            yield


def initialize_thread_pool() -> None:
    """Fixes this thread's PyTorch thread count, at one in a forked process.

    After a fork, OpenMP would deadlock on threads that only the parent process has.
    """
    if os.getpid() != _IMPORTING_PROCESS_ID:
        torch.set_num_threads(1)
    else:
        get_thread_count()


def select_hardware(device: str = "auto") -> Hardware:
    """Returns the requested device with its fastest precision.

    Args:
        device: "cpu", "cuda", "mps", or "auto" for a usable CUDA device and otherwise the CPU.

    Raises:
        SlotsegError: `device` is unknown, or PyTorch cannot use it.
    """
    initialize_thread_pool()
    if device not in _DEVICE_NAMES:
        raise SlotsegError(f"Unknown device {device!r}. Use auto, cpu, cuda or mps.")
    cpu_option = format_option("device", "cpu")
    if device == "mps":
        if not torch.backends.mps.is_available():
            raise SlotsegError(f"PyTorch sees no MPS device. Use {cpu_option}.")
        return Hardware(torch.device("mps"), "fp32")
    if device != "cpu":
        if torch.cuda.is_available() and _has_cuda_kernels():
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            return Hardware(torch.device("cuda"), "bf16" if has_bf16 else "fp32")
        problem = _describe_unusable_gpu()
        if device == "cuda":
            raise SlotsegError(f"{problem or 'PyTorch sees no CUDA device.'} Use {cpu_option}.")
        if problem:
            _log_once(f"{problem} Running on the CPU.")
    return Hardware(torch.device("cpu"), _select_cpu_precision())


def has_vnni() -> bool:
    """Returns whether oneDNN can use VNNI instructions, of either AVX or AVX-512."""
    has_avx512_vnni = _has_instruction_set("avx512_vnni", _ISA_LIMITS_WITHOUT_AVX512_VNNI)
    return has_avx512_vnni or _has_instruction_set("avx_vnni", _ISA_LIMITS_WITHOUT_VNNI)


def pin_for_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns `tensor` in pinned memory if `device` is a CUDA device, for an asynchronous copy."""
    if device.type != "cuda" or tensor.is_cuda:
        return tensor
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def disable_autocast(tensor: torch.Tensor) -> torch.autocast:
    """Returns a context without mixed precision on the device of `tensor`.

    Softmaxes over slots, cosines and counts need it.
    """
    return torch.autocast(tensor.device.type, enabled=False)


def _has_cuda_kernels() -> bool:
    major, minor = torch.cuda.get_device_capability()
    matches = (re.match(r"(?:sm|compute)_(\d+)", name) for name in torch.cuda.get_arch_list())
    return 10 * major + minor >= min((int(match[1]) for match in matches if match), default=0)


def _describe_unusable_gpu() -> str | None:
    """Explains why PyTorch cannot use this machine's GPU; None if there is no sign of one."""
    if torch.cuda.is_available():
        return "This PyTorch build has no kernels for this GPU; an older CUDA build may have them."
    if torch.version.cuda is None and shutil.which("nvidia-smi"):
        return (
            f"An NVIDIA driver is installed, but PyTorch {torch.__version__} was built without "
            "CUDA; pytorch.org has CUDA builds."
        )
    return None


@cache
def _log_once(text: str) -> None:
    log_message(text)


def _select_cpu_precision() -> Precision:
    # Emulated bf16 and int8 are slower than fp32, so the instructions themselves are required.
    if _has_instruction_set("avx512_bf16", _ISA_LIMITS_WITHOUT_BF16):
        return "bf16"
    return "int8" if torch.cpu.get_capabilities().get("avx2") else "fp32"


def _has_instruction_set(name: str, excluding_limits: set[str]) -> bool:
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    return bool(torch.cpu.get_capabilities().get(name)) and limit.upper() not in excluding_limits
