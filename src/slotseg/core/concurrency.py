"""Thread pools that overlap decoding and writing with computation."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, islice
from threading import Barrier, Lock

import torch

MAX_BUFFERED_BYTES = 300_000_000
"""The amount of input that one pipeline stage may queue."""

# More threads would only wait for the global interpreter lock.
_MAX_WORKERS = 8
# Keeps the other workers busy while one item takes long.
_QUEUED_ITEMS_PER_WORKER = 32
_POOL_STARTUP_LOCK = Lock()


def get_thread_count() -> int:
    """Returns the number of PyTorch threads of the calling thread.

    PyTorch fixes it at first use, from a default that is lowered while a thread pool starts.
    """
    with _POOL_STARTUP_LOCK:
        return torch.get_num_threads()


def prefetch[Item](items: Iterable[Item], depth: int = 2) -> Iterator[Item]:
    """Yields `items` in order, while a thread produces the next `depth` of them."""
    # The tuples tell an item that is None from the end of the iterator.
    wrapped_items = ((item,) for item in items)
    with start_thread_pool(1) as pool:
        pending = deque(pool.submit(next, wrapped_items, None) for _ in range(depth))
        while wrapped_item := pending.popleft().result():
            pending.append(pool.submit(next, wrapped_items, None))
            yield wrapped_item[0]


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], count_bytes: Callable[[Item], int]
) -> Iterator[Result]:
    """Yields `function(item)` in order, computing one item on each core.

    This is faster than parallelising each small operation. A single item gets all cores.

    Args:
        function: Called in a worker thread for each item.
        items: Read ahead until `MAX_BUFFERED_BYTES` are queued.
        count_bytes: Returns the memory that an item holds.
    """
    remaining = iter(items)
    first_items = list(islice(remaining, 1))
    if first_items and count_bytes(first_items[0]) <= MAX_BUFFERED_BYTES:
        first_items.extend(islice(remaining, 1))
        if len(first_items) == 1:
            yield function(first_items[0])
            return
    all_items = chain(iter(first_items), remaining)
    # Only the iterator may refer to the first items, so that they are freed once processed.
    del first_items
    worker_count = min(get_thread_count(), _MAX_WORKERS)
    pending = deque[tuple[Future[Result], int]]()
    with start_thread_pool(worker_count) as pool:
        for item in all_items:
            pending.append((pool.submit(function, item), count_bytes(item)))
            while (
                len(pending) > _QUEUED_ITEMS_PER_WORKER * worker_count
                or sum(byte_count for _, byte_count in pending) > MAX_BUFFERED_BYTES
            ):
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()


@contextmanager
def start_thread_pool(worker_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yields a pool of `worker_count` threads that each use one PyTorch thread.

    A second OpenMP team would make the first one sleep between operations.
    """
    barrier = Barrier(worker_count)

    def limit_to_one_thread(_: int) -> int:
        # The query makes PyTorch initialise this thread now, not later from the restored default.
        default_count = torch.get_num_threads()
        barrier.wait()
        torch.set_num_threads(1)
        return default_count

    with ThreadPoolExecutor(worker_count) as pool:
        with _POOL_STARTUP_LOCK, ThreadPoolExecutor(1) as temporary_pool:
            default_count = max(pool.map(limit_to_one_thread, range(worker_count)))
            # Those calls also changed the default of new threads. Restoring it from the calling
            # thread would change that thread's own count.
            temporary_pool.submit(torch.set_num_threads, default_count).result()
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
