"""Image-specific fabrication (TFA's Algorithm 1): a method is a list of phases of the one loop."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from advtools.attacks import context
from advtools.attacks.aim import MARGIN, Aim
from advtools.attacks.direct import Goal
from advtools.attacks.loop import State, optimise
from advtools.attacks.rules import Momentum, Rule, Sign
from advtools.attacks.spaces import Ball
from advtools.attacks.view import Scene, Victim
from advtools.metrics.success import judge
from advtools.models.detections import Detections, in_fractions, in_pixels
from advtools.models.predictor import Predictor
from advtools.transforms.corruptions import Corruption


@dataclass(frozen=True)
class Phase:
    steps: int
    rule: Rule
    margin: float | None = None  # attack only this many canvas pixels around the box; such a phase proves nothing
    fast: bool = False
    stops_early: bool = True
    holds: bool = False  # go on until the clean detections hold too
    tidies: bool = False  # also take up photos whose object is placed already, if it disturbed others
    focus: float = Goal.focus
    plan: int | None = None  # CAA's; each plan starts from the clean photo


def phases(aim: Aim) -> list[Phase]:
    settings, eps = aim.settings, aim.settings.eps
    if settings.method == "noise":
        return []
    if settings.preset == "paper" or settings.method in ("tog", "caa"):
        plans = range(context.HELPERS + 1) if settings.method == "caa" else [None]
        return [
            Phase(settings.steps or 80, Sign(settings.step_size or 1), stops_early=False, plan=plan) for plan in plans
        ]
    # Longer steps than these overshoot, whatever the budget; and bfloat16 cannot tell a change of one level.
    size, fast, tidy = settings.step_size or min(0.8 * eps + 0.2, 4), eps > 1, settings.method == "direct"
    if all(model.local for model in aim.models):
        opening = [
            Phase((4 if tidy else 5) + 3 * (eps < 3), Momentum(size, 4), 48, fast),
            Phase(10, Momentum(max(0.5, size / 3), 8), None, fast, holds=tidy, tidies=tidy),
            Phase(40, Momentum(size / 2, 12, 0.7), None, fast, holds=tidy),
        ]
    else:  # a transformer's detections all move together: holding them from the start keeps the object from forming
        opening = [
            Phase(40, Momentum(max(0.5, size / 2.5), 12), None, fast, focus=1),
            Phase(5 * tidy, Momentum(size / 8, 8), None, fast, holds=True, tidies=True, focus=1),
        ]
    wanted = [
        *opening,
        Phase(60, Momentum(size, 10, 0.8), focus=2),
        Phase(settings.steps or 120, Momentum(size / 3, 30, 0.9), focus=6),
    ]
    left, fitted = settings.steps or 10**6, []
    for phase in wanted:
        if steps := min(phase.steps, left):
            fitted.append(replace(phase, steps=steps))
            left -= steps
    return fitted


@dataclass
class Attempt:
    """One photo's attack so far."""

    victim: Victim
    rng: np.random.Generator
    clean: list[Detections]  # by model
    work: np.ndarray
    steps: int = 0
    gradient: bool = True
    rank: tuple[int, int] = (-1, 0)  # of `photo`: 0 failed, 1 anywhere, 2 placed; then minus the objects disturbed
    photo: np.ndarray = field(init=False)  # the best that the real prediction path has seen

    def finished(self, tidy: bool) -> bool:
        return self.rank >= (2, 0) if tidy else self.rank[0] == 2


