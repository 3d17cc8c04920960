import numpy as np
import pytest
import seeded
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import picture, read, save

from advtools import stages
from advtools.attacks.fashion import WELL_HIDDEN
from advtools.attacks.vanish import Vanish
from advtools.errors import InputError
from advtools.fashion.coloriser import Coloriser
from advtools.files import images, store
from advtools.models import hub

MODEL, RESNET = "toys:People", "timm/resnet18.a1_in1k"


def changes(file):
    with store.read(file) as reader:
        return np.stack([entry.load().arrays["delta"] for entry in reader.entries])


def test_people_vanish_and_the_clean_control_does_not(made):
    plain, compressed = stages.evaluate(made.hidden, MODEL, corrupt="jpeg:90")["results"]
    assert plain["hidden"]["count"] == plain["hidden"]["of"] == 2 and plain["clean"]["hidden"]["count"] == 0
    assert plain["mask_ap"]["attacked"] < 90 and plain["mask_ap"]["clean"] == pytest.approx(100)
    assert plain["ssim_mask"]["mean"] < plain["ssim"]["mean"] < 1
    assert (plain["photos"], plain["statuses"]["no visible clothes"]) == (3, 1)
    assert compressed["box_ap"]["clean"] > 50


def test_more_steps_go_only_to_people_who_are_still_seen(made, tmp_path):
    def steps(name, **options):
        with store.read(stages.eot_attack(made.styled, MODEL, tmp_path / name, **options)) as reader:
            return [entry.info["steps"] for entry in reader.entries]

    assert steps("stalled.h5", step_size=1e-3) == [120, 120, 0]
    assert steps("capped.h5", step_size=1e-3, steps=3) == [3, 3, 0]
    assert steps("hidden.h5", class_weight=100, ssim_weight=0) == [60, 60, 0]


@pytest.mark.parametrize("preset", ["tuned", "paper"])
def test_only_the_tuned_preset_spares_the_backward_pass_for_the_well_hidden(made, tmp_path, monkeypatch, preset):
    losses, followed = iter([1.0, WELL_HIDDEN / 2] * 10), set()

    def alternating(self, images):
        loss = images.sum((1, 2, 3)) * 0 + next(losses)
        loss.register_hook(lambda _: followed.add(loss.item() < WELL_HIDDEN))
        return loss, loss

    monkeypatch.setattr(Vanish, "__call__", alternating)
    monkeypatch.setattr(Vanish, "has_gradient", lambda *_: True)
    stages.eot_attack(made.styled, MODEL, tmp_path / "a.h5", preset=preset, style_net=RESNET, steps=2)
    assert followed == {False, preset == "paper"}


@settings(max_examples=8)
@given(st.integers(1, 300), st.integers(1, 300), st.floats(0, 1), st.sampled_from(["tuned", "paper"]))
def test_pixels_outside_the_mask_stay_identical(tmp_path_factory, height, width, share, preset):
    folder, mask = tmp_path_factory.mktemp("mask"), np.random.default_rng(0).random((height, width)) < share
    photo = save(folder / "a.png", picture(0, (height, width), (150, 120, 120)))
    save(folder / "masks/a.png", mask)
    stages.select_style(stages.parse_clothes(photo, folder / "masks", folder / "c.h5"), output=folder / "s.h5")
    stages.eot_attack(folder / "s.h5", MODEL, folder / "a.h5", preset=preset, style_net=RESNET, steps=2)
    change = read(stages.export(folder / "a.h5", folder / "out")[0]) - read(photo)
    assert not change[~mask].any() and change.any() == mask.any()


@pytest.mark.parametrize(
    "off",
    [{f"{name}_weight": 0} for name in ("class", "mask", "ssim", "tv", "content", "style")]
    + [{"without": "jpeg"}, {"transforms": "none"}],
)
def test_each_loss_and_transform_takes_part(made, tmp_path, off):
    options = {"preset": "paper", "style_net": RESNET, "steps": 2, "tv_weight": 1e-3}
    whole = stages.eot_attack(made.styled, MODEL, made.root / "paper.h5", **options)
    assert (changes(stages.eot_attack(made.styled, MODEL, tmp_path / "a.h5", **options | off)) != changes(whole)).any()


