"""Processes that share one job. All run the same code, and only the main process writes.

A single process is a group of one, so callers need no special case for it.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from itertools import islice
from typing import Any

import torch
from torch import distributed

from slotseg.core.errors import SlotsegError, format_option
from slotseg.core.hardware import Hardware, select_hardware
from slotseg.core.progress import console

_ITEMS_PER_SHARD = 16


class ProcessGroup:
    """Collective operations. Every process must call them in the same order.

    Attributes:
        fabric: The Lightning Fabric object while there are several processes, otherwise None.
    """

    def __init__(self) -> None:
        self.fabric: Any = None

    @property
    def rank(self) -> int:
        """The index of this process over all machines."""
        return self.fabric.global_rank if self.fabric else 0

    @property
    def world_size(self) -> int:
        """The number of processes over all machines."""
        return self.fabric.world_size if self.fabric else 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is the process that writes files and messages."""
        return self.rank == 0

    def gather[Result](self, function: Callable[[], Result]) -> list[Result]:
        """Calls `function` in each process, and returns all results in the order of the ranks.

        A `SlotsegError` or `OSError` in one process is raised in all.
        """
        if self.world_size == 1:
            return [function()]
        outcomes: list[Any] = [None] * self.world_size
        try:
            outcome: Any = function()
        except SlotsegError as error:
            outcome = SlotsegError(str(error))
        except OSError as error:
            outcome = error
        distributed.all_gather_object(outcomes, outcome)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def run_on_main(self, function: Callable[[], object]) -> None:
        """Calls `function` in the main process, between two barriers.

        All processes therefore see its changes to the disk at the same line of code.
        """

        def call_function() -> None:
            function()

        self.gather(lambda: None)
        self.broadcast_result(call_function)

    def broadcast_result[Result](self, function: Callable[[], Result]) -> Result:
        """Calls `function` in the main process, and returns its result in every process."""
        return self.gather(lambda: [function()] if self.is_main_process else [])[0][0]

    @contextmanager
    def enter_on_main[Value](
        self, context: AbstractContextManager[Value]
    ) -> Iterator[Value | None]:
        """Enters `context` and yields its value in the main process; yields None in the others."""
        with ExitStack() as stack:
            values: list[Value] = []
            self.run_on_main(lambda: values.append(stack.enter_context(context)))
            yield values[0] if values else None

    def map_sharded[Item, Result](
        self,
        process_items: Callable[[Iterable[Item]], Iterable[tuple[Item, Result]]],
        items: Iterable[Item],
    ) -> Iterator[tuple[Item, Result]]:
        """Divides `items` among the processes, and yields all results in order in each of them.

        Args:
            process_items: Yields each item that it is given, with its result.
            items: The same sequence in every process.
        """
        if self.world_size == 1:
            yield from process_items(items)
            return
        remaining = iter(items)
        while chunk := list(islice(remaining, _ITEMS_PER_SHARD * self.world_size)):
            shard_results = self.gather(
                lambda: [result for _, result in process_items(chunk[self.rank :: self.world_size])]
            )
            for index, item in enumerate(chunk):
                position, rank = divmod(index, self.world_size)
                yield item, shard_results[rank][position]


processes = ProcessGroup()


@contextmanager
def launch_processes(device: str, devices: int | None) -> Iterator[Hardware]:
    """Starts processes on this machine, or joins those that torchrun has started.

    Args:
        device: The device type, as for `select_hardware`.
        devices: The number of processes on this machine. With None, this process works alone.

    Yields:
        The hardware of this process.

    Raises:
        SlotsegError: The machine has fewer than `devices` devices of this type.
    """
    hardware = select_hardware(device)
    device_counts = {"cuda": torch.cuda.device_count(), "cpu": os.cpu_count() or 1, "mps": 1}
    max_devices = device_counts[hardware.device.type]
    if devices is not None and not 1 <= devices <= max_devices:
        raise SlotsegError(
            f"This machine allows {format_option('devices')} from 1 to {max_devices}, "
            f"not {devices}."
        )
    if devices is None or max(devices, _get_launcher_world_size()) == 1:
        yield hardware
        return
    processes.fabric = _launch_fabric(hardware.device.type, devices)
    console.quiet = not processes.is_main_process
    try:
        yield hardware._replace(device=processes.fabric.device)
    finally:
        processes.fabric = None
        console.quiet = False


def _get_launcher_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


@cache
def _launch_fabric(accelerator: str, devices: int) -> Any:
    # Fabric is slow to import, and a single process does not need it.
    from lightning_fabric import Fabric
    from lightning_fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
    from lightning_fabric.strategies import DDPStrategy

    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    # Inside a SLURM job, Fabric would otherwise wait for processes that only srun starts.
    launcher = TorchElasticEnvironment if TorchElasticEnvironment.detect() else LightningEnvironment
    # Fabric's own mixed precision stays off, because it would also round coordinates.
    fabric = Fabric(
        plugins=launcher(),
        accelerator=accelerator,
        devices=devices,
        num_nodes=max(1, _get_launcher_world_size() // devices),
        strategy=DDPStrategy(forward_sync_buffers=False, find_unused_parameters=True),
    )
    fabric.launch()
    return fabric
