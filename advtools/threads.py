"""Working ahead in threads, with bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ahead(work: Callable[[A], B], inputs: Iterable[A], workers: int = 1, depth: int = 2) -> Generator[B, None, None]:
    """`map`, in order, with at most `depth` inputs a worker under way."""
    pending: deque[Future[B]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for value in inputs:
            pending.append(pool.submit(work, value))
            if len(pending) > workers * depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
