"""Each fabrication method as a list of phases of the one loop."""

import cmath
import math
from dataclasses import dataclass, replace

from advtools.attacks import context
from advtools.attacks.aim import Aim
from advtools.attacks.direct import SHORTLIST, Goal, Merit, Seat
from advtools.attacks.rules import Momentum, Rule, Sign

SPOT = 160  # pixels, on a canvas of 640: the side of a mending window
THRIFTY = Merit(0.5, sharpening=9, fit=0.62)  # backs one candidate as soon as it leads, and asks for little IoU
BARELY = Merit(0.2, sharpening=15, fit=0.515, by_fit=6)
LEANS = 16
ROUTES = ((0.75, 9), (0.4, 2), (-0.6, 10), (0, 1), (0.75, 4))  # a merit's `by_class` and `by_fit`


@dataclass(frozen=True)
class Phase:
    steps: int
    rule: Rule
    margin: float | None = None  # attack only this many canvas pixels around the box
    within: float | None = None  # show the model the whole photo, but change only this many around the box
    fast: bool = False
    stops_early: bool = True
    holds: bool = False  # go on until the clean detections hold too
    tidies: bool = False  # also take up photos whose object is placed already, if it disturbed others
    placed_only: bool = False  # and no others
    follows: bool = False  # only photos that were in the phase before
    spot: bool = False  # attack only a square on what the last check found amiss
    firms: int = 0  # steps over which a quick network's smoothed slopes turn into the true ones
    exact: bool = False  # on the whole photo: go through the real resizing, and make use of how it rounds
    merit: Merit = Goal.merit
    fresh: bool = False  # start again from the clean photo
    round: int | None = None  # of a contest between seats, which the lowest loss wins
    place: int | None = None  # go on with the run that came in this place in the round before
    plan: int | None = None  # CAA's
    until: int | None = None  # the most steps for a photo, with those of the phases before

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
    return [replace(phase, until=settings.steps) for phase in (*_opening(aim, size), *_last_resorts(aim, size))]


def _opening(aim: Aim, size: float) -> list[Phase]:
    """What places the object on nearly all photos."""
    eps, tidy = aim.settings.eps, aim.settings.method == "direct"
    fast = eps > 1 or aim.quick  # only a quick network's bfloat16 can tell a change of one level
    if not all(model.local for model in aim.models):
        return _for_transformers(size, fast, tidy)
    whole = [
        Phase(10, Momentum(max(0.5, size / 3), 8), fast=fast, holds=tidy, tidies=tidy),
        Phase(40, Momentum(size / 2, 12, 0.7), fast=fast, holds=tidy),
    ]
    if not aim.quick:
        return [Phase((4 if tidy else 5) + 3 * (eps < 3), Momentum(size, 4), 48, fast=fast, stops_early=False), *whole]
    window = Phase(8, Momentum(size / 2.4, 8, 0.4, 3), 80, fast=fast, holds=tidy, merit=Merit(0.3))
    windows = [replace(window, steps=12, rule=Momentum(1.6 * size, 2, 0.3, 2), margin=20), window]
    if eps < 3:  # a small budget needs more pixels, and more careful steps
        windows = [replace(window, steps=20, rule=Momentum(1.1 * size, 20 / eps**2, 0.5, 5), firms=20, merit=THRIFTY)]
    if not tidy or aim.corrupted:  # real compression would wipe out changes as slight as a mending step's
        return [*windows, *whole]
    # What mending could not put right, longer steps do not either.
    return [*windows, *_mending(size), *(replace(phase, tidies=False) for phase in whole)]


def _for_transformers(size: float, fast: bool, tidy: bool) -> list[Phase]:
    """Their detections all move together: holding them from the start keeps the object from forming."""
    whole = Phase(40, Momentum(max(0.5, size / 2.5), 12), fast=fast, merit=Merit(1))
    if not tidy:
        return [whole]
    # Given every pixel, the attack raises objects all over the photo.
    near = replace(whole, steps=30, rule=Momentum(size / 1.35, 6), within=64)
    # In a crowd the harm outweighs the goal, so the step of lowest loss has often lost the object again.
    merit = Merit(2, ease=1, worst=SHORTLIST, lenient=True)
    mend = replace(whole, steps=6, rule=Momentum(size / 4, 8, sharpness=0.25), merit=merit)
    mend = replace(mend, holds=True, tidies=True, placed_only=True)
    return [near, replace(mend, steps=10, within=near.within), whole, replace(mend, follows=True)]


