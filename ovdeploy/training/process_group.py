"""This process's place among those that train one model. The first evaluates, decides and writes."""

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
    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @classmethod
    def from_torchrun(cls) -> ProcessGroup | None:
        if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "MASTER_ADDR" not in os.environ:
            return None
        return cls(*(int(os.environ.get(name, "0")) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))

    @contextlib.contextmanager
    def joined(self, meeting_point: Path | None) -> Iterator[ProcessGroup]:
        """They meet in a file, or else where torchrun's variables say."""
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and distributed.is_nccl_available() else "gloo"
        # Not a file:// address, in which torch misreads spaces and accents.
        store = distributed.FileStore(str(meeting_point), self.size) if meeting_point else None  # type: ignore[attr-defined]
        distributed.init_process_group(backend, None, _TIMEOUT, self.size, self.rank, store)
        try:
            yield self
        finally:
            distributed.destroy_process_group()

    def broadcast(self, value: T) -> T:
        """The main process's value, in every process."""
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box, 0, device=torch.device("cpu"))
        return box[0]

    def mean(self, value: float) -> float:
        total = torch.tensor(value, dtype=torch.float64)
        if self.size > 1:
            distributed.all_reduce(total)
        return total.item() / self.size