@pytest.mark.parametrize("method", ["noise", "fgsm", "bim", "pgd", "deepfool", "tadv", "colorfool", "cadv"])
def test_baselines(made, tmp_path, method):
    options = {"regions": "people", "style_net": RESNET, "steps": {"cadv": 1, "colorfool": 20}.get(method)}
    if method == "cadv":
        torch.save(seeded.by_name(Coloriser().state_dict()), options.setdefault("coloriser", str(tmp_path / "net.pth")))
    file = stages.eot_attack(made.styled, MODEL, tmp_path / "a.h5", method=method, **options)
    (row,) = stages.evaluate(file, MODEL)["results"]
    assert changes(file).any() and np.abs(changes(file)).max() <= (row["eps"] or 255)
    if method not in ("colorfool", "cadv"):
        assert row["hidden"]["count"] == (0 if method == "noise" else 2)


def test_the_papers_style_network_is_never_swapped(made, tmp_path, monkeypatch):
    def unavailable(name):
        raise InputError(f"cannot download {name}")

    monkeypatch.setattr(hub, "snapshot", unavailable)
    with pytest.raises(InputError, match="vgg19"):
        stages.eot_attack(made.styled, MODEL, tmp_path / "a.h5", preset="paper")


def test_the_nearest_style_is_the_same_fabric(tmp_path):
    y, x = np.mgrid[:200, :200]
    cloths = {
        "stripes": np.dstack([x // 6 % 2 * 200] * 3),
        "red": np.full((200, 200, 3), (200, 20, 20)),
        "checks": np.dstack([(x // 9 + y // 9) % 2 * 90, 0 * x, 0 * x + 160]),
    }
    for name, cloth in cloths.items():
        save(
            tmp_path / f"styles/{name}.png",
            np.pad(cloth.astype(np.uint8), [(90, 20), (20, 90), (0, 0)], constant_values=245),
        )
        save(tmp_path / f"photos/{name}.png", cloth.astype(np.uint8))
        save(tmp_path / f"masks/{name}.png", x < 150)
    clothes = stages.parse_clothes(tmp_path / "photos", tmp_path / "masks", tmp_path / "c.h5")
    with store.read(stages.select_style(clothes, tmp_path / "styles", output=tmp_path / "s.h5")) as reader:
        assert [entry.info["style"] for entry in reader.entries] == [entry.info["name"] for entry in reader.entries]
        assert max(entry.load().arrays["style"].max() for entry in reader.entries) <= 200  # none of the backdrop


def test_own_masks_must_fit(made, tmp_path):
    assert (read(stages.export(made.clothes, tmp_path / "out")[0]) == read(made.masks / "0.png")).all()
    with pytest.raises(InputError, match=r"no mask for guide\.png"):
        stages.parse_clothes(made.guide, made.masks, tmp_path / "a.h5")
    with pytest.raises(InputError, match="its photo, upright, is 96x128"):
        stages.parse_clothes(made.photos / "2.png", made.masks, tmp_path / "a.h5")


def test_real_weights(assets, tmp_path):
    stages.select_style(
        stages.parse_clothes(images.sample_photos()[0], output=tmp_path / "c.h5"), output=tmp_path / "s.h5"
    )
    file = stages.eot_attack(tmp_path / "s.h5", assets / "models/yolov5n-seg.pt", tmp_path / "a.h5")
    masks, boxes = stages.evaluate(file, [assets / "models/yolov5n-seg.pt", assets / "models/yolov5n.pt"])["results"]
    assert masks["hidden"]["count"] == masks["hidden"]["of"] == 3 and masks["ssim"]["mean"] > 0.9
    assert "mask_ap" not in boxes and boxes["box_ap"]["clean"] == pytest.approx(100)
