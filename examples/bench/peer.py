"""ART's targeted PGD on a classic YOLOv5 model, set up as ART's own YOLO example is: with YOLOv5's training loss.

ART gets every advantage that it can use: our fused, frozen, channels-last network, bfloat16 where we use it, and
batches of equal shape.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from art.attacks.evasion import ProjectedGradientDescent
from art.estimators.object_detection import PyTorchYolo
from torch import Tensor, nn
from torchvision.ops import complete_box_iou_loss

from advtools.attacks.view import Scene
from advtools.models.contract import Candidates
from advtools.models.detections import in_pixels
from advtools.models.yolov5 import YoloV5

GAINS = {"box": 0.05, "class": 0.5, "object": (4.0, 1.0, 0.4)}  # YOLOv5's defaults; objectness by level


def training_loss(model: YoloV5, found: Candidates, canvas: Sequence[int], number: int, box: Tensor) -> Tensor:
    """YOLOv5's loss for a batch whose every image is labelled with the one box, in canvas pixels."""
    assert found.objectness is not None
    total, first = found.boxes.new_zeros(()), 0
    for stride, anchors, balance in zip(model.strides, model.head.anchors, GAINS["object"]):
        rows, columns = canvas[0] // stride, canvas[1] // stride
        ratio = (box[2:] - box[:2]) / stride / anchors
        fitting = torch.nonzero(torch.maximum(ratio, 1 / ratio).amax(1) < 4)[:, 0].tolist()
        x, y = ((box[:2] + box[2:]) / 2 / stride).tolist()
        cells = {
            (int(x), int(y)),
            (int(x + (-0.5 if x % 1 < 0.5 else 0.5)), int(y)),
            (int(x), int(y + (-0.5 if y % 1 < 0.5 else 0.5))),
        }
        own = [(j * columns + i) * len(anchors) + a for i, j in cells if i < columns and j < rows for a in fitting]
        level = slice(first, first := first + rows * columns * len(anchors))
        objectness = found.objectness[:, level].float()
        wanted = torch.zeros_like(objectness)
        if own:
            boxes, logits = found.boxes[:, level][:, own], found.logits[:, level][:, own].float()
            miss = complete_box_iou_loss(boxes, box.expand_as(boxes))
            wanted[:, own] = (1 - miss.detach()).clamp(min=0)
            classes = F.one_hot(torch.tensor(number, device=box.device), logits.shape[2]).float().expand_as(logits)
            total = (
                total
                + GAINS["box"] * miss.mean()
                + GAINS["class"] * F.binary_cross_entropy_with_logits(logits, classes)
            )
        total = total + balance * F.binary_cross_entropy_with_logits(objectness, wanted)
    return total * len(found.boxes)


class _WithLoss(nn.Module):
    """Also keeps the iterates: PGD is deterministic, so one run gives the result of every shorter one."""

    def __init__(self, model: YoloV5, scene: Scene, number: int, box: np.ndarray, marks: Sequence[int]) -> None:
        super().__init__()
        self.held = (model,)  # in a tuple, so that ART's train() leaves it in eval mode
        self.scene, self.number, self.box, self.marks = scene, number, scene.views[0].boxes(box), marks
        self.step, self.kept = 0, {}

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        if self.step in self.marks:
            self.kept[self.step] = (time.perf_counter(), images.detach().cpu().numpy() * 255)
        self.step += 1
        canvas = self.scene.views[0].canvas(images, self.scene.region)
        with self.held[0].precision():
            found = self.held[0](canvas.contiguous(memory_format=torch.channels_last))
        return {"loss_total": training_loss(self.held[0], found, canvas.shape[2:], self.number, self.box)}


@dataclass(frozen=True)
class Setting:
    step_size: float
    decay: float | None = None  # ART's momentum


def pgd(
    model: YoloV5,
    photos: Sequence[np.ndarray],
    target: str,
    box: Sequence[float],
    eps: int,
    setting: Setting,
    marks: Sequence[int],
) -> dict[int, tuple[float, np.ndarray]]:
    """For each number of steps in `marks`: the seconds taken, and the 8-bit results, for photos of one shape."""
    shape, number = photos[0].shape[:2], model.spec.names.index(target)
    wanted = in_pixels(box, shape)
    wrapper = _WithLoss(model, Scene([model], shape), number, wanted, marks)
    device = "gpu" if model.device.type == "cuda" else "cpu"
    # ART divides by clip_values[1] itself.
    estimator = PyTorchYolo(
        wrapper, (3, *shape), clip_values=(0, 255), attack_losses=("loss_total",), device_type=device
    )
    options = {"eps_step": setting.step_size, "decay": setting.decay, "max_iter": max(marks), "batch_size": len(photos)}
    attack = ProjectedGradientDescent(estimator, eps=float(eps), targeted=True, verbose=False, **options)
    label = {"boxes": wanted[None].astype(np.float32), "labels": np.array([number]), "scores": np.ones(1, np.float32)}
    start = time.perf_counter()
    last = attack.generate(np.stack(photos).transpose(0, 3, 1, 2).astype(np.float32), [label] * len(photos))
    kept = wrapper.kept | {max(marks): (time.perf_counter(), last)}
    return {
        n: (at - start, x.round().clip(0, 255).astype(np.uint8).transpose(0, 2, 3, 1)) for n, (at, x) in kept.items()
    }
