"""The choice of device and precision, on simulated machines."""

import pytest
import torch

from slotseg import SlotsegError
from slotseg.core import hardware


def test_gpu_without_kernels_is_skipped_with_a_message(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (6, 1))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_120", "compute_120"])
    hardware._log_once.cache_clear()
    assert hardware.select_hardware().device.type == "cpu"
    assert "no kernels" in capsys.readouterr().err
    with pytest.raises(SlotsegError, match="no kernels"):
        hardware.select_hardware("cuda")


def test_gpu_under_a_cpu_build_is_reported_once(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(hardware.shutil, "which", lambda name: f"/usr/bin/{name}")
    hardware._log_once.cache_clear()
    hardware.select_hardware("cpu")
    assert not capsys.readouterr().err
    assert [hardware.select_hardware().device.type for _ in range(2)] == ["cpu", "cpu"]
    assert capsys.readouterr().err.count("built without CUDA") == 1
    with pytest.raises(SlotsegError, match="built without CUDA"):
        hardware.select_hardware("cuda")


def test_mps_is_selected_only_by_name_and_where_it_exists(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert hardware.select_hardware("mps") == (torch.device("mps"), "fp32")
    assert hardware.select_hardware().device.type != "mps"
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(SlotsegError, match=r"no MPS device\. Use device='cpu'"):
        hardware.select_hardware("mps")


@pytest.mark.parametrize(
    ("capabilities", "isa_limit", "expected_precision", "expected_vnni"),
    [
        ("neon", "", "fp32", False),
        ("avx2", "", "int8", False),
        ("avx2 avx_vnni", "", "int8", True),
        ("avx2 avx_vnni", "avx2", "int8", False),
        ("avx2 avx512_vnni avx512_bf16", "", "bf16", True),
        ("avx2 avx512_vnni avx512_bf16", "AVX512_CORE_VNNI", "int8", True),
        ("avx2 avx512_vnni avx512_bf16", "AVX2", "int8", False),
    ],
)
def test_precision_follows_the_usable_instructions(
    monkeypatch, capabilities, isa_limit, expected_precision, expected_vnni
):
    flags = dict.fromkeys(capabilities.split(), True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", isa_limit)
    assert hardware.select_hardware("cpu").precision == expected_precision
    assert hardware.has_vnni() == expected_vnni
