"""A convolutional network rebuilt for attack steps: the same outputs, from cheaper passes.

It can also be run on a window of the canvas. Zero padding at the window's edge would show every layer a border
that the photo does not have, so there the deeper layers are given the features of the whole photo instead.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advtools.models.predictor import Maps

Ramp = tuple[float, float]  # a slope's value at 0, and its rise for each unit
SHALLOW, DEEP = (0.48, 0.4), (0.44, 0.27)  # a step moves deep features further
POOLED = 0.5  # of a maximum's gradient is kept: it names one cell, which a long step replaces
_this_thread = threading.local()  # several batches go through one network at once


class _Smoothed(torch.autograd.Function):
    """SiLU, whose slope may be taken as a ramp from 0 to 1: the true one overshoots, and misleads long steps."""

    @staticmethod
    def forward(context: Any, values: Tensor, ramp: Ramp) -> Tensor:
        context.save_for_backward(values)
        context.ramp, context.truth = ramp if smoothed() else None, getattr(_this_thread, "truth", None)
        return F.silu(values)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (values,), gradient = context.saved_tensors, gradients[0]

        def true() -> Tensor:  # a concatenation hands back slices, on which the CPU's kernel is seven times slower
            return torch.ops.aten.silu_backward(gradient.contiguous(memory_format=torch.channels_last), values)

        if context.ramp is None:
            return true(), None
        smooth = torch.add(context.ramp[0], values, alpha=context.ramp[1]).clamp_(0, 1).mul_(gradient)
        return smooth if context.truth is None else smooth.lerp_(true(), context.truth.to(smooth)), None


class _SiLU(nn.Module):
    def __init__(self, ramp: Ramp) -> None:
        super().__init__()
        self.ramp = ramp

    def forward(self, values: Tensor) -> Tensor:
        return _Smoothed.apply(values, self.ramp)


class _Inset(torch.autograd.Function):
    """Writes features into the middle of a map that is `reach` cells larger all round."""

    @staticmethod
    def forward(context: Any, features: Tensor, around: Tensor, layer: "_Padded") -> Tensor:
        context.middle = (..., *[slice(layer.reach, -layer.reach)] * 2)
        context.damped = layer.pools and getattr(_this_thread, "truth", None) is None
        around[context.middle] = features
        return around.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        gradient = gradients[0][context.middle]
        return gradient * POOLED if context.damped else gradient, None, None


def reach(layer: Any) -> int:
    """The cells that a convolution or pooling reads beyond each edge of its input."""
    if isinstance(layer, nn.MaxPool2d) and isinstance(layer.padding, int):
        return layer.padding
    return int(layer.padding[0]) if type(layer) is nn.Conv2d and layer.padding[0] == layer.padding[1] else 0


class _Padded(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer, self.reach, self.pools = layer, reach(layer), isinstance(layer, nn.MaxPool2d)

    def forward(self, features: Tensor) -> Tensor:
        layer = self.layer
        if getattr(_this_thread, "surround", None) is None:
            return layer(features)
        wider = _this_thread.surround(self, features)
        if self.pools:
            return F.max_pool2d(wider, layer.kernel_size, layer.stride)
        return F.conv2d(wider, layer.weight, layer.bias, layer.stride, 0, layer.dilation, layer.groups)


class _Stem(nn.Module):
    """A first convolution of stride 2, as one of stride 1 on blocks of 2x2 pixels: its gradient costs a third.

    It reads levels, which bfloat16 holds exactly; their fractions of 255 it would round by up to half a level.
    """

    def __init__(self, conv: Any) -> None:
        super().__init__()
        before = 2 - conv.padding[0]
        weight = F.pad(conv.weight / 255, [before, 6 - conv.kernel_size[0] - before] * 2)
        self.blocks = nn.Conv2d(12, conv.out_channels, 3, padding=1, device="meta")
        self.blocks.weight, self.blocks.bias = nn.Parameter(self._blocks(weight), requires_grad=False), conv.bias

    @staticmethod
    def _blocks(pixels: Tensor) -> Tensor:
        rows = pixels.permute(0, 2, 3, 1).unflatten(1, (-1, 2)).unflatten(3, (-1, 2))
        return rows.transpose(2, 3).flatten(3).permute(0, 3, 1, 2)

    def forward(self, canvas: Tensor) -> Tensor:
        return self.blocks(self._blocks((canvas * 255).to(self.blocks.weight.dtype)))


class _Pointwise(nn.Module):
    """A 1x1 convolution as a matrix product, which needs no plan for each shape and has a cheaper gradient."""

    def __init__(self, conv: Any) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features.permute(0, 2, 3, 1), self.conv.weight.flatten(1), self.conv.bias).permute(0, 3, 1, 2)


def _rebuilt(layer: Any, ramp: Ramp) -> nn.Module:
    if type(layer) is nn.Conv2d and (*layer.kernel_size, *layer.stride, layer.groups) == (1,) * 5 and not reach(layer):
        return _Pointwise(layer)
    if isinstance(layer, nn.SiLU):
        return _SiLU(ramp)
    first = type(layer) is nn.Conv2d and layer.in_channels == 3 and reach(layer)
    return _Stem(layer) if first and layer.stride == (2, 2) and layer.kernel_size in ((3, 3), (6, 6)) else layer


def rebuild(body: nn.Module, surrounded: Sequence[nn.Module] = (), deep: int = 0) -> None:
    """Swap the layers of a frozen list of blocks in place. Each keeps its name. Blocks are `deep` from that number."""
    for name, layer in list(body.named_modules(remove_duplicate=False))[1:]:
        ramp = DEEP if int(name.partition(".")[0]) >= deep else SHALLOW
        body.set_submodule(name, _Padded(layer) if layer in surrounded else _rebuilt(layer, ramp))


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
def _during(name: str, value: Any) -> Iterator[None]:
    setattr(_this_thread, name, value)
    try:
        yield
    finally:
        setattr(_this_thread, name, None)


def firming(truth: Tensor) -> AbstractContextManager[None]:
    """Around a pass whose slopes are this share of the true ones, and ramps for the rest."""
    return _during("truth", truth)


def smoothed() -> bool:
    """Whether this thread's pass has ramps for slopes: on a window, or while `firming`."""
    return any(getattr(_this_thread, name, None) is not None for name in ("surround", "truth"))


