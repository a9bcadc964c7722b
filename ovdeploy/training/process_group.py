"""Connects the processes that train one model, and passes values between them."""

from __future__ import annotations

import contextlib
import datetime
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from torch import distributed

T = TypeVar("T")
# The others wait while the main one exports and scores. A process that dies is still noticed at once.
_TIMEOUT = datetime.timedelta(hours=12)


@dataclass(frozen=True)
class ProcessGroup:
    """This process's place among those that train one model.

    Attributes:
        rank: Its number among all of them, from zero.
        size: How many there are.
        local_rank: Its number among those on this machine.
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @property
    def is_main(self) -> bool:
        """Whether this is the first process, which evaluates, decides and writes."""
        return self.rank == 0

    @classmethod
    def from_torchrun(cls) -> ProcessGroup | None:
        """Return the group that torchrun's environment variables describe, or None if it started no group."""
        if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "MASTER_ADDR" not in os.environ:
            return None
        return cls(*(int(os.environ.get(name, "0")) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))

    @contextlib.contextmanager
    def joined(self, meeting_point: Path | None) -> Iterator[ProcessGroup]:
        """Connect the processes during the block, through the file `meeting_point` or else as torchrun says."""
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and distributed.is_nccl_available() else "gloo"
        # Not a file:// address, in which torch misreads spaces and accents.
        store = distributed.FileStore(str(meeting_point), self.size) if meeting_point else None  # type: ignore[attr-defined]
        distributed.init_process_group(backend, timeout=_TIMEOUT, world_size=self.size, rank=self.rank, store=store)
        try:
            yield self
        finally:
            distributed.destroy_process_group()

    def broadcast(self, value: T) -> T:
        """Return the main process's `value` in every process. All of them must call this."""
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box, 0, device=torch.device("cpu"))
        return box[0]

    def mean(self, value: float) -> float:
        """Return the mean of `value` over the processes. All of them must call this."""
        total = torch.tensor(value, dtype=torch.float64)
        if self.size > 1:
            distributed.all_reduce(total)
        return total.item() / self.size
