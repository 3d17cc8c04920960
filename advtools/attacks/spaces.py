"""Constraints. A variable is in 0-255 levels; what a model sees is rounded to 8 bits and scaled to [0, 1]."""

import torch
from torch import Tensor

from advtools.attacks.loop import rows_of


class _Rounded(torch.autograd.Function):
    """Levels to rounded fractions, with the gradient passed straight through."""

    @staticmethod
    def forward(context: object, levels: Tensor) -> Tensor:
        return levels.round().div_(255)

    @staticmethod
    def backward(context: object, *gradients: Tensor) -> Tensor:
        return gradients[0] / 255


def rounded(levels: Tensor) -> Tensor:
    return _Rounded.apply(levels)


class Ball:
    """Images within `eps` of the clean ones; `eps` may be a map, which is zero where nothing may change."""

    def __init__(self, clean: Tensor, eps: Tensor | float) -> None:
        self.low, self.high = (clean - eps).clamp_(min=0), (clean + eps).clamp_(max=255)

    def render(self, variable: Tensor, rows: Tensor) -> Tensor:
        return rounded(variable)

    def project(self, variable: Tensor, rows: Tensor) -> Tensor:
        return variable.clamp(rows_of(self.low, rows), rows_of(self.high, rows))


class Offsets:
    """A perturbation by itself, within `eps` of zero."""

    def __init__(self, eps: float) -> None:
        self.eps = eps

    def render(self, variable: Tensor, rows: Tensor) -> Tensor:
        return rounded(variable)

    def project(self, variable: Tensor, rows: Tensor) -> Tensor:
        return variable.clamp(-self.eps, self.eps)
