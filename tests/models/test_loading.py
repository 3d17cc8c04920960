import os
import socket
import subprocess
import sys
import urllib.error
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from own_model import Patches
from toys import RED, picture

from advtools import stages
from advtools.errors import AdvtoolsError, InputError
from advtools.models import export, hub, session
from advtools.models.contract import against_the_rest
from advtools.models.load import load
from advtools.models.locate import locate
from advtools.models.scoring import predictor
from advtools.models.spec import Resize


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("module", [None, "models.yolo", "ultralytics.nn.tasks"])
def test_no_checkpoint_runs_code(tmp_path, module, monkeypatch):
    disguise = type("DetectionModel", (), {"__module__": module})
    with monkeypatch.context() as patch:
        for name in (module, module.split(".")[0]) if module else ():
            patch.setitem(sys.modules, name, type("module", (), {"DetectionModel": disguise}))
        torch.save(
            {"model": disguise() if module else {}, "payload": Payload(tmp_path / "ran")}, tmp_path / "theirs.pt"
        )
    with pytest.raises(InputError, match="safely"):
        load(locate(tmp_path / "theirs.pt"))
    assert not (tmp_path / "ran").exists()


def test_no_stage_file_imports_code(made):
    with pytest.raises(InputError, match="never imports code: add --model own_model:build"):
        stages.evaluate(made.adversarial)


@pytest.fixture
def offline(monkeypatch):
    """Records, and refuses, every attempt to reach a host."""
    attempts = []

    def refuse(*arguments, **options):
        attempts.append(arguments)
        raise urllib.error.URLError("offline")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    return attempts


def test_a_failed_download_says_what_to_fetch_and_where(offline, monkeypatch):
    import huggingface_hub

    for name, url in (
        ("yolov5s", "v7.0/yolov5s.pt"),
        ("yolo11n-seg", "yolo11n-seg.pt"),
        ("fasterrcnn_resnet50_fpn", "_coco-"),
    ):
        with pytest.raises(InputError, match=rf"cannot download https://\S*{url}.*save it as .*weights/{name}"):
            locate(name)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *given, **options: socket.getaddrinfo())
    with pytest.raises(InputError, match="hf download someone/model"):
        locate("someone/model")


@pytest.mark.parametrize("setting", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
@pytest.mark.parametrize(("asked", "used"), [(1_500_000_000, 86_400), (300, 300)])
def test_a_download_waits_no_longer_than_a_socket_can(tmp_path, monkeypatch, setting, asked, used):
    import huggingface_hub

    def download(*given, **options):
        assert getattr(huggingface_hub.constants, setting) == used
        (tmp_path / "model.safetensors").touch()
        return tmp_path

    monkeypatch.setattr(huggingface_hub.constants, setting, asked)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert hub.snapshot("someone/model") == tmp_path


def test_cached_models_need_no_network(made, tmp_path, request):
    for name in ("facebook/detr-resnet-50", "facebook/dinov2-small"):
        hub.snapshot(name)
    attempts = request.getfixturevalue("offline")
    stages.extract_features(made.guide, "facebook/detr-resnet-50", output=tmp_path / "features.h5")
    stages.parse_clothes(made.guide, output=tmp_path / "clothes.h5")
    stages.select_style(made.clothes, output=tmp_path / "styled.h5", preset="paper", style_net="timm/resnet18.a1_in1k")
    stages.evaluate(made.adversarial, made.model)
    assert attempts == []
    assert (os.environ["YOLO_AUTOINSTALL"], os.environ["YOLO_OFFLINE"]) == ("false", "true")


def test_a_pass_stops_at_the_deepest_layer():
    model, calls = Patches(), []
    model.net[1].register_forward_hook(lambda *arguments: calls.append(1))
    features, found = model.run(torch.rand(1, 3, 64, 64), ["net.0"], candidates=False)
    assert features["net.0"].shape == (1, 3, 8, 8) and found is None and not calls


def test_an_unfaithful_export_is_not_kept(tmp_path):
    class Traced(Patches):
        def forward(self, canvas, near=None):
            return super().forward(canvas.flip(3) if torch.jit.is_tracing() else canvas)

    with pytest.raises(AdvtoolsError, match="--backend torch"):
        export.export(Traced().eval(), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_the_provider_is_the_one_in_use(monkeypatch):
    monkeypatch.setattr(session, "gpu_count", lambda: 0)
    assert predictor(locate("own_model:build")).provider == "CPUExecutionProvider"
    with pytest.raises(InputError, match="cuda"):
        predictor(locate("own_model:build"), device="cuda")


def test_a_cached_export_needs_no_torch(assets, tmp_path):
    photo, model = assets / "data/guides/cow.jpg", assets / "models/yolov5n.pt"
    # On a GPU the default backend is torch, which leaves no export.
    stages.attack(photo, model=model, target="cat", backend="onnx", output=tmp_path / "a.h5")
    script = "import sys; from advtools import stages; stages.evaluate(sys.argv[1]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script, Path(tmp_path / "a.h5")]).returncode == 0


@given(
    st.integers(1, 3000),
    st.integers(1, 3000),
    st.sampled_from([Resize("letterbox", 640, 640, 32), Resize("shortest", 800, 1333), Resize("stretch", 550, 550)]),
)
def test_there_is_one_frame(height, width, resize):
    frame, whole = resize.frame((height, width)), np.array([0, 0, width, height])
    assert (frame.to_canvas(whole) >= 0).all() and (
        frame.to_canvas(whole)[2:] <= np.add(frame.canvas[::-1], 1e-6)
    ).all()
    np.testing.assert_allclose(frame.to_photo(frame.to_canvas(whole)), whole, atol=1e-6)


def test_boxes_are_in_the_photos_pixels_and_channels_are_rgb():
    found = Patches().predictor().detect(np.kron(picture(0, (100, 128), (220, 40, 40)), np.ones((3, 3, 1), np.uint8)))
    assert found.labels[0] == RED
    np.testing.assert_allclose((found.boxes[0, :2] + found.boxes[0, 2:]) / 2, [78, 78], atol=20)


def test_a_certain_softmax_keeps_its_gradient():
    logits = torch.tensor([[60.0, 0, 1], [0.3, 0.2, 0]], requires_grad=True)
    torch.testing.assert_close(against_the_rest(logits).sigmoid(), logits.softmax(1))
    assert torch.autograd.grad(against_the_rest(logits)[0, 0], logits)[0][0, 0] == 1
