import json
import shutil

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from own_model import Patches
from toys import RED, picture, read, save

from advtools import stages
from advtools.attacks.fabricate import Fabricator
from advtools.errors import InputError
from advtools.files import images, store
from advtools.files.photos import Entry
from advtools.jobs.each import batches
from advtools.models.load import load
from advtools.models.locate import locate
from advtools.models.session import gpu_count

TOY = {"model": "own_model:build", "target": RED}


def scored(file, model=TOY["model"], **options):
    return stages.evaluate(file, model, **options)["results"]


def deltas(file):
    with store.read(file) as reader:
        return {entry.info["name"]: entry.load().arrays["delta"] for entry in reader.entries}


def test_exports_keep_size_and_budget_and_still_fool(made, tmp_path):
    for path in stages.export(made.adversarial, tmp_path):
        assert 0 < np.abs(read(path) - read(made.photos / path.name)).max() <= 16
        assert RED in Patches().predictor().detect(images.decode(path.read_bytes())).labels
    assert len(list(tmp_path.iterdir())) == 5


@pytest.mark.parametrize("stage", [stages.attack, stages.universal])
@pytest.mark.parametrize(
    ("method", "preset"),
    [("tfa", "tuned"), ("tfa", "paper"), ("direct", "tuned"), ("tog", "tuned"), ("caa", "tuned"), ("noise", "tuned")],
)
def test_every_method_works_and_noise_does_not(made, tmp_path, stage, method, preset):
    (tmp_path / "a.txt").write_text("0 .3 .3 .2 .2\n0 .6 .3 .2 .2")
    attention = made.attention if method == "tfa" else None
    stage(
        made.photos,
        attention,
        **TOY,
        method=method,
        preset=preset,
        labels=tmp_path,
        eps=40,
        steps=80 if stage is stages.attack else 40,
        output=tmp_path / "a.h5",
    )
    (row,) = scored(tmp_path / "a.h5")
    assert (row["success"]["count"], row["clean"]["success"]["count"]) == (0 if method == "noise" else 5, 0)


def test_the_paper_preset_takes_every_step_of_one_level(made, tmp_path):
    stages.attack(made.photos, made.attention, made.model, preset="paper", steps=3, output=tmp_path / "a.h5")
    assert {int(np.abs(delta).max()) for delta in deltas(tmp_path / "a.h5").values()} == {3}


@settings(max_examples=12)
@given(
    st.integers(1, 300),
    st.integers(1, 300),
    st.integers(1, 255),
    st.sampled_from([stages.attack, stages.universal]),
    st.booleans(),
)
def test_any_shape_keeps_any_budget(made, tmp_path_factory, height, width, eps, stage, guided):
    folder = tmp_path_factory.mktemp("budget")
    photo = save(
        folder / "a.png", np.random.default_rng(eps).choice(np.array([0, 3, 128, 255], np.uint8), (height, width, 3))
    )
    stage(photo, made.attention if guided else None, **TOY, eps=eps, steps=3, output=folder / "a.h5")
    assert np.abs(read(stages.export(folder / "a.h5", folder / "out")[0]) - read(photo)).max() <= eps


def test_a_result_does_not_depend_on_order_batch_or_shard(made, tmp_path):
    stages.attack(sorted(made.photos.iterdir(), reverse=True), **TOY, batch_size=1, output=tmp_path / "reversed.h5")
    shards = [stages.attack(made.photos, **TOY, shard=f"{i}/2", output=tmp_path / f"{i}.h5") for i in (1, 2)]
    for file in (tmp_path / "reversed.h5", stages.merge(shards, tmp_path / "merged.h5")):
        np.testing.assert_equal(deltas(file), deltas(made.adversarial))
    other = stages.attack(made.photos, **TOY, shard="0/2", eps=3, output=tmp_path / "other.h5")
    for files, message in (
        ([shards[0]], "gap.*shard 0/2"),
        ([*shards, made.adversarial], "overlap"),
        ([shards[0], other], "differ in eps"),
    ):
        with pytest.raises(InputError, match=message):
            stages.merge(files, tmp_path / "bad.h5")
    assert not list(tmp_path.glob("bad*"))


@pytest.mark.slow
def test_a_compiled_model_is_fooled_too(made, tmp_path):
    assert (
        scored(stages.attack(made.photos / "1.png", **TOY, compile=True, output=tmp_path / "a.h5"))[0]["success"][
            "count"
        ]
        == 1
    )


@pytest.mark.parametrize(("shape", "size", "longest"), [((480, 640), 512, 512), ((3000, 4000), 10, 4)])
def test_only_large_photos_shrink_a_batch(shape, size, longest):
    entries = [Entry(index, {"shape": shape}, None) for index in range(1024)]
    assert max(map(len, batches(entries, size))) == longest


def test_running_out_of_memory_halves_the_batch(made, tmp_path, monkeypatch):
    real = Fabricator.__call__

    def limited(self, photos, *rest):
        if len(photos) > 1:
            raise torch.OutOfMemoryError
        return real(self, photos, *rest)

    monkeypatch.setattr(Fabricator, "__call__", limited)
    np.testing.assert_equal(
        deltas(stages.attack(made.photos, **TOY, output=tmp_path / "a.h5")), deltas(made.adversarial)
    )


