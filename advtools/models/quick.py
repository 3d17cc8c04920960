"""A convolutional network rebuilt for attack steps: the same outputs, from cheaper passes.

It can also be run on a window of the canvas. Zero padding at the window's edge would show every layer a border
that the photo does not have, so there each layer is given the features of the whole clean photo instead.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_this_thread = threading.local()  # several batches go through one network at once


class _Smoothed(torch.autograd.Function):
    """SiLU. On a window its slope is taken as sigmoid(2x): the true one overshoots 0 and 1, and misleads long steps."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        context.save_for_backward(values)
        context.smooth = windowed()
        return F.silu(values)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        # A concatenation hands back slices, on which the CPU's kernel is seven times slower.
        gradient = gradients[0].contiguous(memory_format=torch.channels_last)
        if context.smooth:
            return torch.ops.aten.softplus_backward(gradient, context.saved_tensors[0], 2, 20)
        return torch.ops.aten.silu_backward(gradient, context.saved_tensors[0])


class _SiLU(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return _Smoothed.apply(values)


class _Inset(torch.autograd.Function):
    """Writes features into the middle of a map that is `reach` cells larger all round."""

    @staticmethod
    def forward(context: Any, features: Tensor, around: Tensor, reach: int) -> Tensor:
        context.middle = (..., slice(reach, -reach), slice(reach, -reach))
        around[context.middle] = features
        return around.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0][context.middle], None, None


class _Padded(nn.Module):
    """A convolution or pooling that reads `reach` cells beyond the edge of its input."""

    def __init__(self, layer: Any, reach: int) -> None:
        super().__init__()
        self.layer, self.reach, self.pools = layer, reach, isinstance(layer, nn.MaxPool2d)

    def forward(self, features: Tensor) -> Tensor:
        layer, surround = self.layer, getattr(_this_thread, "surround", None)
        if surround is None or (wider := surround(self, features)) is None:
            return layer(features)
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
        blocks = nn.Conv2d(12, conv.out_channels, 3, padding=1, device="meta")
        blocks.weight, blocks.bias = nn.Parameter(self._blocks(weight), requires_grad=False), conv.bias
        self.blocks = _Padded(blocks, 1)

    @staticmethod
    def _blocks(pixels: Tensor) -> Tensor:
        rows = pixels.permute(0, 2, 3, 1).unflatten(1, (-1, 2)).unflatten(3, (-1, 2))
        return rows.transpose(2, 3).flatten(3).permute(0, 3, 1, 2)

    def forward(self, canvas: Tensor) -> Tensor:
        return self.blocks(self._blocks((canvas * 255).to(self.blocks.layer.weight.dtype)))


def _rebuilt(layer: Any) -> nn.Module:
    if isinstance(layer, nn.SiLU):
        return _SiLU()
    if isinstance(layer, nn.MaxPool2d) and isinstance(layer.padding, int) and layer.padding:
        return _Padded(layer, layer.padding)
    if type(layer) is not nn.Conv2d or layer.padding[0] != layer.padding[1] or not layer.padding[0]:
        return layer
    if layer.in_channels == 3 and layer.stride == (2, 2) and layer.kernel_size in ((3, 3), (6, 6)):
        return _Stem(layer)
    return _Padded(layer, int(layer.padding[0]))


def rebuild(body: nn.Module) -> None:
    """Swap the layers of a frozen network in place. Each keeps its name."""
    for parent in list(body.modules()):
        for name, layer in list(parent.named_children()):
            setattr(parent, name, _rebuilt(layer))


@contextmanager
def _surrounded(surround: Callable[[_Padded, Tensor], Tensor | None]) -> Iterator[None]:
    _this_thread.surround = surround
    try:
        yield
    finally:
        _this_thread.surround = None


def windowed() -> bool:
    """Whether this thread's pass records or uses surroundings."""
    return getattr(_this_thread, "surround", None) is not None


class Surroundings:
    """What each layer of a rebuilt network sees in and around a window of one size, on each of some clean photos."""

    def __init__(self) -> None:
        self.parts: list[list[Tensor]] = []  # by pass, then by layer: [B, h, w, C]

    @contextmanager
    def recording(self, width: int, window: Sequence[int], count: int) -> Iterator[None]:
        """Around a pass over canvases of this width, of which the first `count` become the next rows."""

        def keep(layer: _Padded, features: Tensor) -> None:
            left, top, right, bottom = (side * features.shape[3] // width for side in window)
            cuts = (-left, right - features.shape[3], -top, bottom - features.shape[2])
            cut = F.pad(features[:count], [side + layer.reach for side in cuts], value=-1e4 if layer.pools else 0)
            self.parts[-1].append(cut.permute(0, 2, 3, 1))

        self.parts.append([])
        with _surrounded(keep):
            yield

    @contextmanager
    def around(self, rows: Tensor) -> Iterator[None]:
        """Around a pass over the windows of these rows."""
        if len(self.parts) > 1:
            self.parts = [[torch.cat(layer) for layer in zip(*self.parts)]]
        maps = (whole.index_select(0, rows).permute(0, 3, 1, 2) for whole in self.parts[0])
        with _surrounded(lambda layer, features: _Inset.apply(features, next(maps), layer.reach)):
            yield
