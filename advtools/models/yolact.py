"""YOLACT (Bolya et al., ICCV 2019), laid out so that its authors' ResNet checkpoints load strictly."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck, ResNet

from advtools.errors import InputError
from advtools.models.contract import Candidates, Detector, against_the_rest, corners, normalised
from advtools.models.fuse import fuse_norms
from advtools.models.spec import Resize, Spec
from advtools.models.yolo import cells
from advtools.names import COCO

SIDE, PROTOTYPES = 550, 32
SCALES, RATIOS = (24, 48, 96, 192, 384), (1, 1 / 2, 2)
MEAN, STD = ([value / 255 for value in row] for row in ((123.68, 116.78, 103.94), (58.40, 57.12, 57.38)))


def _conv(outputs: int = 256, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(256, outputs, 3, stride, 1)


class Yolact(Detector):
    layers = ("fpn.pred_layers.2", "fpn.pred_layers.1", "fpn.pred_layers.0")

    def __init__(self, depths: Sequence[int], names: Sequence[str] = COCO) -> None:
        super().__init__()
        resnet = ResNet(Bottleneck, list(depths))
        stages = nn.ModuleList([resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4])
        self.backbone: Any = nn.ModuleDict({"conv1": resnet.conv1, "bn1": resnet.bn1, "layers": stages})
        self.fpn: Any = nn.ModuleDict(
            {
                "lat_layers": nn.ModuleList(nn.Conv2d(width, 256, 1) for width in (2048, 1024, 512)),
                "pred_layers": nn.ModuleList(_conv() for _ in range(3)),
                "downsample_layers": nn.ModuleList(_conv(stride=2) for _ in range(2)),
            }
        )
        self.proto_net = nn.Sequential(
            *(layer for _ in range(3) for layer in (_conv(), nn.ReLU())),
            *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.ReLU(), _conv(), nn.ReLU()),
            *(nn.Conv2d(256, PROTOTYPES, 1), nn.ReLU()),
        )
        self.widths = {"bbox_layer": 4, "conf_layer": len(names) + 1, "mask_layer": PROTOTYPES}
        outputs = {name: _conv(width * len(RATIOS)) for name, width in self.widths.items()}
        head = nn.ModuleDict({"upfeature": nn.Sequential(_conv(), nn.ReLU()), **outputs})
        self.prediction_layers: Any = nn.ModuleList([head])
        # Height equals width: the published weights were trained with square priors.
        sides = torch.tensor([[scale * math.sqrt(ratio) for ratio in RATIOS] for scale in SCALES])
        self.sides: Tensor = nn.Buffer(sides, persistent=False)
        resize = Resize("stretch", SIDE, SIDE, method="float")
        self.spec = Spec(
            "yolact", tuple(names), resize, 0.5, fast_nms=True, multi_label=True, most=100, masks="prototypes"
        )

    def _pyramid(self, canvas: Tensor) -> list[Tensor]:
        x = F.max_pool2d(self.backbone.bn1(self.backbone.conv1(normalised(canvas, MEAN, STD))).relu(), 3, 2, 1)
        stages = [x := stage(x) for stage in self.backbone.layers]
        levels: list[Tensor] = []
        for stage, lateral, smooth in zip(stages[:0:-1], self.fpn.lat_layers, self.fpn.pred_layers):
            x = lateral(stage) + (F.interpolate(x, stage.shape[2:], mode="bilinear") if levels else 0)
            levels.insert(0, smooth(x).relu())
        for shrink in self.fpn.downsample_layers:
            levels.append(shrink(levels[-1]))
        return levels

    def forward(self, canvas: Tensor, near: Tensor | None = None) -> Candidates:
        levels, head = self._pyramid(canvas), self.prediction_layers[0]
        shared = [head.upfeature(level) for level in levels]
        offsets, logits, coefficients = (
            torch.cat([head[name](x).permute(0, 2, 3, 1).reshape(len(canvas), -1, width) for x in shared], 1).float()
            for name, width in self.widths.items()
        )
        centres = torch.cat([(cells(level) + 0.5) * SIDE / level.shape[2] for level in levels])
        centres = centres[:, None].expand(-1, len(RATIOS), -1).flatten(0, 1)
        sides = torch.cat([row.repeat(level.shape[2] * level.shape[3]) for row, level in zip(self.sides, levels)])[
            :, None
        ]
        return Candidates(
            corners(centres + 0.1 * offsets[..., :2] * sides, sides * (0.2 * offsets[..., 2:]).exp()),
            against_the_rest(logits)[..., 1:],
            coefficients=coefficients.tanh(),
            prototypes=lambda: self.proto_net(levels[0]),
        )


def from_state(state: Mapping[str, Tensor], names: Sequence[str] | None) -> Yolact:
    unused = re.compile(r"backbone\.layer\d|fpn\.downsample_layers\.[2-9]|semantic_seg_conv")
    state = {key: value for key, value in state.items() if not unused.match(key)}
    depths = [
        sum(bool(re.fullmatch(rf"backbone\.layers\.{i}\.\d+\.conv1\.weight", key)) for key in state) for i in range(4)
    ]
    count = len(state["prediction_layers.0.conf_layer.bias"]) // len(RATIOS) - 1
    names = names or (COCO if count == len(COCO) else [f"class {i + 1}" for i in range(count)])
    if len(names) != count:
        raise InputError(f"the .names file lists {len(names)} classes, but the model has {count}")
    model = Yolact(depths, names).eval()
    model.load_state_dict(state)
    fuse_norms(model.backbone)
    return model
