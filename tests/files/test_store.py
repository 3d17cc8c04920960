import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from advtools import stages
from advtools.errors import InputError
from advtools.files import store
from advtools.files.header import KINDS, Header
from advtools.files.photos import Item

FIXTURES = Path(__file__).parents[1] / "fixtures/v1"


@given(
    st.lists(
        st.tuples(st.text(), arrays(st.sampled_from(["u1", "i1", "i2", "f4"]), array_shapes(max_dims=3))), max_size=3
    )
)
def test_round_trip(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("trip") / "file.h5"
    items = [
        Item(i, {"name": name, "sha256": "0", "shape": [1, 1]}, {"delta": array})
        for i, (name, array) in enumerate(rows)
    ]
    header = Header("adversarial", {"note": "é" * 70_000}, total=len(items))
    store.write(path, header, items=items)
    with store.read(path) as reader:
        assert reader.header == header
        for entry, item in zip(reader.entries, items, strict=True):
            assert entry.info == item.info
            np.testing.assert_array_equal(entry.load().arrays["delta"], item.arrays["delta"], strict=True)


def virtual(file, other):
    layout = h5py.VirtualLayout((4,), "u1")
    layout[:] = h5py.VirtualSource(other, "x", (4,))
    file.create_virtual_dataset("arrays/x", layout)


HOSTILE = {
    "is a link": lambda file, other: file.__setitem__("items/000000/x", h5py.ExternalLink(other, "/")),
    "x is a link": lambda file, other: file.__setitem__("x", h5py.SoftLink("/header")),
    "external storage": lambda file, other: file.create_dataset("arrays/x", (4,), "u1", external=[(other, 0, 4)]),
    "virtual": virtual,
    "oversized": lambda file, other: file.create_dataset("arrays/x", (10**6, 10**6), "u1", chunks=(10, 10)),
    "oversized array of 900": lambda file, other: file.create_dataset("arrays/x", (900_000_000,), "u1"),
    "plug-in": lambda file, other: file.create_dataset("arrays/x", data=np.zeros(9), compression="lzf"),
    "neither numbers": lambda file, other: file.__setitem__("arrays/x", "text"),
    "upgrade": lambda file, other: file.attrs.__setitem__("format_version", 2),
    "not one of advtools": lambda file, other: file.attrs.__delitem__("format"),
    "damaged": lambda file, other: file.__delitem__("header"),
    "incomplete": lambda file, other: file.__delitem__("items/000001"),
}


def hostile(made, folder, fault):
    path = shutil.copy(made.adversarial, folder / "theirs.h5")
    with h5py.File(path, "a") as file:
        HOSTILE[fault](file, str(made.features))
    return path


@pytest.mark.parametrize("fault", HOSTILE)
def test_other_peoples_files_are_refused(made, tmp_path, fault):
    with pytest.raises(InputError, match=fault):
        stages.inspect(hostile(made, tmp_path, fault))


def test_an_oversized_file_is_refused_under_a_memory_cap(made, tmp_path):
    command = ["bash", "-c", 'ulimit -d 800000; OPENBLAS_NUM_THREADS=1 "$0" -m advtools evaluate "$1"', sys.executable]
    ended = subprocess.run(
        [*command, hostile(made, tmp_path, "oversized array of 900")], capture_output=True, text=True
    )
    assert ended.returncode == 2 and "oversized" in ended.stderr


@given(st.floats(0, 0.999))
def test_a_truncated_file_is_refused(made, share):
    data, path = made.adversarial.read_bytes(), made.root / "cut.h5"
    path.write_bytes(data[: int(len(data) * share)])
    with pytest.raises(InputError):
        stages.inspect(path)


def test_a_flipped_bit_is_noticed(made, tmp_path):
    data = bytearray(made.adversarial.read_bytes())
    data[data.index((made.photos / "1.png").read_bytes()[100:140])] ^= 1
    (tmp_path / "flipped.h5").write_bytes(data)
    with pytest.raises(InputError, match="damaged"):
        stages.export(tmp_path / "flipped.h5", tmp_path / "out")


@pytest.mark.parametrize("kind", KINDS)
def test_files_of_format_version_1_open_whole(kind):
    with store.read(FIXTURES / f"{kind}.h5", kind) as reader:
        assert [entry.load().pixels().shape for entry in reader.entries] == [(48, 64, 3)]
        assert all(array.size for array in reader.arrays.values())


def test_files_of_format_version_1_still_work(tmp_path):
    toy = "own_model:build"
    rows = stages.evaluate([FIXTURES / "adversarial.h5", FIXTURES / "universal.h5"], toy)["results"]
    assert [row["success"]["count"] for row in rows] == [1, 1]
    stages.select_style(FIXTURES / "clothes.h5", strategy="random", output=tmp_path / "styled.h5")
    stages.eot_attack(FIXTURES / "styled.h5", "toys:People", tmp_path / "hidden.h5", steps=1)
    assert len(stages.export(tmp_path / "hidden.h5", tmp_path / "out")) == 1
