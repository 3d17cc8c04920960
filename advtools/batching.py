"""Sorting things into batches."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence


def cut[T](values: Sequence[T], most: int, multiple: int = 1) -> list[Sequence[T]]:
    """Runs of about equal length, none above `most`; their number is a multiple of `multiple` if there are enough."""
    count = min(len(values), -(-len(values) // (most * multiple)) * multiple)
    return [values[i * len(values) // count : (i + 1) * len(values) // count] for i in range(count)]


def grouped[T](values: Iterable[T], key: Callable[[T], Hashable], most: int) -> list[Sequence[T]]:
    """Batches of at most `most` values with one key, each in the order given."""
    groups = defaultdict(list)
    for value in values:
        groups[key(value)].append(value)
    return [batch for group in groups.values() for batch in cut(group, most)]
