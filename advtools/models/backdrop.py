"""Steps on a window for a transformer, which has to see the whole photo although its backbone does not."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advtools.models.detections import slices
from advtools.models.surroundings import during, stride_of, this_pass

type Levels = list[tuple[Tensor, Tensor]]  # a Hugging Face backbone's output: maps, each with its mask

LIFE = 4  # passes for which a whole canvas's maps serve


class Backdrop:
    """The backbone runs on the window alone, and how its maps change there is added to those of the whole canvas.

    That is exact on the pass that renews them, and drifts near the window's edge on the next ones.
    """

    def __init__(self, window: np.ndarray) -> None:
        self.window, self.age, self.width = window, 0, 0
        self.rows: list[int] = []
        self.whole: Levels = []
        self.first: list[Tensor] = []  # the window's maps when `whole` was made

    def around(self, rows: Tensor) -> AbstractContextManager[None]:
        """Around a pass over these rows, which have changed only in the window."""
        self.age = (self.age + 1) % LIFE if rows.tolist() == self.rows else 0
        self.rows = rows.tolist()
        return during("backdrop", self)

    def cut(self, backbone: nn.Module, pixels: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        if not self.age:
            self.whole, self.width = backbone.forward(pixels.detach(), mask), pixels.shape[3]
        place = (..., *slices(self.window))
        return pixels[place].contiguous(memory_format=torch.channels_last), mask[place]

    def completed(self, levels: Levels) -> Levels:
        if not self.age:
            self.first = [part.detach() for part, _ in levels]
        completed = []
        for (part, _), first, (whole, mask) in zip(levels, self.first, self.whole):
            left, top = (side // stride_of(self.width, whole.shape[3]) for side in self.window[:2])
            right, bottom = whole.shape[3] - left - part.shape[3], whole.shape[2] - top - part.shape[2]
            completed.append((whole + F.pad(part - first, (left, right, top, bottom)), mask))
        return completed


def in_use() -> Backdrop | None:
    return getattr(this_pass, "backdrop", None)


def _before(backbone: nn.Module, inputs: Any) -> Any:
    return backdrop.cut(backbone, *inputs) if (backdrop := in_use()) else None


def _after(backbone: nn.Module, inputs: Any, levels: Levels) -> Levels | None:
    return backdrop.completed(levels) if (backdrop := in_use()) else None


def admit(backbone: nn.Module) -> None:
    """Let a backbone make use of the `Backdrop` around a pass."""
    backbone.register_forward_pre_hook(_before)
    backbone.register_forward_hook(_after)
