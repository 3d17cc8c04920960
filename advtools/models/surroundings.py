"""Runs a network on a window of the canvas.

Zero padding at the window's edge would show every layer a border that the photo does not have, so there the deeper
layers are given the features of the whole photo instead.
"""

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advtools.models.predictor import Maps

# A maximum's gradient is shared among its cells by a softmax, which needs no search, and damped: a long step changes
# which cell leads.
SHARPNESS, CAP, POOLED = 8, 60, 0.5  # the cap keeps the exponentials finite, and above zero
this_pass = threading.local()  # several batches go through one network at once


class _Inset(torch.autograd.Function):
    """Writes features into the middle of a map that is `reach` cells larger all round."""

    @staticmethod
    def forward(context: Any, features: Tensor, around: Tensor, reach: int) -> Tensor:
        context.middle = (..., *[slice(reach, -reach)] * 2)
        around[context.middle] = features
        return around.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0][context.middle], None, None


class _Pooled(torch.autograd.Function):
    """Max pooling with a stride of 1, no padding, and the gradient of a soft maximum."""

    @staticmethod
    def forward(context: Any, features: Tensor, side: int) -> Tensor:
        context.save_for_backward(features)
        context.side = side
        return F.max_pool2d(features, side, 1)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        weights, side = (context.saved_tensors[0] * SHARPNESS).clamp_(-CAP, CAP).exp_(), context.side
        each = F.pad(gradients[0] / F.avg_pool2d(weights, side, 1), [side - 1] * 4)
        return F.avg_pool2d(each, side, 1) * weights * POOLED, None


def reach(layer: Any) -> int:
    """The cells that a convolution or pooling reads beyond each edge of its input."""
    if isinstance(layer, nn.MaxPool2d) and isinstance(layer.padding, int):
        return layer.padding
    return int(layer.padding[0]) if type(layer) is nn.Conv2d and layer.padding[0] == layer.padding[1] else 0


class StandIn(nn.Module):
    """Takes a layer's place, and keeps its attributes for the block that reads them."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer: Any = layer

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("layer"), name)


class Surrounded(StandIn):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        self.reach, self.pools = reach(layer), isinstance(layer, nn.MaxPool2d)

    def forward(self, features: Tensor) -> Tensor:
        layer = self.layer
        if getattr(this_pass, "surround", None) is None:
            return layer(features)
        wider = this_pass.surround(self, features)
        if self.pools and layer.stride == 1 and getattr(this_pass, "truth", None) is None:
            return _Pooled.apply(wider, layer.kernel_size)
        if self.pools:
            return F.max_pool2d(wider, layer.kernel_size, layer.stride)
        return F.conv2d(wider, layer.weight, layer.bias, layer.stride, 0, layer.dilation, layer.groups)


@contextmanager
def inputs_of(layers: Iterable[nn.Module]) -> Iterator[list[Tensor]]:
    """What these layers are given in this thread's pass, in order."""
    maps, caller = [], threading.get_ident()

    def keep(layer: nn.Module, inputs: Any) -> None:
        if threading.get_ident() == caller:
            maps.append(inputs[0])

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(keep))
        yield maps


@contextmanager
def during(name: str, value: Any) -> Iterator[None]:
    setattr(this_pass, name, value)
    try:
        yield
    finally:
        setattr(this_pass, name, None)


def stride_of(pixels: int, cells: int) -> int:
    """The stride of a map that has so many cells across so many pixels."""
    return 2 ** round(math.log2(pixels / cells))


def cut(whole: Any, window: Sequence[int], stride: int, reach: int, pools: bool) -> Tensor:
    """A copy of the cells of a whole canvas's map [C, h, w] that a layer reads for a window."""
    left, top, right, bottom = (side // stride for side in window)
    cuts = (-left, right - whole.shape[2], -top, bottom - whole.shape[1])
    return F.pad(torch.as_tensor(whole), [side + reach for side in cuts], value=-1e4 * pools)


class Surroundings:
    """What each surrounded layer sees in and around a window of one size, on each of some photos."""

    def __init__(self, maps: Sequence[Maps], windows: Sequence[Sequence[int]]) -> None:
        """For each row: the layers' inputs on the whole canvas, and the window on it."""
        self.rows = list(zip(maps, windows))
        self.cuts: list[Tensor] = []  # by layer: [B, h, w, C]

    def _cut(self, number: int, layer: Surrounded, cells: int) -> Iterator[Tensor]:
        """For a layer that sees so many cells across a window."""
        width = self.rows[0][1][2] - self.rows[0][1][0]
        stride = stride_of(width, cells)
        short = width - cells * stride  # YOLOv9 averages neighbouring cells, which leaves one fewer
        for maps, (left, top, right, bottom) in self.rows:
            window = (left, top, right - short, bottom - short)
            yield cut(maps[number], window, stride, layer.reach, layer.pools).permute(1, 2, 0)

    def around(self, rows: Tensor) -> AbstractContextManager[None]:
        """Around a pass over the windows of these rows."""
        numbers = count()

        def surround(layer: Surrounded, features: Tensor) -> Tensor:
            if (number := next(numbers)) == len(self.cuts):
                self.cuts.append(torch.stack(list(self._cut(number, layer, features.shape[3]))).to(features))
            return _Inset.apply(features, self.cuts[number].index_select(0, rows).permute(0, 3, 1, 2), layer.reach)

        return during("surround", surround)
