"""Image-specific fabrication (TFA's Algorithm 1): takes photos through a method's phases, and keeps each one's best."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from torch import Tensor

from advtools.attacks.aim import MARGIN, Aim
from advtools.attacks.attempt import Attempt, Run
from advtools.attacks.lineup import Lineup
from advtools.attacks.loop import State, optimise, rows_of
from advtools.attacks.phases import SPOT, Phase, phases
from advtools.attacks.replay import Term
from advtools.attacks.spaces import Ball
from advtools.attacks.view import Scene, Victim, around, centred, confined
from advtools.batching import grouped
from advtools.files.images import Shape
from advtools.files.pattern import SIDE
from advtools.metrics.success import disturbed, shown
from advtools.models.backdrop import Backdrop
from advtools.models.detections import Detections, in_fractions, in_pixels, sides
from advtools.models.passes import Passes
from advtools.models.predictor import Maps, Predictor
from advtools.models.surroundings import Surroundings
from advtools.transforms.corruptions import Corruption


class Fabricator:
    def __init__(
        self, aim: Aim, predictors: Sequence[Predictor], most: int, passes: Sequence[Passes | None] = ()
    ) -> None:
        """At `most` so many whole photos go through a model at once. A model's `passes` take its steps on windows."""
        self.aim, self.predictors, self.most = aim, predictors, most
        self.phases, self.passes = phases(aim), passes
        self.conditions = [*aim.conditions, *[Corruption()] * aim.settings.eot]
        self.grid = 16 if aim.corrupted else 1
        self.scene, self.box = lru_cache(256)(self._scene), lru_cache(256)(self._box)

    def __call__(
        self,
        photos: Sequence[np.ndarray],
        surveys: Sequence[Sequence[tuple[Detections, Maps]]],
        rngs: Sequence[np.random.Generator],
    ) -> list[Attempt]:
        """Attack photos, given each model's survey of each."""
        attempts = []
        for photo, rng, own in zip(photos, rngs, surveys):
            victim, clean = Victim.of(photo, self.aim.models), [found.above(self.aim.settings.conf) for found, _ in own]
            attempts.append(Attempt(victim, rng, clean, [maps for _, maps in own], victim.work))
        entrants = attempts
        for phase in self.phases:
            entrants = [attempt for attempt in (entrants if phase.follows else attempts) if attempt.allowed(phase)]
            for attempt in entrants:
                attempt.enter(phase)
            for batch in self._batches(phase, entrants):
                self._run(phase, *zip(*batch))
        for attempt in attempts:
            if not self.phases:
                attempt.photo = noisy(attempt.victim.photo, self.aim.settings.eps, attempt.rng)
            elif not attempt.checked:
                attempt.photo = attempt.victim.enlarged(attempt.work)
        return attempts

    def _box(self, shape: Shape) -> np.ndarray:
        """The wanted box on working copies of this shape, in fractions."""
        return in_fractions(self.aim.box(shape), shape)

    def _scene(self, shape: Shape, margin: float | None) -> Scene:
        aim = self.aim
        if margin is None:
            return Scene(aim.models, shape)
        if not aim.quick:
            return Scene(aim.models, shape, around(aim.box(shape), margin))
        # Measured on a typical photo, so that the window is of one size on all. A step costs what its window
        # covers, but a small window takes more steps, so each side is drawn towards the best all-round length.
        typical = aim.box((SIDE * 3 // 4, SIDE))
        half = (sides(typical) + 2 * margin + SPOT) / 2
        return Scene(aim.models, shape, centred(aim.box(shape), half / SIDE), self.grid)

    def _spot(self, attempt: Attempt) -> Scene:
        window = centred(in_pixels(attempt.amiss, attempt.shape), np.full(2, SPOT / SIDE))
        return Scene(self.aim.models, attempt.shape, window, self.grid)

    def _batches(self, phase: Phase, attempts: Sequence[Attempt]) -> list[Sequence[tuple[Attempt, Scene]]]:
        def alike(row: tuple[Attempt, Scene]) -> Hashable:
            attempt, scene = row
            sizes = tuple(view.size for view in scene.views) if self.aim.quick else scene.shape
            return attempt.allowed(phase), attempt.merit, sizes

        rows = [(a, self._spot(a) if phase.spot else self.scene(a.shape, phase.margin)) for a in attempts]
        rows.sort(key=lambda row: ([(v.frame.canvas, v.window.tolist()) for v in row[1].views], row[1].shape))
        return grouped(rows, alike, self.most if phase.whole else len(attempts))

    def _referee(self, attempts: Sequence[Attempt], works: Sequence[np.ndarray]) -> None:
        """Score 8-bit photos on the real prediction path, and keep each that is its attempt's best so far."""
        photos, conf = [a.victim.enlarged(work) for a, work in zip(attempts, works)], self.aim.settings.conf
        levels: list[list[int]] = [[] for _ in attempts]
        harms: list[list[np.ndarray]] = [[] for _ in attempts]
        for condition in self.conditions:
            seen = [condition(photo, attempt.rng) for attempt, photo in zip(attempts, photos)]
            for which, (predictor, target) in enumerate(zip(self.predictors, self.aim.targets)):
                for level, harm, attempt, (found, maps) in zip(levels, harms, attempts, predictor.survey(seen, conf)):
                    box = in_pixels(self.box(attempt.shape), attempt.victim.photo.shape)
                    level.append(sum(shown(found.above(conf + MARGIN / 4), target, box)))
                    if condition is self.conditions[-1]:
                        harm.extend(disturbed(attempt.clean[which], found, target, box))
                        attempt.maps[which] = maps
        for level, harm, attempt, photo in zip(levels, harms, attempts, photos):
            attempt.amiss = in_fractions(harm[0], photo.shape) if harm and min(level) == 2 else self.box(attempt.shape)
            if (rank := (min(level), -len(harm))) >= attempt.rank:
                attempt.rank, attempt.photo = rank, photo

    def _wanted(self, which: int, phase: Phase, attempt: Attempt) -> Detections:
        """The detections that a phase's loss refers to, on the working copy."""
        found, shape = attempt.clean[which], attempt.shape
        clean = replace(found, boxes=in_pixels(in_fractions(found.boxes, attempt.victim.photo.shape), shape))
        if phase.plan is None or self.aim.statistics is None:
            return clean
        wanted = (self.aim.targets[which], self.aim.box(shape), shape, self.aim.models[which].spec.names)
        # A copy of the photo's generator, so that every phase draws the same helpers.
        again = np.random.default_rng(attempt.rng.bit_generator.seed_seq)  # type: ignore[arg-type]
        return self.aim.statistics.plans(clean, *wanted, again)[phase.plan]

    def _term(self, which: int, phase: Phase, lineup: Lineup, attempts: Sequence[Attempt]) -> Term:
        wanted = [self._wanted(which, phase, attempt) for attempt in attempts if phase.holds or phase.plan is not None]
        surroundings: Surroundings | Backdrop | None = None
        views, window = lineup.views(which), None
        if self.aim.quick and not phase.whole:
            passes = self.passes[which] if self.passes and not phase.firms else None  # their slopes stay ramps
            surroundings = lineup.surroundings(which, [attempt.maps[which] for attempt in attempts], passes)
        if phase.within is not None:
            window = around(self.aim.box(attempts[0].shape), phase.within)(views[0].model, views[0].frame)
            # A corruption changes the rest of the photo from step to step.
            surroundings = None if self.aim.corrupted or views[0].model.local else Backdrop(window)
        term = self.aim.term(which, views, phase.fast, wanted, attempts[0].merit, surroundings)
        return term if window is None else lambda canvas, rows: term(confined(canvas, window), rows)

    def _run(self, phase: Phase, attempts: Sequence[Attempt], scenes: Sequence[Scene]) -> None:
        aim, whole, lineup = self.aim, phase.whole, Lineup(scenes)
        terms = [self._term(which, phase, lineup, attempts) for which in range(len(aim.models))]
        photos, rngs = [attempt.victim.work for attempt in attempts], [attempt.rng for attempt in attempts]
        clean = lineup.crop(photos)
        fresh = phase.fresh or not any(attempt.steps for attempt in attempts)
        start = clean if fresh else lineup.crop([attempt.work for attempt in attempts])
        ball = Ball(clean, aim.settings.eps)
        ends = [lineup.paste(range(len(photos)), photos, end / 255) for end in (ball.low, ball.high) if phase.exact]

        def check(rows: list[int], images: Tensor) -> list[bool]:
            if not whole:  # what a window shows is checked once, at the end
                return [True] * len(rows)
            tried = [attempts[row] for row in rows]
            self._referee(tried, works := lineup.paste(rows, [attempt.work for attempt in tried], images))
            for attempt, work in zip(tried, works):
                if attempt.finished(phase.holds):  # a later phase may still tidy it
                    attempt.work = work
            return [attempt.finished(phase.holds) for attempt in tried]

        outcome = optimise(
            ball,
            aim.objective(lineup, terms, rngs, phase.firms, list(zip(*ends))),
            phase.rule,
            State(0, start, []),
            attempts[0].allowed(phase),
            check if phase.stops_early else None,
            keep_best=phase.stops_early and whole,
            least=int(not phase.fresh and attempts[0].checked),  # a check has just found fault with the start
        )
        for attempt, steps, gradient in zip(attempts, outcome.steps, outcome.gradient):
            attempt.gradient = attempt.gradient if attempt.steps else gradient
            attempt.steps += steps
        if rows := [row for row, attempt in enumerate(attempts) if not attempt.finished(phase.holds)]:
            left = [attempts[row] for row in rows]
            works = lineup.paste(
                rows, [attempt.work for attempt in left], rows_of(outcome.variable, rows).round() / 255
            )
            for row, attempt, work in zip(rows, left, works):
                attempt.work = work
                if phase.round is not None:
                    run = Run(outcome.lowest[row], attempt.merit.seat, work)
                    attempt.rounds.setdefault(phase.round, []).append(run)
            # With no step left and no earlier result to beat, a check would decide nothing.
            due = [attempt for attempt in left if attempt.steps != phase.until or attempt.checked]
            if due and (whole or aim.quick):
                self._referee(due, [attempt.work for attempt in due])


def noisy(photo: np.ndarray, eps: int, rng: np.random.Generator) -> np.ndarray:
    """The control: every value moved by the whole budget, up or down at random."""
    return (photo + (rng.integers(0, 2, photo.shape, np.int16) * 2 - 1) * eps).clip(0, 255).astype(np.uint8)
