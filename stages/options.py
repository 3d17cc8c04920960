"""Options that several commands share, so that each has one spelling and one description."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from advtools import provenance, settings
from advtools.errors import InputError

Images = Annotated[list[Path], Argument(help="Photos: files, folders, or text lists of them.", show_default=False)]
Source = Annotated[Path, Argument(metavar="FILE", help="A stage file, or - for standard input.")]
Output = Annotated[Path | None, Option("--output", "-o", help="The HDF5 file to write. Without it: standard output.")]
Folder = Annotated[Path, Option("--output", "-o", help="The folder to write in.")]
MODEL = "A checkpoint, a known name, a Hugging Face id or folder, or package.module:factory."
Models = Annotated[list[str] | None, Option(help=f"{MODEL} Repeat it to attack several together.")]
Moved = Annotated[str | None, Option(help="Where the file's model is now, if it has moved or is a factory.")]
Attention = Annotated[list[Path] | None, Option(help="An attention file, or -. For an ensemble, one for each model.")]
Target = Annotated[str | None, Option(help="The class to fabricate, by name.")]
Box = Annotated[str | None, Option(help="Where the object goes: x0,y0,x1,y1 in fractions of the photo.")]
Fabricator = Annotated[settings.Fabricator | None, Option(help="Default: tfa with --attention, else direct.")]
Eps = Annotated[
    float, Option(parser=settings.parse_eps, metavar="LEVELS", help="The largest change, in 0-255 levels: 8 or 8/255.")
]
StepSize = Annotated[
    float | None, Option(parser=settings.parse_step_size, metavar="LEVELS", help="The first step, in 0-255 levels.")
]
Steps = Annotated[int | None, Option(min=1, help="The most steps to take. Default: the method's own.")]
Preset = Annotated[
    settings.Preset, Option(help="The strongest and fastest settings measured, or the paper's exact algorithm.")
]
Conf = Annotated[float, Option(help="The confidence at which a detection counts.")]
Eot = Annotated[bool, Option("--eot", help="Make the attack survive JPEG compression at quality 75.")]
Adapt = Annotated[
    list[str] | None,
    Option("--defence", "--defense", help="A defence to adapt to, such as jpeg:40 or median:3. Repeatable."),
]
Labels = Annotated[Path | None, Option(help="True labels: COCO JSON, BDD100K JSON, or a folder of YOLO text.")]
Unseen = Annotated[list[Path] | None, Option(help="Other photos to lay a universal perturbation on. Repeatable.")]
StyleNet = Annotated[str | None, Option(help="A timm backbone. Default: ResNet-18, or VGG-19 under --preset paper.")]
Report = Annotated[Path | None, Option(help="Write a self-contained HTML page.")]
FailAbove = Annotated[float | None, Option(min=0, max=1, help="Exit 3 if more than this share of attacks succeed.")]
Seed = Annotated[int, Option(min=0, help="Seeds every random choice.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Backend = Annotated[settings.Backend, Option(help="What runs the model when it is scored.")]
Checker = Annotated[
    settings.Backend | None, Option(help="What confirms a success. Default: onnx on a CPU, torch on a GPU.")
]
BatchSize = Annotated[int | None, Option(min=1, help="Photos in one step. Default: chosen for the model and device.")]
Shard = Annotated[str | None, Option(metavar="I/N", help="Do every N-th photo, from the I-th; then `merge` the files.")]
Compile = Annotated[
    bool, Option("--compile", help="Compile the model with torch.compile: minutes for each photo shape.")
]


def fill[T](kind: type[T], given: dict[str, Any], **worked_out: Any) -> T:
    """A settings class, from the command's options of the same names."""
    given = given | {"defences": tuple(texts(given.get("defence")))} | worked_out
    return kind(**{field.name: given[field.name] for field in fields(kind) if field.name in given})  # type: ignore[arg-type]


def optional(path: Path | str | None) -> Path | None:
    return None if path is None else Path(path)


def paths(values: Sequence[Path | str] | Path | str | None) -> list[Path]:
    """Lets Python callers give strings, and one value in place of a list."""
    return [Path(value) for value in texts(values)]


def texts(values: Sequence[Path | str] | Path | str | None) -> list[str]:
    return [str(value) for value in ([values] if isinstance(values, str | Path) else values or ())]


def destination(output: Path | str | None) -> Path | None:
    """The output, refused at once if it would be binary data on a terminal, or in a Python caller's own output."""
    from advtools.files.output import is_stream

    if output is None and not provenance.command.get():
        raise InputError("give output=, the file to write")
    return None if is_stream(output) else optional(output)
