"""Each family: parity with its own predictor, a faithful ONNX export, and gradients that change nothing."""

import numpy as np
import pytest
import seeded
import torch
import torchvision
from PIL import Image

from advtools import stages
from advtools.attacks import attention
from advtools.attacks.tfa import FeatureLoss
from advtools.attacks.view import Scene
from advtools.files import images, store
from advtools.files.disk import digest
from advtools.models import hub, yolact
from advtools.models.backdrop import Backdrop
from advtools.models.detections import decode_mask
from advtools.models.load import load
from advtools.models.locate import locate
from advtools.models.scoring import predictor
from advtools.names import COCO

DETR = "facebook/detr-resnet-50"


def assert_same(found, boxes, scores, labels, tolerance=2e-3):
    """The reference's five best detections are among ours."""
    assert len(scores) >= 3
    for box, score, label in list(zip(np.asarray(boxes, float), np.asarray(scores), labels))[:5]:
        near = (np.abs(found.boxes - box).max(1) < 2.5) & (np.abs(found.scores - score) < tolerance)
        assert (near & found.is_a(label)).any(), (box, score, label)


def assert_alike(mask, reference):
    mask, reference = decode_mask(mask), np.asarray(reference) > 0.5
    assert (mask != reference).sum() <= 0.08 * reference.sum() + 20


def assert_sound(source, photo, conf, export=True):
    ref = locate(source)
    model = load(ref, "cpu")
    found = model.predictor().detect(photo, conf)
    if export:
        assert_same(predictor(ref, device="cpu").detect(photo, conf), found.boxes, found.scores, found.labels)
    before = [digest(value.numpy().tobytes()) for value in model.state_dict().values()]
    scene = Scene([model], photo.shape[:2])
    images = (scene.crop([photo]) / 255).requires_grad_()
    canvas = scene.views[0].canvas(images, scene.region)
    assert (canvas - torch.from_numpy(model.spec.resize.canvas(photo)[0])).abs().max() < 1.5 / 255
    features, candidates = model.run(canvas, model.layers, near=scene.views[0].boxes(found.boxes[0]))
    number = model.spec.names.index(found.labels[0])
    # What is attacked is what is scored.
    assert candidates.log_conf(number).max().exp().item() == pytest.approx(found.scores[0], abs=0.03)
    outputs = [candidates.log_conf(number).max(), sum(value.square().mean() for value in features.values())]
    if model.spec.masks:
        outputs.append(candidates.masks(candidates.log_conf(number).topk(2).indices).mean())
    gradient = torch.autograd.grad(sum(outputs), images)[0]
    assert all(output.requires_grad for output in outputs) and gradient.isfinite().all() and gradient.any()
    assert before == [digest(value.numpy().tobytes()) for value in model.state_dict().values()]
    return model


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("yolov5n", {"person": [0.84, 0.75, 0.70, 0.38], "bus": [0.60]}),
        ("yolov5n-seg", {"person": [0.83, 0.73, 0.70, 0.29], "bus": [0.63], "skateboard": [0.51]}),
    ],
)
def test_classic_yolov5(assets, bus, name, expected):
    found = assert_sound(assets / f"models/{name}.pt", bus, 0.25).predictor().detect(bus, 0.25, "person")
    assert {label: found.named(label).scores.tolist() for label in found.labels} == {
        label: pytest.approx(scores, abs=0.015) for label, scores in expected.items()
    }
    for mask, box in zip(found.named("person").masks[:3], found.named("person").boxes):
        assert 0.3 < decode_mask(mask).sum() / np.prod(box[2:] - box[:2]) < 0.8


