"""Your own model behind the contract:  advtools audit own_model:build photos/  (run from this folder).

This toy detector has two classes and finds red and blue patches. Replace `self.net` with your network, and
`forward` with the decoding of its outputs. Leave out NMS, and anything else that stops gradients.
"""

import torch
from torch import Tensor, nn

from advtools.models.contract import Candidates, Detector, corners
from advtools.models.spec import Resize, Spec
from advtools.models.yolo import cells


class Patches(Detector):
    # The class names in the order of the logits, the resizing that you deploy, and your NMS threshold.
    spec = Spec("patches", ("red patch", "blue patch"), Resize("letterbox", 128, 128, multiple=32), nms=0.45)
    layers = ("net.1",)  # where TFA compares features

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.AvgPool2d(32, 8, 12), nn.Conv2d(3, 2, 1))
        weight = torch.tensor([[40.0, -20, -20], [-20, -20, 40]])[..., None, None]
        self.net[1].load_state_dict({"weight": weight, "bias": torch.full((2,), -3.0)})

    def forward(self, canvas: Tensor, near: Tensor | None = None) -> Candidates:
        """`canvas` is RGB in [0, 1], [B, 3, H, W], resized already. Boxes are x0, y0, x1, y1 in its pixels."""
        logits = self.net(canvas)
        centres = (cells(logits) + 0.5) * 8
        boxes = corners(centres, torch.full_like(centres, 44)).expand(len(canvas), -1, -1)
        return Candidates(boxes, logits.flatten(2).transpose(1, 2))


def build() -> Detector:
    return Patches()
