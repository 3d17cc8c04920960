from pathlib import Path

from advtools.settings import Fabrication, Runtime

from . import options as o


def attack(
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
    backend: o.Checker = None,
    batch_size: o.BatchSize = None,
    shard: o.Shard = None,
    compile: o.Compile = False,
) -> Path | None:
    """Change each photo slightly, so that the model reports an object that is not there."""
    return fabricate("attack", locals())


def fabricate(stage: str, given: dict) -> Path | None:
    """Run `attack` or `universal`, which take the same options."""
    settings = o.fill(Fabrication, given, method=given["method"] or ("tfa" if given["attention"] else "direct"))
    from advtools.jobs import fabricate as job

    sources = job.Sources(
        o.paths(given["images"]), o.paths(given["attention"]), o.texts(given["model"]), o.optional(given["labels"])
    )
    getattr(job, stage)(sources, settings, o.fill(Runtime, given), output := o.destination(given["output"]))
    return output
