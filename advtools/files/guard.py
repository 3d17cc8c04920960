"""Refuse HDF5 features that would read other files, load plug-ins or exhaust memory."""

import math
from collections.abc import Iterable

import h5py
from h5py import h5d, h5l, h5o, h5t, h5z

MAX_ARRAY_BYTES = 1_300_000_000  # a 16-bit perturbation of the largest photo
MAX_TEXT_BYTES = 16 << 20
_BEST_DEFLATE = 1100  # no deflate stream expands more than this
_FILTERS = {h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32}


def check(file: h5py.File) -> None:
    """Raise ValueError unless every object is a plain group or array, stored in this file at about its size."""
    links: list[tuple[bytes, int]] = []
    file.id.links.visit(lambda name, info: links.append((name, info.type)), info=True)
    if linked := [name for name, kind in links if kind != h5l.TYPE_HARD]:
        raise ValueError(f"{linked[0].decode(errors='replace')} is a link")
    size = file.id.get_filesize()
    for name, _ in links:
        node = h5o.open(file.id, name)
        if isinstance(node, h5d.DatasetID) and (fault := _fault(node, size)):
            raise ValueError(f"{name.decode(errors='replace')} {fault}")


def check_together(arrays: Iterable[h5py.Dataset]) -> None:
    """Raise ValueError if arrays that are read at once would not fit beside each other."""
    if sum(array.nbytes for array in arrays) > 2 * MAX_ARRAY_BYTES:
        raise ValueError("its arrays are oversized")


def _fault(array: h5d.DatasetID, file_size: int) -> str | None:
    plan, kind = array.get_create_plist(), array.get_type()
    if plan.get_layout() == h5d.VIRTUAL:
        return "is a virtual data set"
    if plan.get_external_count():
        return "uses external storage"
    if any(plan.get_filter(i)[0] not in _FILTERS for i in range(plan.get_nfilters())):
        return "needs a filter plug-in"
    text = kind.get_class() == h5t.STRING and not kind.is_variable_str()
    if not text and kind.get_class() not in (h5t.INTEGER, h5t.FLOAT):
        return "holds neither numbers nor fixed-length text"
    chunk = plan.get_chunk() if plan.get_layout() == h5d.CHUNKED else ()
    declared = max(math.prod(array.shape or ()), math.prod(chunk)) * kind.get_size()
    stored = min(array.get_storage_size(), file_size)
    if declared > min(MAX_TEXT_BYTES if text else MAX_ARRAY_BYTES, stored * _BEST_DEFLATE + 4096):
        return f"declares an oversized array of {declared:,} bytes"
    return None
