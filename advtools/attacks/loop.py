"""The one optimisation loop. An attack is a space to search, an objective and an update rule."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Protocol

import torch
from torch import Tensor

from advtools.attacks.rules import Rule


class Space(Protocol):
    """The constraint. `rows` says which of the batch's images are still in play."""

    def render(self, variable: Tensor, rows: Tensor) -> Tensor: ...

    def project(self, variable: Tensor, rows: Tensor) -> Tensor: ...


# From images, their rows and the step number to each image's loss, and whether it is worth checking.
type Objective = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
# From rows and their images to whether each is finished.
type Check = Callable[[list[int], Tensor], Sequence[bool]]


@dataclass
class State:
    """The images still in play. A run can be continued from this alone."""

    step: int
    variable: Tensor
    memory: list[Tensor]  # the rule's


@dataclass(frozen=True)
class Outcome:
    variable: Tensor  # for each image: the one that passed its check, else the best or the last
    steps: list[int]
    gradient: list[bool]  # whether the first gradient was finite and not zero
    lowest: list[float]  # the loss of the best, if that is kept


def optimise(
    space: Space,
    objective: Objective,
    rule: Rule,
    state: State,
    steps: int,
    check: Check | None = None,
    keep_best: bool = True,
    after_step: Callable[[State], None] | None = None,
    least: int = 0,
) -> Outcome:
    """Minimise the objective. The host waits for the device only to keep the best, or to `check`, from step `least`."""
    count, first = len(state.variable), state.step
    playing, rows = list(range(count)), torch.arange(count, device=state.variable.device)
    result, lowest, used = list(state.variable), [math.inf] * count, [steps] * count
    healthy = torch.ones(count, dtype=torch.bool)
    state.memory = state.memory or rule.start(state.variable)

    while state.step < steps or (state.step == steps and (check or keep_best)):
        variable = state.variable.detach().requires_grad_(rule.needs_gradient and state.step < steps)
        images = space.render(variable, rows)
        loss, ready = objective(images, rows, state.step)
        for place, (row, value) in enumerate(zip(playing, loss.tolist()) if keep_best else ()):
            if value < lowest[row]:
                lowest[row], result[row] = value, state.variable[place].clone()

        passed = []
        if check and state.step >= least and (tried := list(compress(range(len(playing)), ready.tolist()))):
            passed = list(compress(tried, check([playing[place] for place in tried], rows_of(images.detach(), tried))))
        for place in passed:
            result[playing[place]], used[playing[place]] = state.variable[place].clone(), state.step
        staying = [place for place in range(len(playing)) if place not in passed]
        playing = [playing[place] for place in staying]
        if state.step == steps or not playing:
            state.variable = rows_of(state.variable, staying)
            break

        gradient = gradient_of(rows_of(loss, staying), variable)
        if state.step == first and rule.needs_gradient:
            healthy = usable(gradient)
            healthy[passed] = True  # they were left out
        moved = rule(variable.detach(), gradient.nan_to_num_(0, 0, 0), loss.detach(), state.memory, state.step, steps)
        state.variable, state.step = space.project(moved, rows), state.step + 1
        if passed:
            rows, state.variable, *state.memory = (
                rows_of(own, staying) for own in (rows, state.variable, *state.memory)
            )
        if after_step:
            after_step(state)
    for place, row in enumerate(() if keep_best else playing):
        result[row] = state.variable[place]
    variables = torch.stack([own.movedim(0, -1) for own in result]).movedim(-1, 1)
    return Outcome(variables, used, healthy.tolist(), lowest)


def rows_of(values: Tensor, places: list[int] | Tensor) -> Tensor:
    """Some of a batch's rows, in order. Plain indexing would copy a channels-last batch value by value."""
    if len(places) == len(values):
        return values
    index = torch.as_tensor(places, dtype=torch.long, device=values.device)
    return values.movedim(1, -1).index_select(0, index).movedim(-1, 1) if values.ndim > 1 else values[index]


def usable(gradient: Tensor) -> Tensor:
    size = gradient.abs().sum(tuple(range(1, gradient.ndim)))
    return size.isfinite() & (size > 0)


def gradient_of(loss: Tensor, variable: Tensor) -> Tensor:
    if not (loss.requires_grad and variable.requires_grad):
        return torch.zeros_like(variable)
    return torch.autograd.grad(loss.sum(), variable, materialize_grads=True)[0]