class Surroundings:
    """What each surrounded layer sees in and around a window of one size, on each of some photos."""

    def __init__(self, maps: Sequence[Maps], widths: Sequence[int], windows: Sequence[Sequence[int]]) -> None:
        """For each row: the layers' inputs on the whole canvas, its width, and the window on it."""
        self.rows = list(zip(maps, widths, windows))
        self.cuts: list[Tensor] = []  # by layer: [B, h, w, C]

    def _cut(self, number: int, layer: _Padded) -> Iterator[Tensor]:
        for maps, width, window in self.rows:
            whole = torch.as_tensor(maps[number])
            left, top, right, bottom = (side * whole.shape[2] // width for side in window)
            cuts = (-left, right - whole.shape[2], -top, bottom - whole.shape[1])
            yield F.pad(whole, [side + layer.reach for side in cuts], value=-1e4 * layer.pools).permute(1, 2, 0)

    def around(self, rows: Tensor) -> AbstractContextManager[None]:
        """Around a pass over the windows of these rows."""
        numbers = count()

        def surround(layer: _Padded, features: Tensor) -> Tensor:
            if (number := next(numbers)) == len(self.cuts):
                self.cuts.append(torch.stack(list(self._cut(number, layer))).to(features))
            return _Inset.apply(features, self.cuts[number].index_select(0, rows).permute(0, 3, 1, 2), layer)

        return _during("surround", surround)
