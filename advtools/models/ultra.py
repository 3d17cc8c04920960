"""Ultralytics checkpoints (v5u, v8, 11, 26 and their -seg forms), official or custom-trained."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import cv2
import torch
from PIL import Image
from torch import Tensor

from advtools.errors import InputError
from advtools.files.disk import cache_dir
from advtools.models.contract import Candidates
from advtools.models.spec import Resize, Spec
from advtools.models.yolo import Yolo, cells


def _import_tasks() -> Any:
    """Import ultralytics with a settings folder of our own, and undo what its import does to other libraries."""
    os.environ["YOLO_CONFIG_DIR"] = str(cache_dir("ultralytics"))
    threads, opener = cv2.getNumThreads(), Image.open
    from ultralytics.nn import tasks

    cv2.setNumThreads(threads)
    Image.open = opener
    return tasks


class Ultralytics(Yolo):
    def __init__(self, path: Path) -> None:
        # Ultralytics rewrites file names that hold a quote, and goes looking online for some others.
        with tempfile.TemporaryDirectory() as folder:
            checkpoint, _ = _import_tasks().torch_safe_load(shutil.copy(path, f"{folder}/weights.pt"), safe_only=True)
        model = (checkpoint.get("ema") or checkpoint["model"]).float().eval()
        head = model.model[-1]
        if type(head).__name__ not in ("Detect", "v10Detect", "Segment", "Segment26"):
            raise InputError(f"{path} has a {type(head).__name__} head; advtools takes YOLO detectors and segmenters")
        # Ultralytics' predictor scores the one-to-many head unless the file has only the other.
        head.end2end = one_to_one = head.cv2 is None
        super().__init__(model.fuse(verbose=False))
        self.one_to_one = one_to_one
        for block in self.body:
            if type(block).__name__ == "SPPF":
                block.export = True  # on a CPU it would go round its pooling layer, which has to be `surrounded`
        size = (checkpoint.get("train_args") or {}).get("imgsz") or 640
        height, width = (side + -side % self.stride for side in ([size] * 2 if isinstance(size, int) else size))
        self.spec = Spec(
            "ultralytics",
            self.names,
            Resize("letterbox", height, width, self.stride),
            nms=None if one_to_one else 0.7,
            multi_label=one_to_one,
            masks="prototypes" if hasattr(head, "proto") else None,
        )

    def forward(self, canvas: Tensor, near: Tensor | None = None) -> Candidates:
        inputs = self.head_inputs(canvas)
        branches = self.head.one2one if self.one_to_one else self.head.one2many

        def predict(branch: str) -> Tensor:
            return torch.cat([net(x).permute(0, 2, 3, 1).flatten(1, 2) for net, x in zip(branches[branch], inputs)], 1)

        reach, bins = predict("box_head").float(), self.head.reg_max
        if bins > 1:  # each side's distance is the mean of a distribution over bins
            reach = (reach.unflatten(2, (4, bins)).softmax(3) * torch.arange(bins, device=reach.device)).sum(3)
        centres = torch.cat([cells(x) + 0.5 for x in inputs])
        strides = torch.cat([torch.full_like(cells(x)[:, :1], stride) for x, stride in zip(inputs, self.strides)])
        boxes = torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], -1) * strides
        masks: dict[str, Any] = {}
        if self.spec.masks:
            source = inputs if type(self.head).__name__ == "Segment26" else inputs[0]
            masks = {"coefficients": predict("mask_head"), "prototypes": lambda: self.head.proto(source)}
        return Candidates(boxes, predict("cls_head"), **masks)
