"""Classic anchor-based YOLOv5 checkpoints (v4.0 to v7.0, detection and segmentation), with no clone of its repository.

A checkpoint pickles its layers by class name. The classes here take those names' place; their attributes
come from the file, and nothing else in it can run.
"""

import pathlib
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from advtools.models.contract import Candidates, corners, pick
from advtools.models.spec import Resize, Spec
from advtools.models.yolo import Yolo, cells


class Stored(nn.Module):
    """A layer whose parts the checkpoint fills in."""

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name)


class Conv(Stored):
    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.conv(x))

    def fuse(self) -> None:
        if hasattr(self, "bn"):
            self.conv: nn.Conv2d = fuse_conv_bn_eval(self.conv, self.bn)
            del self.bn


class Bottleneck(Stored):
    def forward(self, x: Tensor) -> Tensor:
        return x + self.cv2(self.cv1(x)) if self.add else self.cv2(self.cv1(x))


class C3(Stored):
    def forward(self, x: Tensor) -> Tensor:
        return self.cv3(torch.cat([self.m(self.cv1(x)), self.cv2(x)], 1))


class BottleneckCSP(Stored):
    def forward(self, x: Tensor) -> Tensor:
        return self.cv4(self.act(self.bn(torch.cat([self.cv3(self.m(self.cv1(x))), self.cv2(x)], 1))))


class SPP(Stored):
    def forward(self, x: Tensor) -> Tensor:
        x = self.cv1(x)
        return self.cv2(torch.cat([x, *(pool(x) for pool in self.m)], 1))


class SPPF(Stored):
    def forward(self, x: Tensor) -> Tensor:
        pooled = [self.cv1(x)]
        for _ in range(3):
            pooled.append(self.m(pooled[-1]))
        return self.cv2(torch.cat(pooled, 1))


class Focus(Stored):
    def forward(self, x: Tensor) -> Tensor:
        return self.conv(torch.cat([x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)], 1))


class Concat(Stored):
    def forward(self, x: list[Tensor]) -> Tensor:
        return torch.cat(x, self.d)


class Proto(Stored):
    def forward(self, x: Tensor) -> Tensor:
        return self.cv3(self.cv2(self.upsample(self.cv1(x))))


def _inert(*arguments: Any) -> None:
    """Stands in for `getattr`, with which segmentation files store a method, and for training-time paths."""


def allowed_globals() -> list[Any]:
    blocks = (Conv, Bottleneck, C3, BottleneckCSP, SPP, SPPF, Focus, Concat, Proto)
    layers = "Conv2d BatchNorm2d SiLU Hardswish LeakyReLU ReLU Identity Upsample MaxPool2d Sequential ModuleList"
    arrays = {"_reconstruct": np.zeros(0).__reduce__()[0], "scalar": np.float64(0).__reduce__()[0]}
    return [
        *((block, f"models.common.{block.__name__}") for block in blocks),
        (Conv, "models.common.DWConv"),
        *(
            (Stored, f"models.yolo.{name}")
            for name in ("Model", "DetectionModel", "SegmentationModel", "Detect", "Segment")
        ),
        *(getattr(nn, name) for name in layers.split()),
        *((value, f"numpy.{core}.multiarray.{name}") for name, value in arrays.items() for core in ("core", "_core")),
        *(np.ndarray, np.dtype, *(type(np.dtype(code)) for code in ("f2", "f4", "f8", "i4", "i8"))),
        *(
            (pathlib.PurePath, f"{module}.{name}Path")
            for module in ("pathlib", "pathlib._local")
            for name in ("Posix", "Windows")
        ),
        (_inert, "builtins.getattr"),
    ]