@pytest.mark.parametrize("name", ["yolov5n", "yolov8n", "yolov9t", "yolo11n-seg", "yolo26n", "yolo26n-seg"])
def test_ultralytics(tmp_path, bus, name):
    from ultralytics import YOLO

    path = seeded.ultralytics_checkpoint(tmp_path, name)
    theirs = YOLO(path).predict(Image.fromarray(bus), conf=0.25, retina_masks=True, max_det=8, device="cpu")[0]
    labels = [theirs.names[int(number)] for number in theirs.boxes.cls]
    found = assert_sound(path, bus, 0.25).predictor().detect(bus, float(theirs.boxes.conf[-1]) - 0.002, labels[0])
    assert_same(found, theirs.boxes.xyxy, theirs.boxes.conf, labels)
    if "seg" in name:
        assert_alike(found.masks[0], theirs.masks.data[0])
    # Steps on windows go through a rebuilt network, which a change in any of Ultralytics' blocks can break.
    options = {"model": path, "target": "vest", "conf": 0.99, "steps": 2, "output": tmp_path / "adv.h5"}
    with store.read(stages.attack(images.sample_photos()[0], **options)) as attacked:
        item = attacked.entries[0].load()
    assert item.info["gradient"] and item.arrays["delta"].any()


@pytest.mark.parametrize(
    ("name", "options"), [("yolov8n", {}), ("yolo11n-seg", {"dynamic": True}), ("yolo26n", {"nms": False})]
)
def test_a_deployed_onnx_export(tmp_path, name, options, bus):
    from ultralytics import YOLO

    path = YOLO(seeded.ultralytics_checkpoint(tmp_path, name)).export(
        format="onnx", imgsz=320, simplify=False, device="cpu", **options
    )
    theirs = YOLO(path, task="segment" if "seg" in name else "detect").predict(
        Image.fromarray(bus), conf=1e-4, imgsz=320, device="cpu"
    )[0]
    found = predictor(locate(path)).detect(bus, 1e-4)
    assert_same(found, theirs.boxes.xyxy, theirs.boxes.conf, [theirs.names[int(number)] for number in theirs.boxes.cls])