def test_unreadable_photos_are_named_and_counted(made, tmp_path, cli):
    folder = shutil.copytree(made.photos, tmp_path / "photos")
    (folder / "empty.jpg").touch()
    (folder / "cut.png").write_bytes((folder / "1.png").read_bytes()[:9000])
    for stage in ("attack", "universal"):
        ran = cli(stage, folder, "--model", made.model, "--target", "RED-patch", "--steps", 9, "-o", tmp_path / "a.h5")
        assert ran.code == 0 and "cut.png" in ran.err and "empty.jpg" in ran.err
        (row,) = scored(tmp_path / "a.h5")
        assert (row["photos"], [photo["name"] for photo in row["unreadable"]]) == (5, ["cut.png", "empty.jpg"])


def test_a_universal_perturbation_is_scored_only_on_photos_it_never_saw(made, tmp_path):
    unseen = [save(tmp_path / f"{seed}.png", picture(seed, (50 + seed * 9, 200))) for seed in (11, 12)]
    (row,) = scored(made.universal, images=[*unseen, made.photos / "1.png"])
    assert (row["scored_on"], row["photos"], row["also_fitted"], row["success"]["count"]) == ("unseen", 2, 1, 2)
    assert scored(made.universal, images=made.photos)[0]["scored_on"] == "fitted"


def test_transfer_and_ensembles(made, tmp_path, cli):
    both = [made.model, "toys:Dim"]
    stages.attack(made.photos, model=both, target=RED, eps=40, output=tmp_path / "both.h5")
    rows = scored([made.adversarial, tmp_path / "both.h5"], both)
    assert [(row["transfer"], row["success"]["count"]) for row in rows] == [
        (False, 5),
        (True, 0),
        (False, 5),
        (False, 5),
    ]
    assert "Success on each model" in cli("evaluate", made.adversarial, "--model", both[0], "--model", both[1]).out


def test_an_adaptive_attack_beats_the_defence_that_stopped_a_plain_one(made, tmp_path):
    plain, adapted = (
        stages.attack(made.photos, **TOY, eps=24, defence=own, output=tmp_path / f"{len(own)}.h5")
        for own in ([], ["bits:2"])
    )
    first, second = (scored(file, defence="bits:2")[1] for file in (plain, adapted))
    assert second["success"]["count"] == 5 and second["box_ap"]["clean"] is not None
    assert any("overrates" in line for line in first["warnings"]) and not second["warnings"]


@pytest.mark.parametrize(
    ("file", "model", "message"), [("adversarial", "own_model:build", "budget"), ("hidden", "toys:People", "mask")]
)
def test_the_evaluator_distrusts_the_file(made, tmp_path, file, model, message):
    path = shutil.copy(getattr(made, file), tmp_path)
    with h5py.File(path, "a") as opened:
        opened["items/000001/delta"][90, 120, 0] = 17
    with pytest.raises(InputError, match=f"breaks its {message}"):
        scored(path, model)


def test_doubts_and_the_gate(made, tmp_path, cli):
    def gated(file, model=made.model, limit=0.1):
        return cli("evaluate", file, "--model", model, "--fail-above", limit, "--json", "-")

    tripped = gated(made.adversarial)
    assert (tripped.code, gated(made.adversarial, limit=1).code) == (3, 0)
    assert json.loads(tripped.out)["results"][0]["provider"] == f"{'CUDA' if gpu_count() else 'CPU'}ExecutionProvider"
    assert (
        cli(
            "attack",
            made.photos / "1.png",
            "--model",
            "toys:Blind",
            "--target",
            RED,
            "--steps",
            2,
            "-o",
            tmp_path / "a.h5",
        ).code
        == 0
    )
    blind = gated(tmp_path / "a.h5", "toys:Blind")
    assert blind.code == 1 and all(
        text in blind.err for text in ("gradient was zero", "finds no objects", "noise does as well")
    )


def test_a_photo_that_shows_the_target_is_counted_apart(made, tmp_path):
    (row,) = scored(stages.attack([made.guide, made.photos / "1.png"], **TOY, output=tmp_path / "a.h5"))
    assert (row["already_present"], row["success"]["of"]) == (1, 1)


@pytest.mark.parametrize(
    ("options", "under"), [({"eps": 4}, []), ({"eps": 8, "eot": True}, ["jpeg:75"]), ({"eps": 16, "guided": True}, [])]
)
def test_real_weights(assets, tmp_path, options, under):
    model, photos = assets / "models/yolov5n.pt", sorted((assets / "data/coco-fit/images").iterdir())[:4]
    options = dict(options)
    if options.pop("guided", False):
        stages.extract_features(assets / "data/guides/cat.jpg", model, output=tmp_path / "f.h5")
        options["attention"] = stages.attention(tmp_path / "f.h5", "cat", output=tmp_path / "g.h5")
    file = stages.attack(photos, model=model, target="cat", output=tmp_path / "a.h5", **options)
    for backend in ("onnx", "torch"):
        assert {row["placed"]["count"] for row in scored(file, None, corrupt=under, backend=backend)} == {4}


def test_a_48_megapixel_photo(assets, tmp_path, bus):
    import cv2

    model, photo = assets / "models/yolov5n.pt", save(tmp_path / "big.jpg", cv2.resize(bus, (6000, 8000)))
    stages.attack(photo, model=model, target="cat", eps=8, output=tmp_path / "a.h5")
    pixels = images.decode(stages.export(tmp_path / "a.h5", tmp_path / "out")[0].read_bytes())
    assert cv2.absdiff(pixels, images.decode(photo.read_bytes())).max() <= 8
    assert "cat" in load(locate(model)).predictor().detect(pixels).labels