class YoloV5(Yolo):
    def __init__(self, checkpoint: dict[str, Any]) -> None:
        model = (checkpoint.get("ema") or checkpoint["model"]).float().eval()
        super().__init__(model)
        for module in list(self.modules()):
            if isinstance(module, Conv):
                module.fuse()
            elif isinstance(module, nn.Upsample):
                module.recompute_scale_factor = None  # files older than this attribute lack it
        side = (checkpoint.get("opt") or {}).get("imgsz") or (1280 if self.stride == 64 else 640)
        masks = hasattr(self.head, "proto")
        resize = Resize("letterbox", side, side, self.stride)
        self.spec = Spec("yolov5", self.names, resize, nms=0.45, masks="prototypes" if masks else None)

    def forward(self, canvas: Tensor, near: Tensor | None = None) -> Candidates:
        inputs, raws, boxes = self.head_inputs(canvas), [], []
        for level, conv, anchors, stride in zip(inputs, self.head.m, self.head.anchors, self.strides):
            places = cells(level)
            if near is not None and self.rebuilt:
                rows = self._promising(features := _by_cell(level), conv, places, near / stride)
                raw, places = F.linear(pick(features, rows), conv.weight.flatten(1), conv.bias), places[rows]
            else:
                raw = _by_cell(conv(level))
            raw = raw.unflatten(2, (-1, self.head.no))
            boxes.append(_boxes(raw[..., :4], places[..., None, :], anchors, stride).flatten(1, 2))
            raws.append(raw.flatten(1, 2))
        raw, end = torch.cat(raws, 1), 5 + len(self.names)
        masks: dict[str, Any] = {}
        if self.spec.masks:
            masks = {"coefficients": raw[..., end:], "prototypes": lambda: self.head.proto(inputs[0])}
        return Candidates(torch.cat(boxes, 1), raw[..., 5:end], raw[..., 4], **masks)

    @torch.no_grad()
    def _promising(self, features: Tensor, conv: Any, places: Tensor, near: Tensor) -> Tensor:
        """The cells about the middle of a box, and those of most objectness. The rest are most of the head's work."""
        objectness = F.linear(features, conv.weight[4 :: self.head.no].flatten(1), conv.bias[4 :: self.head.no])
        central = (places + 0.5 - near.view(-1, 2, 2).mean(1, keepdim=True)).abs().amax(2) < 2.5
        return objectness.float().amax(2).masked_fill(central, 1e4).topk(min(56, len(places)), sorted=False).indices

    def exported(self, canvas: Tensor, conf: Tensor) -> tuple[Tensor, ...]:
        """Works out objectness everywhere, and the other 84 outputs only where that passes: a fifth less time."""
        inputs, found, size = self.head_inputs(canvas), [], self.head.no
        for level, conv, anchors, stride in zip(inputs, self.head.m, self.head.anchors, self.strides):
            objectness = F.conv2d(level, conv.weight[4::size], conv.bias[4::size])[0].flatten(1)
            places, kinds = torch.nonzero(objectness.T.sigmoid() > conf).unbind(1)
            raw = F.linear(level[0].flatten(1).index_select(1, places).T, conv.weight.flatten(1), conv.bias)
            raw = raw.reshape(-1, size)[torch.arange(places.shape[0]) * anchors.shape[0] + kinds]
            found.append((raw, _boxes(raw[:, :4], cells(level)[places], anchors[kinds], stride)))
        (raw, boxes), end = (torch.cat(parts) for parts in zip(*found)), 5 + len(self.names)
        best, classes = raw[:, 5:end].max(1)
        outputs = (boxes, best.sigmoid() * raw[:, 4].sigmoid(), classes)
        return (*outputs, raw[:, end:], self.head.proto(inputs[0])[0]) if self.spec.masks else outputs


def _by_cell(level: Tensor) -> Tensor:
    return level.permute(0, 2, 3, 1).flatten(1, 2)


def _boxes(raw: Tensor, places: Tensor, anchors: Tensor, stride: int) -> Tensor:
    shift, size = (raw.float().sigmoid() * 2).split(2, -1)
    return corners(shift - 0.5 + places, size * size * anchors) * stride
