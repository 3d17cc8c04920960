from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from advtools.settings import parse_duration, parse_eps

from . import options as o
from . import terminal


def audit(
    model: Annotated[str, Argument(help=o.MODEL)],
    images: o.Images,
    output: o.Folder = Path("advtools-audit"),
    budget: Annotated[str, Option("--budget", "--time", help="About how long to take: 90s, 10m or 2h.")] = "10m",
    target: Annotated[
        list[str] | None, Option(help="A class to fabricate. Repeatable. Default: up to three of the model's.")
    ] = None,
    eps: Annotated[
        list[str] | None, Option(help="A budget in 0-255 levels. Repeatable. Default: 1, 2, 4 and 8.")
    ] = None,
    defence: o.Adapt = None,
    labels: o.Labels = None,
    conf: o.Conf = 0.5,
    report: Annotated[Path | None, Option(help="The HTML page. Default: report.html in the output folder.")] = None,
    fail_above: o.FailAbove = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    backend: o.Backend = "onnx",
) -> dict[str, Any]:
    """Run each kind of attack on one model, within a time budget, and write a report to hand on."""
    given = dict(locals())
    seconds, budgets = parse_duration(budget), [parse_eps(value) for value in o.texts(eps)]
    from advtools.jobs import audit as job

    scoring = o.fill(job.Scoring, given, images=(), labels=o.optional(labels))
    results = job.audit(
        str(model), o.paths(images), Path(output), seconds, o.texts(target), budgets, scoring, o.optional(report)
    )
    return terminal.conclude(results, fail_above, summarise=True)
