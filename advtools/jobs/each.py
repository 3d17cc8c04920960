"""What the per-photo stages share: sharding, batching by shape, decoding ahead, parts, resuming and progress."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np
import torch

from advtools import cluster
from advtools.files import photos
from advtools.files.output import Output
from advtools.files.photos import Entry, Item
from advtools.models.contract import Detector
from advtools.progress import log, track
from advtools.settings import Runtime
from advtools.threads import ahead

Work = Callable[[list[Item], list[np.ndarray]], list[Item]]  # photos of one shape, and their pixels
BATCH_PIXELS = 50_000_000  # so that a batch of very large photos is a small one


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


def is_small(models: Sequence[Detector]) -> bool:
    """Whether a step is so short that its fixed costs matter."""
    return (
        all(model.local for model in models) and sum(p.numel() for model in models for p in model.parameters()) < 15e6
    )


def workers_for(models: Sequence[Detector], runtime: Runtime, photos: int) -> int:
    """Batches to work on at once: a small network keeps cores busier with a batch each than with one shared."""
    if models[0].device.type != "cpu" or runtime.compile or not is_small(models):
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
) -> None:
    """Run `work` on this process's share of the photos that no part holds yet, then write the file."""
    wanted, done = output.header.indices, output.done()
    planned = batches([entry for entry in entries if entry.index in wanted], size)[cluster.rank() :: cluster.size()]
    planned = [left for batch in planned if (left := [entry for entry in batch if entry.index not in done])]
    if done:
        log.info("resuming: %d of %d photos are done", len(done), len(wanted))
    run, threads = _Shrinking(work, size), torch.get_num_threads()

    def process(batch: list[tuple[Item, np.ndarray | None]]) -> list[Item]:
        torch.set_num_threads(max(1, threads // workers))
        good = [(item, pixels) for item, pixels in batch if pixels is not None]
        results = run([item for item, _ in good], [pixels for _, pixels in good])
        return sorted([*results, *(item for item, pixels in batch if pixels is None)], key=lambda item: item.index)

    decoded = ahead(lambda batch: [photos.decoded(entry.load()) for entry in batch], planned, depth=1)
    finished = ahead(process, decoded, workers) if workers > 1 else (process(batch) for batch in decoded)
    try:
        with track(label, sum(map(len, planned))) as advance, closing(decoded), closing(finished):
            for items in finished:
                output.add(items)
                advance(len(items))
    finally:
        torch.set_num_threads(threads)
    output.finish(arrays)
