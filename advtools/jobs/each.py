"""What the per-photo stages share: sharding, batching by shape, decoding ahead, parts, resuming and progress."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch

from advtools import cluster
from advtools.files import photos
from advtools.files.output import Output
from advtools.files.photos import Entry, Item
from advtools.progress import log, track
from advtools.threads import ahead

Work = Callable[[list[Item], list[np.ndarray]], list[Item]]  # photos of one shape, and their pixels
BATCH_PIXELS = 100_000_000  # so that a batch of very large photos is a small one


def batches(entries: Sequence[Entry], size: int) -> list[list[Entry]]:
    by_shape = defaultdict(list)
    for entry in entries:
        by_shape[entry.shape].append(entry)
    planned = []
    for shape, group in by_shape.items():
        most = max(1, min(size, BATCH_PIXELS // int(np.prod(shape or 1))))
        count = -(-len(group) // most)
        planned += [group[i * len(group) // count : (i + 1) * len(group) // count] for i in range(count)]
    return sorted(planned, key=lambda batch: batch[0].index)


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


def each_photo(
    output: Output,
    entries: Sequence[Entry],
    work: Work,
    label: str,
    size: int = 1,
    arrays: dict[str, np.ndarray] | None = None,
) -> None:
    """Run `work` on this process's share of the photos that no part holds yet, then write the file."""
    wanted, done = output.header.indices, output.done()
    planned = batches([entry for entry in entries if entry.index in wanted], size)[cluster.rank() :: cluster.size()]
    planned = [left for batch in planned if (left := [entry for entry in batch if entry.index not in done])]
    if done:
        log.info("resuming: %d of %d photos are done", len(done), len(wanted))
    run = _Shrinking(work, size)
    with track(label, sum(map(len, planned))) as advance:
        for batch in ahead(lambda batch: [photos.decoded(entry.load()) for entry in batch], planned, depth=1):
            good = [(item, pixels) for item, pixels in batch if pixels is not None]
            results = run([item for item, _ in good], [pixels for _, pixels in good])
            output.add(
                sorted([*results, *(item for item, pixels in batch if pixels is None)], key=lambda item: item.index)
            )
            advance(len(batch))
    output.finish(arrays)
