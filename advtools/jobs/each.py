"""What the per-photo stages share: sharding, batching by shape, decoding ahead, parts, resuming and progress."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
import torch

from advtools import cluster
from advtools.batching import cut, grouped
from advtools.files import photos
from advtools.files.images import Shape
from advtools.files.output import Output
from advtools.files.photos import Entry, Item
from advtools.models.contract import Detector
from advtools.progress import log, track
from advtools.settings import Runtime
from advtools.threads import ahead, cores

type Work = Callable[[list[Item], list[np.ndarray]], list[Item]]  # a batch of photos, and their pixels
type Order = Callable[[Shape], Any]
# A batch of very large photos is a small one: it holds so many pixels, or else so many for each of its places.
BATCH_PIXELS, PLACE_PIXELS = 50_000_000, 640 * 640


def batches(entries: Sequence[Entry], size: int, order: Order | None = None, workers: int = 1) -> list[Sequence[Entry]]:
    """Photos of one shape; or, with an `order` of shapes, neighbours in it, shared evenly among the workers."""

    def most(entry: Entry) -> int:
        return max(1, min(size, max(BATCH_PIXELS, size * PLACE_PIXELS) // math.prod(entry.shape or [1])))

    if order is None:
        groups = grouped(entries, lambda entry: entry.shape, len(entries))
    else:
        ordered = sorted(entries, key=lambda entry: order(entry.shape or (1, 1)))
        groups = grouped(ordered, lambda entry: most(entry).bit_length(), len(entries))
    planned = [batch for group in groups for batch in cut(group, min(map(most, group)), workers if order else 1)]
    return planned if order else sorted(planned, key=lambda batch: batch[0].index)


class _Shrinking:
    """Runs `work`, on smaller batches from the first time that the device runs out of memory."""

    def __init__(self, work: Work, size: int) -> None:
        self.work, self.size = work, size

    def __call__(self, items: list[Item], pixels: list[np.ndarray]) -> list[Item]:
        done: list[Item] = []
        while len(done) < len(items):
            part = slice(len(done), len(done) + self.size)
            try:
                done += self.work(items[part], pixels[part])
            except torch.OutOfMemoryError:
                if len(items[part]) == 1:
                    raise
                self.size = len(items[part]) // 2
                log.info("out of memory: going on with batches of %d", self.size)
        return done


def workers_for(models: Sequence[Detector], runtime: Runtime, photos: int) -> int:
    """Batches to work on at once: a small network keeps cores busier with a batch each than with one shared."""
    if models[0].device.type != "cpu" or runtime.compile or not all(model.small for model in models):
        return 1
    return max(1, min(4, torch.get_num_threads(), photos // 2))


def each_photo(
    output: Output,
    entries: Sequence[Entry],
    work: Work,
    label: str,
    size: int = 1,
    arrays: dict[str, np.ndarray] | None = None,
    workers: int = 1,
    order: Order | None = None,
) -> None:
    """Run `work` on this process's share of the photos that no part holds yet, then write the file."""
    wanted, done = output.header.indices, output.done()
    planned = batches([entry for entry in entries if entry.index in wanted], size, order, workers * cluster.size())
    planned = planned[cluster.rank() :: cluster.size()]
    planned = [left for batch in planned if (left := [entry for entry in batch if entry.index not in done])]
    if done:
        log.info("resuming: %d of %d photos are done", len(done), len(wanted))
    run, threads = _Shrinking(work, size), torch.get_num_threads()

    def process(batch: list[tuple[Item, np.ndarray | None]]) -> list[Item]:
        torch.set_num_threads(max(1, threads // workers))
        good = [(item, pixels) for item, pixels in batch if pixels is not None]
        results = run([item for item, _ in good], [pixels for _, pixels in good])
        return sorted([*results, *(item for item, pixels in batch if pixels is None)], key=lambda item: item.index)

    def store(items: list[Item]) -> int:
        output.add(items)
        return len(items)

    readers = max(1, min(cores() // 2, size // 8))  # a GPU's batch takes longer to decode than to attack
    queue = (entry for batch in planned for entry in batch)
    longest = max(map(len, planned), default=1)
    each = ahead(lambda entry: photos.decoded(entry.load()), queue, readers, -(-longest // readers))
    decoded = (list(islice(each, len(batch))) for batch in planned)
    if workers > 1:
        stored = ahead(lambda batch: store(process(batch)), decoded, workers, depth=1, in_order=False)
    else:
        finished = map(process, decoded)
        stored = ahead(store, finished, depth=1) if readers > 1 else (store(items) for items in finished)
    try:
        with track(label, sum(map(len, planned))) as advance, closing(each), closing(stored):
            for count in stored:
                advance(count)
    finally:
        torch.set_num_threads(threads)
    output.finish(arrays)
