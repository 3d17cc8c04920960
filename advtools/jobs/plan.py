"""How an audit shares out its time."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import torch

from advtools.errors import InputError
from advtools.files import disk
from advtools.models.contract import Detector

LEEWAY = 5  # a photo may take so many times the usual steps


@dataclass(frozen=True)
class Plan:
    targets: list[str]
    budgets: list[int]
    photos: int  # attacked at each budget, for each target
    steps: int  # the most for one of them, unless `limit` allows more
    universal_steps: int
    unseen: int
    people: int  # photos for the clothing attack
    clothes_steps: int

    def limit(self, before: Sequence[int]) -> int:
        """The most steps for a photo, given those that each took at twice the budget, if that was tried.

        Where that was easy, few photos will resist, and those can go through the restarts. None may take more than
        was planned for its whole class.
        """
        if not before or fmean(before) > self.steps / 2 or fmean(steps >= self.steps for steps in before) > 0.1:
            return self.steps
        planned = len(before) * len(self.budgets) * self.steps // LEEWAY
        return max(self.steps, min(6 * self.steps, planned))


def step_seconds(model: Detector) -> float:
    canvas = torch.full(
        (1, 3, *model.spec.resize.frame((480, 640)).canvas), 0.5, device=model.device, requires_grad=True
    )
    for _ in range(2):  # the first pass pays for setting up
        start = time.monotonic()
        if (score := model.candidates(canvas, fast=True).log_conf().amax()).requires_grad:
            torch.autograd.grad(score, canvas, materialize_grads=True)[0].sum().item()
    return max(time.monotonic() - start, 0.005)


def plan(
    seconds: float,
    step: float,
    local: bool,
    targets: list[str],
    budgets: list[int],
    fixed: tuple[bool, bool],
    people: bool,
) -> Plan:
    """Share out the time. A slow model loses classes and budgets, unless they are `fixed`, before photos."""
    fabrication, universal, clothing = (seconds * share for share in ((0.33, 0.2, 0.27) if people else (0.52, 0.28, 0)))
    usual = 10 if local else 14
    each = step * usual + 0.03  # one photo's usual steps, checks and scoring

    def room() -> float:
        return fabrication / (each * len(targets) * len(budgets))

    while room() < 12 and len(targets) > 1 and not fixed[0]:
        targets = targets[:-1]
    if room() < 6 and not fixed[1]:
        budgets = budgets[::2]
    dressing = step * 1.3 + 0.03
    clothes_steps = int(min(60, max(20, clothing / 4 / dressing)))
    return Plan(
        targets,
        budgets,
        photos=max(1, int(room())),
        steps=int(max(10, LEEWAY * usual * min(1, room()))),
        universal_steps=int(min(600, max(4, 0.8 * universal / (step * (1.1 if local else 4))))),
        unseen=int(max(4, 0.2 * universal / step)),
        people=max(1, int(clothing / (dressing * clothes_steps + 1.5))) * people,
        clothes_steps=clothes_steps,
    )


def remembered(path: Path, key: str, make: Callable[[], Plan]) -> Plan:
    """Timings vary, so the plan is kept: the same command then resumes the same stages."""
    if path.exists():
        try:
            stored = json.loads(disk.read_text(path))
            if stored["audit"] == key:
                return Plan(**stored["plan"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} exists and was not made by advtools; choose another folder") from error
    made = make()
    disk.write_text(path, json.dumps({"audit": key, "plan": asdict(made)}, indent=1))
    return made