@pytest.mark.parametrize(
    "name",
    [
        "fasterrcnn_resnet50_fpn",
        "maskrcnn_resnet50_fpn",
        "retinanet_resnet50_fpn",
        "fcos_resnet50_fpn",
        "ssd300_vgg16",
        "ssdlite320_mobilenet_v3_large",
    ],
)
def test_torchvision(tmp_path, bus, name, monkeypatch):
    if "ssd" not in name:  # a smaller input and fewer proposals, for time
        small = {"min_size": 192, "max_size": 320, **({"rpn_post_nms_top_n_test": 100} if "rcnn" in name else {})}
        build = torchvision.models.get_model
        monkeypatch.setattr(
            torchvision.models, "get_model", lambda *given, **options: build(*given, **options, **small)
        )
    torch.manual_seed(0)
    net = torchvision.models.get_model(name, weights=None, weights_backbone=None, num_classes=3).eval()
    if "vgg" not in name:  # which has no batch norms
        seeded.calibrated(net, net.backbone)
    for key, value in net.named_parameters():
        if key.endswith("cls_logits.bias") and "head.class" in key:
            value.data[:] = torch.tensor([-9.0, 0, 0]).repeat(len(value) // 3)
    torch.save({"model": net.state_dict()}, tmp_path / "mine.pth")
    (tmp_path / "mine.names").write_text("person\nvest\n")
    with torch.no_grad():
        theirs = net([torch.tensor(bus).permute(2, 0, 1) / 255])[0]
    labels = [["__background__", "person", "vest"][number] for number in theirs["labels"]]
    found = assert_sound(tmp_path / "mine.pth", bus, 0.1).predictor().detect(bus, 0.1, labels[0])
    assert_same(found, theirs["boxes"], theirs["scores"], labels)
    if "mask" in name:
        mask, reference = decode_mask(found.masks[0]), theirs["masks"][0, 0].numpy() > 0.5
        assert mask.sum() == pytest.approx(reference.sum(), rel=0.15, abs=50)


def assert_as_transformers(source, photo, conf, tolerance):
    folder = hub.snapshot(str(source))
    net, processor = hub.pretrained("AutoModelForObjectDetection", folder), hub.pretrained("AutoImageProcessor", folder)
    with torch.no_grad():
        theirs = processor.post_process_object_detection(
            net(**processor(photo, return_tensors="pt")), conf, [photo.shape[:2]]
        )[0]
    model, best = assert_sound(source, photo, conf), theirs["scores"].argsort(descending=True)
    boxes = theirs["boxes"][best].numpy().clip(0, photo.shape[1::-1] * 2)
    assert_same(
        model.predictor().detect(photo, conf),
        boxes,
        theirs["scores"][best],
        [net.config.id2label[int(n)] for n in theirs["labels"][best]],
        tolerance,
    )
    return model


def test_detr(bus):
    assert {"bus", "person"} <= set(assert_as_transformers(DETR, bus, 0.5, 0.01).predictor().detect(bus).labels)


@pytest.mark.parametrize("kind", ["RTDetr", "Yolos"])
def test_other_hugging_face_detectors(tmp_path, bus, kind):
    import transformers

    torch.manual_seed(0)
    if kind == "Yolos":
        config = transformers.YolosConfig(
            hidden_size=48, num_hidden_layers=3, num_attention_heads=2, intermediate_size=64, initializer_range=0.2
        )
        size = {"shortest_edge": 160, "longest_edge": 300}
    else:
        backbone = transformers.RTDetrResNetConfig(depths=[1] * 4, out_indices=[2, 3, 4])
        config, size = (
            transformers.RTDetrConfig(backbone_config=backbone, decoder_layers=2, num_queries=30),
            {"height": 192, "width": 192},
        )
    net = getattr(transformers, f"{kind}ForObjectDetection")(config)
    if kind == "RTDetr":
        seeded.calibrated(net)
    net.save_pretrained(tmp_path)
    getattr(transformers, f"{kind}ImageProcessor")(size=size).save_pretrained(tmp_path)
    model = assert_as_transformers(tmp_path, bus, 0.01, 0.02)
    found = model.predictor().detect(bus, 0.01)
    guide = attention.tuned(
        model, bus, model.layers, model.spec.names.index(found.labels[0]), np.array([100.0, 100, 500, 500]), "dual"
    )
    scene = Scene([model], (90, 200))
    features, _ = model.run(
        scene.views[0].canvas(torch.rand(1, 3, 90, 200), scene.region), model.layers, candidates=False
    )
    assert FeatureLoss(guide, scene.views)(features, torch.arange(1)) > 0
    canvas = model.canvases([bus]).requires_grad_()
    with Backdrop(np.array([32, 64, 96, 128])).around(torch.arange(1)):
        logits = model.candidates(canvas).logits
    torch.testing.assert_close(logits, model.candidates(canvas).logits)
    assert torch.autograd.grad(logits.amax(), canvas)[0][..., 64:128, 32:96].any()


def test_yolact_equals_the_upstream_network(tmp_path, bus):
    """The expected values are dbolya/yolact's own, for these weights and this photo."""
    state = seeded.by_name(yolact.Yolact((3, 4, 6, 3)).state_dict())
    state["prediction_layers.0.conf_layer.weight"] *= 1.5
    state["prediction_layers.0.mask_layer.weight"] *= -1
    leftovers = {"semantic_seg_conv.bias": torch.zeros(80), "backbone.layer1.0.conv1.weight": torch.zeros(1)}
    torch.save(state | leftovers, tmp_path / "yolact_resnet50.pth")
    model = assert_sound(tmp_path / "yolact_resnet50.pth", bus, 0.05)
    found = model.predictor().detect(bus, 0.05, COCO[UPSTREAM["classes"][0]])
    assert_same(found, UPSTREAM["boxes"], UPSTREAM["scores"], [COCO[number] for number in UPSTREAM["classes"]])
    assert decode_mask(found.masks[0]).sum() == pytest.approx(UPSTREAM["mask"], rel=0.02)


UPSTREAM = {
    "classes": [12, 12, 12, 12, 8],
    "scores": [0.8026, 0.7593, 0.7484, 0.7386, 0.7334],
    "boxes": [
        [738.6, 647.6, 757.0, 686.1],
        [664.9, 664.1, 685.8, 702.7],
        [665.5, 649.2, 685.4, 689.4],
        [712.3, 664.1, 732.9, 701.0],
        [104.3, 769.5, 137.3, 849.2],
    ],
    "mask": 1489,
}
