from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from . import options as o
from . import terminal


def evaluate(
    files: Annotated[list[Path], Argument(help="Adversarial or universal files, or - for standard input.")],
    model: Annotated[
        list[str] | None, Option(help="Score on this model, which may be a YOLO .onnx export. Repeatable.")
    ] = None,
    images: o.Unseen = None,
    labels: o.Labels = None,
    corrupt: Annotated[
        list[str] | None, Option(help="Also score under, say, jpeg:40, blur:hard or scale:easy. Repeatable.")
    ] = None,
    defence: Annotated[
        list[str] | None,
        Option(
            "--defence", "--defense", help="Also score behind jpeg:Q, blur:K, median:K, bits:N or resize:F. Repeatable."
        ),
    ] = None,
    conf: o.Conf = 0.5,
    json: Annotated[Path | None, Option(help="Write every figure as JSON; - for standard output.")] = None,
    markdown: Annotated[Path | None, Option(help="Write the table as Markdown; - for standard output.")] = None,
    csv: Annotated[Path | None, Option(help="Write the table as CSV; - for standard output.")] = None,
    report: o.Report = None,
    fail_above: o.FailAbove = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    backend: o.Backend = "onnx",
) -> dict[str, Any]:
    """Score attacks on the normal prediction path, beside the clean photos."""
    given = dict(locals())
    from advtools.jobs import evaluate as job
    from advtools.report.outputs import Outputs

    options = o.fill(
        job.Scoring,
        given,
        models=o.texts(model),
        images=o.paths(images),
        labels=o.optional(labels),
        corruptions=o.texts(corrupt),
    )
    outputs = Outputs(
        json=o.optional(json), markdown=o.optional(markdown), csv=o.optional(csv), report=o.optional(report)
    )
    results = job.evaluate(o.paths(files), options, outputs)
    return terminal.conclude(results, fail_above, outputs.streamed(results))
