"""Steps on windows in ONNX Runtime: on a CPU, torch spends longer between a small network's kernels than in them."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advtools.models.predictor import Maps
from advtools.models.session import Passes
from advtools.models.surroundings import Surroundings, cut, during


class _Features(torch.autograd.Function):
    """One window at a time, so that a window whose loss is left out costs no backward pass."""

    @staticmethod
    def forward(context: Any, canvas: Tensor, passes: Passes, rings: Sequence[Sequence[np.ndarray]]) -> Any:
        windows, levels = canvas.detach().permute(0, 2, 3, 1).numpy()[:, None], int(passes.forward.metadata["levels"])
        outputs = [passes.forward(window, *own) for window, own in zip(windows, rings)]
        context.passes, context.kept, context.shape = passes, [own[levels:] for own in outputs], canvas.shape
        return tuple(torch.from_numpy(np.concatenate([own[level] for own in outputs])) for level in range(levels))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        result = torch.empty(context.shape, memory_format=torch.channels_last)
        levels = [gradient.contiguous().numpy()[:, None] for gradient in gradients]
        for pixels, kept, *own in zip(result.permute(0, 2, 3, 1).numpy(), context.kept, *levels):
            pixels[:] = context.passes.backward(*own, *kept)[0] if any(map(np.any, own)) else 0
        del context.kept
        return result, None, None


class Delegated(Surroundings):
    """Surroundings in which the network's whole body is left to its `Passes`."""

    def __init__(self, maps: Sequence[Maps], windows: Sequence[Sequence[int]], passes: Passes) -> None:
        super().__init__(maps, windows)
        self.passes, layers = passes, json.loads(passes.forward.metadata["surrounded"])
        self.rings = [
            [_ring(whole, window, *layer) for whole, layer in zip(own, layers, strict=True)]
            for own, window in self.rows
        ]

    def around(self, rows: Tensor) -> AbstractContextManager[None]:
        rings = [self.rings[row] for row in rows.tolist()]
        return during("body", lambda canvas: _Features.apply(canvas, self.passes, rings))


def _ring(whole: np.ndarray, window: Sequence[int], stride: int, reach: int, pools: bool) -> np.ndarray:
    ring = cut(whole, window, stride, reach, pools).numpy()[None]
    ring[..., reach:-reach, reach:-reach] = 0
    return ring
