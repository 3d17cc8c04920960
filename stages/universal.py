from pathlib import Path

from . import options as o
from .attack import fabricate


def universal(
    images: o.Images,
    attention: o.Attention = None,
    model: o.Models = None,
    target: o.Target = None,
    box: o.Box = None,
    eps: o.Eps = 16,
    output: o.Output = None,
    method: o.Fabricator = None,
    preset: o.Preset = "tuned",
    steps: o.Steps = None,
    step_size: o.StepSize = None,
    conf: o.Conf = 0.5,
    eot: o.Eot = False,
    defence: o.Adapt = None,
    labels: o.Labels = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    batch_size: o.BatchSize = None,
    compile: o.Compile = False,
) -> Path | None:
    """Fit one perturbation that fabricates an object in any photo: anywhere, or with --box at that place."""
    return fabricate("universal", locals())
