"""Update rules. Each treats the images of a batch apart, and keeps its memory in tensors with a row for each."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


def _each(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return _each((first * second).flatten(1).sum(1), first)


def _decayed(first: float, last: float | None, step: int, steps: int) -> float:
    return first if last is None else last + (first - last) * (1 + math.cos(math.pi * step / steps)) / 2


class Rule:
    needs_gradient = True
    slots = 0  # tensors of memory shaped like the variable

    def start(self, variable: Tensor) -> list[Tensor]:
        return [torch.zeros_like(variable) for _ in range(self.slots)]

    def __call__(
        self, variable: Tensor, gradient: Tensor, loss: Tensor, memory: list[Tensor], step: int, steps: int
    ) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Sign(Rule):
    """Fixed steps against the gradient's sign: PGD, and TFA's Equation 8."""

    size: float

    def __call__(
        self, variable: Tensor, gradient: Tensor, loss: Tensor, memory: list[Tensor], step: int, steps: int
    ) -> Tensor:
        return variable - self.size * gradient.sign()


@dataclass(frozen=True)
class Momentum(Rule):
    """Steps that shrink from `size`, halving after `half_life` of them, along a running mean of gradients.

    A pixel takes the full step only if its gradient is at least `1 / sharpness` of the image's mean one.
    """

    size: float
    half_life: float
    momentum: float = 0.5
    sharpness: float = 4.0

    def __call__(
        self, variable: Tensor, gradient: Tensor, loss: Tensor, memory: list[Tensor], step: int, steps: int
    ) -> Tensor:
        pixels = tuple(range(1, gradient.ndim))
        if not step:  # a smaller photo is padded in its batch, with pixels that have no gradient
            memory[:] = [torch.zeros_like(gradient), gradient.sign().abs_().sum(pixels, keepdim=True).clamp_(min=1)]
        scratch = gradient.abs()  # used again below: fresh memory of this size costs more than the arithmetic
        kept, typical = self.momentum if step else 0, scratch.sum(pixels, keepdim=True) / memory[1] + 1e-30
        memory[0].mul_(kept).addcmul_(gradient, self.sharpness * (1 - kept) / typical)
        direction = torch.clamp(memory[0], -1, 1, out=scratch)
        return torch.add(variable, direction, alpha=-self.size / (1 + step / self.half_life), out=scratch)


@dataclass(frozen=True)
class Adam(Rule):
    """Adam (Kingma and Ba, 2015); with `last`, its rate falls to that on a cosine."""

    size: float
    last: float | None = None
    betas: tuple[float, float] = (0.9, 0.999)
    slots = 2

    def __call__(
        self, variable: Tensor, gradient: Tensor, loss: Tensor, memory: list[Tensor], step: int, steps: int
    ) -> Tensor:
        memory[:] = [torch.lerp(new, old, beta) for new, old, beta in zip((gradient, gradient**2), memory, self.betas)]
        mean, square = (value / (1 - beta ** (step + 1)) for value, beta in zip(memory, self.betas))
        return variable - _decayed(self.size, self.last, step, steps) * mean / (square.sqrt() + 1e-12)


@dataclass(frozen=True)
class DeepFool(Rule):
    """The shortest step to where the linearised loss is zero, and a little further (Moosavi-Dezfooli et al., 2016)."""

    overshoot: float = 0.02

    def __call__(
        self, variable: Tensor, gradient: Tensor, loss: Tensor, memory: list[Tensor], step: int, steps: int
    ) -> Tensor:
        reach = _each(loss.clamp(min=0) + 1e-3, variable) * (1 + self.overshoot)
        return variable - reach * gradient / (_dot(gradient, gradient) + 1e-20)


@dataclass(frozen=True)
class LBFGS(Rule):
    """Limited-memory BFGS with unit steps and no line search. The first step moves the mean pixel by `size`."""

    size: float
    slots = 2 + 2 * 7  # the last point and gradient, then pairs of their changes, newest first

    def __call__(
        self, variable: Tensor, gradient: Tensor, loss: Tensor, memory: list[Tensor], step: int, steps: int
    ) -> Tensor:
        changes = [variable - memory[0], gradient - memory[1]] if step else memory[2:4]
        memory[:] = [variable, gradient, *changes, *memory[2:-2]]
        pairs = [(s, y, torch.where(_dot(s, y) > 1e-12, 1 / _dot(s, y), 0)) for s, y in zip(memory[2::2], memory[3::2])]
        direction, shares = gradient, []
        for s, y, inverse in pairs:
            shares.append(inverse * _dot(s, direction))
            direction = direction - shares[-1] * y
        _, y, inverse = pairs[0]
        cautious = self.size / (_each(gradient.flatten(1).abs().mean(1), variable) + 1e-20)
        direction = direction * torch.where(inverse > 0, 1 / (inverse * _dot(y, y)), cautious)
        for (s, y, inverse), share in zip(reversed(pairs), reversed(shares)):
            direction = direction + s * (share - inverse * _dot(y, direction))
        return variable - direction


@dataclass(frozen=True)
class Trials(Rule):
    """Random search: goes through `draws` [steps, ...], and leaves it to the loop to keep the best."""

    draws: Tensor
    needs_gradient = False

    def __call__(
        self, variable: Tensor, gradient: Tensor, loss: Tensor, memory: list[Tensor], step: int, steps: int
    ) -> Tensor:
        return self.draws[step].expand_as(variable)
