"""Thread pools and the allocator."""

import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from slotseg.core.concurrency import MAX_BUFFERED_BYTES, map_in_threads, prefetch

PAGE_FAULT_SCRIPT = """
import resource
from slotseg.core.allocator import retain_freed_memory

def count_page_faults():
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        b"x" * 2**26
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with retain_freed_memory():
    print(count_page_faults())
print(count_page_faults())
"""


def test_prefetch_uses_one_torch_thread_and_preserves_other_threads_counts():
    expected_count = torch.get_num_threads()
    assert list(prefetch(torch.get_num_threads() for _ in range(3))) == [1, 1, 1]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == expected_count
    assert torch.get_num_threads() == expected_count


@pytest.mark.parametrize(
    ("item_bytes", "read_ahead"), [(MAX_BUFFERED_BYTES + 1, 0), (MAX_BUFFERED_BYTES // 2, 2)]
)
def test_large_items_limit_the_read_ahead(item_bytes, read_ahead):
    items = iter(range(10))
    results = map_in_threads(str, items, lambda _: item_bytes)
    assert (next(results), next(items)) == ("0", 1 + read_ahead)


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_large_blocks_are_reused_inside_the_context_and_released_after_it():
    output = subprocess.check_output([sys.executable, "-c", PAGE_FAULT_SCRIPT])
    faults_inside, faults_after = map(int, output.split())
    assert faults_inside < 8
    assert faults_after >= 32
