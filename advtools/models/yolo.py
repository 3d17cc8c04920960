"""What classic YOLOv5 and Ultralytics models share: numbered layers, each naming those it reads."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from advtools.models.contract import Detector
from advtools.models.quick import rebuild
from advtools.models.surroundings import reach, this_pass


class Yolo(Detector):
    local = True
    rebuilt = False  # whether this is a `quick` copy

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.body: Any = nn.ModuleList(model.model[:-1])
        self.head: Any = model.model[-1]
        self.strides = [int(stride) for stride in self.head.stride]
        self.stride = max(32, *self.strides)
        self.layers = tuple(str(number) for number in self.head.f)
        self.names = tuple(str(model.names[number]) for number in range(len(model.names)))

    @functools.cached_property
    def quick(self) -> "Yolo":
        twin = copy.deepcopy(self)
        rebuild(twin.body, twin.surrounded(), deep=7)  # the first at a 32nd of the canvas's size
        for conv in twin.modules():
            if self.fast and isinstance(conv, nn.Conv2d):
                conv.bfloat16()  # once, where autocast would at every pass
        vars(twin).update(quick=None, rebuilt=True, _named=twin.named_layers())
        return twin

    def surrounded(self) -> list[nn.Module]:
        """From the first block that reads an eighth of the canvas's size: earlier maps are large, and matter little."""
        return [layer for layer in self.body[4:].modules() if reach(layer)]

    def level_candidates(self, size: Sequence[int], level: int, points: Tensor) -> Tensor:
        def middles(stride: int) -> Tensor:
            places = cells(points.new_empty(0, 0, size[1] // stride, size[0] // stride))
            return (places + 0.5).repeat_interleave(getattr(self.head, "na", 1), 0) * stride

        own, *coarser = map(middles, self.strides[-1 - level :])
        return torch.cdist(points, own).argsort(dim=1, stable=True) - sum(map(len, [own, *coarser]))

    def named_layers(self) -> dict[str, nn.Module]:
        return {name: module for name, module in self.body.named_modules() if name}

    def head_inputs(self, canvas: Tensor) -> list[Tensor]:
        if delegate := getattr(this_pass, "body", None):
            return list(delegate(canvas))
        outputs: list[Tensor] = []
        for layer in self.body:
            known = outputs or [canvas]
            outputs.append(layer(known[layer.f] if isinstance(layer.f, int) else [known[i] for i in layer.f]))
        return [outputs[i] for i in self.head.f]


def cells(level: Tensor) -> Tensor:
    """[h * w, 2] column and row of each cell of a feature map."""
    rows, columns = (torch.arange(side, device=level.device) for side in level.shape[2:])
    return torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1], -1).flatten(0, 1).float()
