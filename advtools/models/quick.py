"""A convolutional network rebuilt for attack steps: the same outputs, from cheaper passes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advtools.models.surroundings import StandIn, Surrounded, during, reach, this_pass

type Ramp = tuple[float, float]  # a slope's value at 0, and its rise for each unit
SHALLOW, DEEP = (0.48, 0.4), (0.44, 0.27)  # a step moves deep features further


class _Smoothed(torch.autograd.Function):
    """SiLU, whose slope may be taken as a ramp from 0 to 1: the true one overshoots, and misleads long steps."""

    @staticmethod
    def forward(context: Any, values: Tensor, ramp: Ramp) -> Tensor:
        context.save_for_backward(values)
        context.ramp, context.truth = ramp if smoothed() else None, getattr(this_pass, "truth", None)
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


class _Stem(StandIn):
    """A first convolution of stride 2, as one of stride 1 on blocks of 2x2 pixels: its gradient costs a third.

    It reads levels, which bfloat16 holds exactly; their fractions of 255 it would round by up to half a level.
    """

    def __init__(self, conv: Any) -> None:
        super().__init__(conv)
        before = 2 - conv.padding[0]
        weight = F.pad(conv.weight / 255, [before, 6 - conv.kernel_size[0] - before] * 2)
        self.blocks = nn.Conv2d(12, conv.out_channels, 3, padding=1)  # on the meta device it would import sympy
        self.blocks.weight, self.blocks.bias = nn.Parameter(self._blocks(weight), requires_grad=False), conv.bias

    @staticmethod
    def _blocks(pixels: Tensor) -> Tensor:
        rows = pixels.permute(0, 2, 3, 1).unflatten(1, (-1, 2)).unflatten(3, (-1, 2))
        return rows.transpose(2, 3).flatten(3).permute(0, 3, 1, 2)

    def forward(self, canvas: Tensor) -> Tensor:
        return self.blocks(self._blocks((canvas * 255).to(self.blocks.weight.dtype)))


class _Pointwise(StandIn):
    """A 1x1 convolution as a matrix product, which needs no plan for each shape and has a cheaper gradient."""

    def forward(self, features: Tensor) -> Tensor:
        conv = self.layer
        return F.linear(features.permute(0, 2, 3, 1), conv.weight.flatten(1), conv.bias).permute(0, 3, 1, 2)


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
        body.set_submodule(name, Surrounded(layer) if layer in surrounded else _rebuilt(layer, ramp))


def firming(truth: Tensor) -> AbstractContextManager[None]:
    """Around a pass whose slopes are this share of the true ones, and ramps for the rest."""
    return during("truth", truth)


def smoothed() -> bool:
    """Whether this thread's pass has ramps for slopes: on a window, or while `firming`."""
    return any(getattr(this_pass, name, None) is not None for name in ("surround", "body", "truth"))
