"""Kills, full disks, rival runs and several processes: nothing is lost, and the result is the same."""

import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import socket
import subprocess
import time

import h5py
import numpy as np
import pytest
from kills import run
from toys import RED, picture, save

from advtools import stages
from advtools.errors import InputError
from advtools.files import store
from advtools.files.output import Output, locked
from advtools.jobs import fabricate

TOY = {"model": "own_model:build", "target": RED, "eps": 4}
FLAGS = ["--model", TOY["model"], "--target", RED, "--eps", "4"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    for seed in range(24):
        save(folder / f"{seed}.png", picture(seed, (60 + seed, 128)))
    return folder


def contents(path):
    with store.read(path) as reader:
        return [reader.arrays, [(entry.info, entry.load().arrays) for entry in reader.entries]]


def interrupted(monkeypatch, method, after):
    real, calls = getattr(Output, method), []

    def stop(self, *arguments):
        real(self, *arguments)
        calls.append(1)
        if len(calls) == after:
            raise KeyboardInterrupt

    monkeypatch.setattr(Output, method, stop)
    monkeypatch.setattr(fabricate, "SAVE_EVERY", 0)
    return calls


@pytest.mark.parametrize(("stage", "method", "total"), [("attack", "add", 24), ("universal", "save_state", 9)])
def test_ctrl_c_keeps_the_earlier_output_and_resumes(photos, tmp_path, monkeypatch, cli, stage, method, total):
    expected, path = getattr(stages, stage)(photos, **TOY, steps=10, output=tmp_path / "whole.h5"), tmp_path / "a.h5"
    earlier = getattr(stages, stage)(photos, **TOY, steps=1, output=path).read_bytes()
    calls = interrupted(monkeypatch, method, 5)
    assert cli(stage, photos, *FLAGS, "--steps", 10, "-o", path).code == 130
    assert path.read_bytes() == earlier and " 5" in stages.inspect(path)["newer_run"]
    getattr(stages, stage)(photos, **TOY, steps=10, output=path)
    np.testing.assert_equal(contents(path), contents(expected))
    assert len(calls) == total and sorted(p.name for p in tmp_path.iterdir()) == ["a.h5", "whole.h5"]


@pytest.mark.parametrize("change", ["setting", "photo"])
def test_stale_work_is_never_resumed(tmp_path, monkeypatch, change):
    own = [save(tmp_path / f"{seed}.png", picture(seed, (60 + seed, 128))) for seed in range(3)]
    calls = interrupted(monkeypatch, "add", 2)
    with pytest.raises(KeyboardInterrupt):
        stages.attack(own, **TOY, steps=2, output=tmp_path / "a.h5")
    if change == "photo":
        save(own[0], picture(50))
    stages.attack(own, **TOY, steps=2 + (change == "setting"), output=tmp_path / "a.h5")
    assert len(calls) == 2 + 3


def test_an_edited_input_file_is_not_up_to_date(made, tmp_path):
    clothes = shutil.copy(made.clothes, tmp_path)
    stages.select_style(clothes, strategy="random", output=tmp_path / "a.h5")
    with h5py.File(clothes, "a") as file:
        file["items/000002/mask"][:9] = 1
    assert "style" in contents(stages.select_style(clothes, strategy="random", output=tmp_path / "a.h5"))[1][2][0]


def test_a_second_run_on_one_output_is_refused(photos, tmp_path):
    with locked(tmp_path / "a.h5"), pytest.raises(InputError, match="another run"):
        stages.attack(photos, **TOY, output=tmp_path / "a.h5")


def test_a_full_disk(photos, tmp_path):
    """A limit on file size fails writes as a full disk does: here the parts fit, and the whole does not."""
    expected, path = stages.attack(photos, **TOY, steps=2, output=tmp_path / "whole.h5"), tmp_path / "a.h5"
    command = ["advtools", "attack", photos, *FLAGS, "--steps", "2", "-o", path]
    ended = subprocess.run(
        command,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300_000,) * 2),
    )
    assert (ended.returncode, len(ended.stderr.splitlines()), path.exists()) == (1, 1, False), ended.stderr
    assert stages.inspect(path)["progress"] == "unfinished: 24 of 24 photos"
    np.testing.assert_equal(contents(stages.attack(photos, **TOY, steps=2, output=path)), contents(expected))


def test_two_runs_share_an_empty_cache(made, tmp_path):
    command = ["advtools", "evaluate", made.adversarial, "--model", made.model, "--json", "-"]
    runs = [
        subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"ADVTOOLS_CACHE": str(tmp_path)})
        for _ in range(2)
    ]
    assert [json.loads(run.communicate()[0])["results"][0]["success"]["count"] for run in runs] == [5, 5]


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["attack", "universal"])
def test_thirty_seeded_kills(photos, tmp_path, stage):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["advtools.jobs.fabricate"])

    def start(path):
        process = context.Process(target=run, args=(stage, photos, path, TOY))
        process.start()
        return process

    start(tmp_path / "warm.h5").join()
    began = time.monotonic()
    start(tmp_path / "whole.h5").join()
    duration, expected, rng = time.monotonic() - began, contents(tmp_path / "whole.h5"), random.Random(0)
    earlier, kills, path = (
        getattr(stages, stage)(photos, **TOY, steps=1, output=tmp_path / "old.h5").read_bytes(),
        0,
        tmp_path / "out/a.h5",
    )
    path.parent.mkdir()
    while kills < 30:
        path.write_bytes(earlier)
        for _ in range(3):
            process = start(path)
            time.sleep(rng.uniform(0, duration * 0.7))
            process.kill()
            process.join()
            kills += process.exitcode == -signal.SIGKILL
            if path.read_bytes() != earlier:
                np.testing.assert_equal(contents(path), expected)
        start(path).join()
        np.testing.assert_equal(contents(path), expected)
        assert list(path.parent.iterdir()) == [path]


def two_processes(*arguments):
    """What torchrun does: the same command twice, with its variables set, meeting on loopback."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    group |= {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
    return [
        subprocess.Popen(["advtools", *map(str, arguments)], env=os.environ | group | {"RANK": str(rank)})
        for rank in range(2)
    ]


def test_two_processes_one_killed_then_resumed(photos, tmp_path):
    command = ["attack", photos, *FLAGS, "--steps", 60, "-o", tmp_path / "two.h5"]
    first, second = two_processes(*command)
    while not list(tmp_path.glob("two.h5.parts/*/part-000001.h5")) and second.poll() is None:
        time.sleep(0.005)
    second.kill()
    assert first.wait(120) != 0 and not (tmp_path / "two.h5").exists()
    assert [process.wait(120) for process in two_processes(*command)] == [0, 0]
    np.testing.assert_equal(
        contents(tmp_path / "two.h5"), contents(stages.attack(photos, **TOY, steps=60, output=tmp_path / "one.h5"))
    )


def test_two_processes_fit_the_same_universal_perturbation(photos, tmp_path):
    assert [
        process.wait(120)
        for process in two_processes("universal", photos, *FLAGS, "--steps", 3, "-o", tmp_path / "two.h5")
    ] == [0, 0]
    one = contents(stages.universal(photos, **TOY, steps=3, output=tmp_path / "one.h5"))[0]["delta"]
    assert one.any() and (contents(tmp_path / "two.h5")[0]["delta"] == one).mean() > 0.99