def _mending(size: float) -> list[Phase]:
    """A real object comes back for a level or two on the pixels that matter most to it; more would disturb others."""
    mend = Phase(4, Momentum(size, 8, sharpness=0.12 / size), fast=True, holds=True, tidies=True, merit=Merit(ease=1))
    spot = replace(mend, rule=Momentum(size, 8, sharpness=0.25 / size), spot=True)
    return [spot, spot, spot, replace(mend, placed_only=True)]


def _last_resorts(aim: Aim, size: float) -> list[Phase]:
    """For the photos that are left. The last phase takes what `--steps` allows."""
    if not (aim.quick and aim.settings.method == "direct"):
        return [
            Phase(60, Momentum(size, 10, 0.8), merit=Merit(2)),
            Phase(aim.settings.steps or 120, Momentum(size / 3, 30, 0.9), merit=Merit(6)),
        ]
    # A stalled photo has backed the wrong candidate, so each restart favours others.
    restarts = [
        _restart(40, Momentum(1.1 * size, 15, 0.5, 5), 30, replace(THRIFTY, seat=Seat())),
        _restart(60, Momentum(1.1 * size, 20, 0.5, 5), 40, THRIFTY),
        _restart(100, Momentum(1.5 * size, 25, 0.6, 10), 20, replace(BARELY, roams=12)),
    ]
    *contest, last = _contest(size)
    resorts = [*restarts, *contest, replace(last, steps=aim.settings.steps or last.steps)]
    return [replace(phase, exact=not aim.corrupted) for phase in resorts]


def _restart(steps: int, rule: Rule, firms: int, merit: Merit) -> Phase:
    return Phase(steps, rule, fast=True, fresh=True, firms=firms, merit=merit)


def _contest(size: float) -> list[Phase]:
    """The cell that is easiest to fool may lie well off the box's middle. Short heats find it, and the best go on.

    Early rounds begin with long steps on smoothed slopes again, which shakes a run out of its rut. Steady ones keep
    to the true slopes, with steps that stay long, so that single pixels go on changing sides. No further steps improve
    on those, but another route to the same cell may, so the winner's seat starts afresh with other weights.
    """
    few = replace(BARELY, sharing=6)
    heat = _restart(12, Momentum(1.6 * size, 6, 0.6, 10), 12, few)
    second = Phase(40, Momentum(1.6 * size, 12, 0.6, 10), fast=True, firms=20, merit=few)
    later = Phase(60, Momentum(2 * size, 10, 0.6, 10), fast=True, firms=20, merit=replace(few, by_fit=10, sharing=24))
    roaming = replace(later, merit=replace(later.merit, roams=22))  # lets a neighbouring cell take over
    steady = Phase(80, Momentum(size, 200, 0.9, 10), fast=True, merit=replace(roaming.merit, fit=0.506, by_fit=6))
    route = _restart(24, Momentum(1.6 * size, 20, 0.6, 10), 32, few)
    # A sunflower's seeds, evenly over the ellipse that fills the box.
    leans = [cmath.rect(0.5 * math.sqrt((n + 0.5) / LEANS), n * math.pi * (3 - math.sqrt(5))) for n in range(LEANS)]
    seats = [Seat(level, (lean.real, lean.imag)) for level in (0, 1) for lean in leans]

    def best(count: int, phase: Phase) -> list[Phase]:
        return [replace(phase, place=place) for place in range(count)]

    rounds = [
        [replace(heat, merit=replace(few, seat=seat)) for seat in seats],
        best(9, second),
        best(3, later),
        best(2, roaming),
        best(2, steady),
        [replace(route, place=0, merit=replace(few, by_class=by_class, by_fit=by_fit)) for by_class, by_fit in ROUTES],
        best(len(ROUTES), replace(later, steps=50)),
        best(2, replace(steady, steps=60)),
        best(1, replace(steady, merit=replace(steady.merit, by_fit=12))),  # a confident box may still fit too badly
    ]
    return [replace(phase, round=number) for number, own in enumerate(rounds) for phase in own]
