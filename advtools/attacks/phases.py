"""Each fabrication method as a list of phases of the one loop."""

from dataclasses import dataclass, replace

from advtools.attacks import context
from advtools.attacks.aim import Aim
from advtools.attacks.direct import Goal, Merit
from advtools.attacks.rules import Momentum, Rule, Sign

SPOT = 160  # canvas pixels: the side of a mending window


@dataclass(frozen=True)
class Phase:
    steps: int
    rule: Rule
    margin: float | None = None  # attack only this many canvas pixels around the box
    fast: bool = False
    stops_early: bool = True
    holds: bool = False  # go on until the clean detections hold too
    tidies: bool = False  # also take up photos whose object is placed already, if it disturbed others
    placed_only: bool = False  # and no others
    spot: bool = False  # attack only a square on what the last check found amiss
    merit: Merit = Goal.merit
    fresh: bool = False  # start again from the clean photo
    plan: int | None = None  # CAA's

    @property
    def whole(self) -> bool:
        return self.margin is None and not self.spot


def phases(aim: Aim) -> list[Phase]:
    settings, eps = aim.settings, aim.settings.eps
    if settings.method == "noise":
        return []
    if settings.preset == "paper" or settings.method in ("tog", "caa"):
        plans = range(context.HELPERS + 1) if settings.method == "caa" else [None]
        steps, rule = settings.steps or 80, Sign(settings.step_size or 1)
        return [Phase(steps, rule, stops_early=False, fresh=True, plan=plan) for plan in plans]
    size = settings.step_size or min(0.8 * eps + 0.2, 4)  # longer steps overshoot, whatever the budget
    wanted = [*_opening(aim, size), *_last_resorts(aim, size)]
    left, fitted = settings.steps or 10**6, []
    for phase in wanted:
        if steps := min(phase.steps, left):
            fitted.append(replace(phase, steps=steps))
            left -= steps
    return fitted


def _opening(aim: Aim, size: float) -> list[Phase]:
    """What places the object on nearly all photos."""
    eps, tidy = aim.settings.eps, aim.settings.method == "direct"
    fast = eps > 1 or aim.quick  # only a quick network's bfloat16 can tell a change of one level
    if not all(model.local for model in aim.models):
        # A transformer's detections all move together: holding them from the start keeps the object from forming.
        return [
            Phase(40, Momentum(max(0.5, size / 2.5), 12), None, fast, merit=Merit(1)),
            Phase(5 * tidy, Momentum(size / 8, 8), None, fast, holds=True, tidies=True, merit=Merit(1)),
        ]
    whole = [
        Phase(10, Momentum(max(0.5, size / 3), 8), None, fast, holds=tidy, tidies=tidy),
        Phase(40, Momentum(size / 2, 12, 0.7), None, fast, holds=tidy),
    ]
    if not aim.quick:
        return [Phase((4 if tidy else 5) + 3 * (eps < 3), Momentum(size, 4), 48, fast, stops_early=False), *whole]
    window = Phase(12 + 8 * (eps < 3), Momentum(size, 4.5, 0.4, 3), 16, fast, holds=tidy, merit=Merit(0.3))
    # Real compression would wipe out changes as slight as a mending step's.
    mends = tidy and not (aim.settings.defences or aim.settings.eot)
    return [window, *_mending(size) * mends, *whole]


def _mending(size: float) -> list[Phase]:
    """A real object comes back for a level or two on the pixels that matter most to it; more would disturb others."""
    mend = Phase(4, Momentum(size, 8, sharpness=0.12 / size), fast=True, holds=True, tidies=True, merit=Merit(ease=1))
    spot = replace(mend, rule=Momentum(size, 8, sharpness=0.25 / size), spot=True)
    return [spot, spot, replace(mend, placed_only=True)]


def _last_resorts(aim: Aim, size: float) -> list[Phase]:
    """For the photos that are left. The last phase takes what `--steps` allows."""
    if not (aim.quick and aim.settings.method == "direct"):
        return [
            Phase(60, Momentum(size, 10, 0.8), merit=Merit(2)),
            Phase(aim.settings.steps or 120, Momentum(size / 3, 30, 0.9), merit=Merit(6)),
        ]
    # A stalled photo has backed the wrong candidate, so each restart favours others, and asks no more IoU than it must.
    merit = Merit(0.3, sharpening=20, fit=0.56, by_fit=6, coarse=True)
    restarts = [
        (60, 25, merit),
        (100, 25, replace(merit, coarse=False)),
        (aim.settings.steps or 300, 50, replace(merit, focus=1, sharpening=0)),
    ]
    return [
        Phase(steps, Momentum(0.7 * size, half_life, 0.8), fast=True, fresh=True, merit=own)
        for steps, half_life, own in restarts
    ]
