"""What one photo's fabrication has reached, and what is left for it to do."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from advtools.attacks.direct import Merit, Seat
from advtools.attacks.phases import Phase
from advtools.attacks.view import Victim
from advtools.files.images import Shape
from advtools.models.detections import Detections
from advtools.models.predictor import Maps


class Run(NamedTuple):
    """How one seat ended a round of a contest."""

    loss: float
    seat: Seat | None
    work: np.ndarray


@dataclass
class Attempt:
    victim: Victim
    rng: np.random.Generator
    clean: Sequence[Detections]  # by model
    maps: list[Maps]  # by model: of the photo as it was last checked
    work: np.ndarray
    steps: int = 0
    gradient: bool = True
    rank: tuple[int, int] = (-1, 0)  # of `photo`: 0 failed, 1 anywhere, 2 placed; then minus the objects disturbed
    merit: Merit = field(default_factory=Merit)
    rounds: dict[int, list[Run]] = field(default_factory=dict)  # of a contest
    photo: np.ndarray = field(init=False)  # the best that the real prediction path has seen, if it saw any
    amiss: np.ndarray = field(init=False)  # a box that the last check found wrong, in fractions

    @property
    def shape(self) -> Shape:
        return self.work.shape[:2]

    @property
    def checked(self) -> bool:
        return self.rank[0] >= 0

    def finished(self, tidy: bool) -> bool:
        return self.rank >= (2, 0) if tidy else self.rank[0] == 2

    def enter(self, phase: Phase) -> None:
        """Take up the run that a phase goes on with."""
        self.merit = phase.merit
        if phase.round and phase.place is not None:
            run = sorted(self.rounds[phase.round - 1], key=lambda run: run.loss)[phase.place]
            self.work, self.merit = run.work, replace(phase.merit, seat=run.seat)

    def allowed(self, phase: Phase) -> int:
        """The steps that it may take in a phase."""
        if self.finished(phase.tidies) or (phase.placed_only and not self.finished(False)):
            return 0
        return phase.steps if phase.until is None else min(phase.steps, phase.until - self.steps)
