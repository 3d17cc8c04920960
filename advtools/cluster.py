"""Sharing work out: `--shard i/n` for job arrays, torch.distributed under `torchrun`."""

import functools
import os
import re
from datetime import timedelta
from types import ModuleType
from typing import TYPE_CHECKING

from advtools.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor


def parse_shard(text: str | None) -> tuple[int, int]:
    """`i/n`, counted from 0 or from 1: `n/n` is the same shard as `0/n`."""
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text or "0/1")
    if not match or not int(match[2]) >= max(int(match[1]), 1):
        raise InputError(f"--shard takes i/n with i from 0 to n-1 (or 1 to n), not '{text}'")
    return int(match[1]) % int(match[2]), int(match[2])


def size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "MASTER_ADDR" in os.environ else 1


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if size() > 1 else 0


@functools.cache
def _group() -> ModuleType:
    import torch.distributed as dist

    # A process that finishes its photos early waits for the slowest, which may take hours.
    dist.init_process_group("gloo", timeout=timedelta(days=7))
    return dist


def barrier() -> None:
    if size() > 1:
        _group().barrier()


def total(tensor: "Tensor") -> "Tensor":
    """The sum of a tensor over all processes."""
    if size() > 1:
        tensor = tensor.contiguous()
        _group().all_reduce(tensor)
    return tensor