class Fabricator:
    def __init__(self, aim: Aim, predictors: Sequence[Predictor]) -> None:
        self.aim, self.predictors = aim, predictors
        self.phases = phases(aim)
        self.conditions = [*aim.conditions, *[Corruption()] * aim.settings.eot]

    def __call__(
        self, photos: Sequence[np.ndarray], clean: Sequence[list[Detections]], rngs: Sequence[np.random.Generator]
    ) -> list[Attempt]:
        """Attack photos of one shape, given each model's detections on them."""
        victims = [Victim.of(photo, self.aim.models) for photo in photos]
        attempts = [Attempt(victim, rng, found, victim.work) for victim, rng, found in zip(victims, rngs, clean)]
        for phase in self.phases:
            if unfinished := [attempt for attempt in attempts if not attempt.finished(phase.tidies)]:
                self._run(phase, unfinished)
        for attempt in attempts:
            if not self.phases:
                attempt.photo = noisy(attempt.victim.photo, self.aim.settings.eps, attempt.rng)
            elif attempt.rank[0] < 0:
                self._referee(attempt, attempt.work)
        return attempts

    def box(self, victim: Victim) -> np.ndarray:
        """The wanted box, in fractions."""
        return in_fractions(self.aim.box(victim.work.shape[:2]), victim.work.shape)

    def _referee(self, attempt: Attempt, work: np.ndarray) -> None:
        """Score the 8-bit photo on the real prediction path, and keep it if it is the best so far."""
        photo, conf = attempt.victim.enlarged(work), self.aim.settings.conf
        box, ranks = in_pixels(self.box(attempt.victim), photo.shape), []
        for condition in self.conditions:
            seen = condition(photo, attempt.rng)
            for predictor, clean, target in zip(self.predictors, attempt.clean, self.aim.targets):
                found = predictor.detect(seen, conf)
                verdict, sure = (judge(clean, own, target, box) for own in (found, found.above(conf + MARGIN / 4)))
                disturbed = verdict.lost_outside + verdict.extra if condition is self.conditions[-1] else 0
                ranks.append((sure.anywhere + sure.placed, -disturbed))
        if (rank := (min(level for level, _ in ranks), sum(harm for _, harm in ranks))) >= attempt.rank:
            attempt.rank, attempt.photo = rank, photo

    def _wanted(self, which: int, phase: Phase, attempts: Sequence[Attempt]) -> list[Detections]:
        """The detections that a phase's loss refers to, on the working copies."""
        victim = attempts[0].victim
        shape, scale = victim.work.shape[:2], in_pixels(in_fractions(np.ones(4), victim.photo.shape), victim.work.shape)
        clean = [Detections(own.boxes * scale, own.scores, own.labels) for own in (a.clean[which] for a in attempts)]
        if phase.plan is None or self.aim.statistics is None:
            return clean if phase.holds else []
        wanted = (self.aim.targets[which], self.aim.box(shape), shape, self.aim.models[which].spec.names)
        # A copy of the photo's generator, so that every phase draws the same helpers.
        again = (np.random.default_rng(a.rng.bit_generator.seed_seq) for a in attempts)  # type: ignore[arg-type]
        return [self.aim.statistics.plans(own, *wanted, rng)[phase.plan] for own, rng in zip(clean, again)]

    def _run(self, phase: Phase, attempts: Sequence[Attempt]) -> None:
        aim, shape, cropped = self.aim, attempts[0].victim.work.shape[:2], phase.margin is not None
        scene = Scene(aim.models, shape, aim.box(shape) if cropped else None, phase.margin or 0)
        terms = [
            aim.term(i, view, phase.fast, self._wanted(i, phase, attempts), phase.focus)
            for i, view in enumerate(scene.views)
        ]
        clean = scene.crop([attempt.victim.work for attempt in attempts])
        fresh = phase.plan is not None or not any(attempt.steps for attempt in attempts)
        start = clean if fresh else scene.crop([attempt.work for attempt in attempts])

        def check(row: int, image: Tensor, step: int) -> bool:
            self._referee(attempts[row], scene.paste(attempts[row].work, image))
            return attempts[row].finished(phase.holds)

        outcome = optimise(
            Ball(clean, aim.settings.eps),
            aim.objective(scene, terms, [attempt.rng for attempt in attempts]),
            phase.rule,
            State(0, start, []),
            phase.steps,
            check if phase.stops_early and not cropped else None,
            keep_best=phase.stops_early and not cropped,
        )
        for attempt, variable, steps, gradient in zip(attempts, outcome.variable, outcome.steps, outcome.gradient):
            attempt.gradient = attempt.gradient if attempt.steps else gradient
            attempt.steps += steps
            if not attempt.finished(phase.holds):
                attempt.work = scene.paste(attempt.work, torch.round(variable) / 255)
                if not cropped:
                    self._referee(attempt, attempt.work)


def noisy(photo: np.ndarray, eps: int, rng: np.random.Generator) -> np.ndarray:
    """The control: every value moved by the whole budget, up or down at random."""
    return (photo + (rng.integers(0, 2, photo.shape, np.int16) * 2 - 1) * eps).clip(0, 255).astype(np.uint8)
