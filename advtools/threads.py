"""Working ahead in threads, with bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ahead[A, B](
    work: Callable[[A], B], inputs: Iterable[A], workers: int = 1, depth: int = 2, in_order: bool = True
) -> Generator[B]:
    """`map`, with at most `depth` inputs a worker under way. Out of order, a slow one holds up no other."""
    pending: deque[Future[B]] = deque()
    pool = ThreadPoolExecutor(workers)

    def take() -> B:
        pending.remove(future := pending[0] if in_order else next(as_completed(pending)))
        return future.result()

    try:
        for value in inputs:
            pending.append(pool.submit(work, value))
            if len(pending) > workers * depth:
                yield take()
        while pending:
            yield take()
    finally:
        pool.shutdown(cancel_futures=True)
