"""The one optimisation loop. An attack is a space to search, an objective and an update rule."""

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
Objective = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
# From rows and their images to whether each is finished.
Check = Callable[[list[int], Tensor], Sequence[bool]]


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


def optimise(
    space: Space,
    objective: Objective,
    rule: Rule,
    state: State,
    steps: int,
    check: Check | None = None,
    keep_best: bool = True,
    after_step: Callable[[State], None] | None = None,
) -> Outcome:
    """Minimise the objective. The host waits for the device only between steps, and only to run a `check`."""
    count, device = len(state.variable), state.variable.device
    rows, used = torch.arange(count, device=device), [steps] * count
    result, lowest = state.variable.clone(), torch.full((count,), torch.inf, device=device)
    healthy, first = torch.ones(count, dtype=torch.bool, device=device), state.step
    state.memory = state.memory or rule.start(state.variable)

    while state.step < steps or (state.step == steps and (check or keep_best)):
        variable = state.variable.detach().requires_grad_(rule.needs_gradient and state.step < steps)
        images = space.render(variable, rows)
        loss, ready = objective(images, rows, state.step)
        if keep_best:
            better = loss.detach() < lowest[rows]
            lowest[rows] = torch.where(better, loss.detach(), lowest[rows])
            result[rows] = torch.where(better.view(-1, *[1] * (variable.ndim - 1)), variable.detach(), result[rows])

        staying = list(range(len(rows)))
        if check and (tried := list(compress(staying, ready.tolist()))):
            passed = list(compress(tried, check(rows[tried].tolist(), images.detach()[tried])))
            result[rows[passed]] = variable.detach()[passed]
            for row in rows[passed].tolist():
                used[row] = state.step
            staying = sorted(set(staying) - set(passed))
        if state.step == steps or not staying:
            break

        gradient = gradient_of(loss, variable)
        if state.step == first and rule.needs_gradient:
            healthy[rows] = usable(gradient)
        moved = rule(variable.detach(), gradient.nan_to_num(0, 0, 0), loss.detach(), state.memory, state.step, steps)
        state.variable, state.step = space.project(moved, rows), state.step + 1
        if len(staying) < len(rows):
            rows, state.variable, state.memory = (
                rows[staying],
                state.variable[staying],
                [m[staying] for m in state.memory],
            )
        if after_step:
            after_step(state)
    if not keep_best:
        result[rows] = state.variable
    return Outcome(result, used, healthy.tolist())


def usable(gradient: Tensor) -> Tensor:
    size = gradient.flatten(1).abs().sum(1)
    return size.isfinite() & (size > 0)


def gradient_of(loss: Tensor, variable: Tensor) -> Tensor:
    if not (loss.requires_grad and variable.requires_grad):
        return torch.zeros_like(variable)
    return torch.autograd.grad(loss.sum(), variable, materialize_grads=True)[0]
