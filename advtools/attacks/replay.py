"""A step's loss and gradient as one CUDA graph: a small network's kernels take longer to launch than to run."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# From one model's canvases and their rows to each one's loss, and whether the goal seems reached.
type Term = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
PLAIN_STEPS = 3  # at each batch size: they warm it up, and a capture pays only where more steps follow
MOST_PIXELS = 10_000_000  # a larger batch keeps the GPU busy by itself, and a graph would only hold on to its memory
# Each GPU's capture stream and latest graph. The next takes over its memory, which is safe since outputs are copied.
_latest: dict[torch.device, tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]] = {}


class _Graph:
    def __init__(self, term: Term, canvas: Tensor, rows: Tensor) -> None:
        self.canvas, self.rows = canvas.detach().clone().requires_grad_(), rows.clone()
        self.graph = torch.cuda.CUDAGraph()
        stream, earlier = _latest.get(canvas.device) or (torch.cuda.Stream(canvas.device), None)
        torch.cuda.synchronize(canvas.device)
        # `torch.cuda.graph` would also empty the allocator's cache, which the other steps then have to fill again.
        with torch.cuda.stream(stream):
            self.graph.capture_begin(earlier.pool() if earlier else None, capture_error_mode="thread_local")
            try:
                loss, ready = term(self.canvas, self.rows)
                self.outputs = (loss.detach(), ready, torch.autograd.grad(loss.sum(), self.canvas)[0])
            finally:
                self.graph.capture_end()
        _latest[canvas.device] = stream, self.graph


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, canvas: Tensor, rows: Tensor, captured: _Graph) -> tuple[Tensor, Tensor]:
        captured.canvas.copy_(canvas)
        captured.rows.copy_(rows)
        captured.graph.replay()
        loss, ready, context.gradient = (output.clone() for output in captured.outputs)
        return loss, ready

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.gradient * gradients[0].view(-1, 1, 1, 1), None, None


def replayed(term: Term) -> Term:
    """For a term that never waits for the device."""
    graphs: dict[int, _Graph] = {}
    met: Counter[int] = Counter()

    def replay(canvas: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        met[size := len(rows)] += canvas.is_cuda and canvas.requires_grad
        if met[size] <= PLAIN_STEPS or not canvas.requires_grad or canvas[:, 0].numel() > MOST_PIXELS:
            return term(canvas, rows)
        if size not in graphs:
            graphs[size] = _Graph(term, canvas, rows)
        return _Replay.apply(canvas, rows, graphs[size])

    return replay
