"""The papers' figures, from stage files and from `advtools evaluate --json`. examples/Makefile calls this."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from matplotlib.figure import Figure

from advtools.files import disk, store
from advtools.files.attacked import Attacked, Pair
from advtools.report.charts import png
from advtools.report.pictures import amplified, thumbnail

app = typer.Typer()


def _grid(rows: list[dict[str, np.ndarray]], output: Path) -> None:
    figure = Figure((2.6 * len(rows[0]), 2.4 * len(rows)))
    for line, row in zip(figure.subplots(len(rows), len(rows[0]), squeeze=False), rows):
        for axes, (title, picture) in zip(line, row.items()):
            axes.imshow(picture)
            axes.set_title(title, fontsize=9, parse_math=False)
            axes.axis("off")
    disk.write_bytes(output, png(figure))


def _lines(lines: dict[str, list[tuple[Any, float]]], output: Path, style: str, **labels: str) -> None:
    figure = Figure((6.5, 4))
    axes = figure.subplots()
    for name, points in lines.items():
        axes.plot(*zip(*points), style, label=name)
    axes.set(**labels)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    disk.write_bytes(output, png(figure))


def _rows(results: Path) -> list[dict[str, Any]]:
    return json.loads(results.read_bytes())["results"]


def _ap(row: dict[str, Any], side: str = "attacked") -> float:
    return row.get("mask_ap", row["box_ap"])[side]


@app.command()
def inversion(
    file: Path,
    output: Path,
    model: Annotated[str, typer.Option()],
    layer: Annotated[list[str], typer.Option()],
    steps: int = 150,
) -> None:
    """TFA's Figure 5: pictures that have a photo's features at each layer (Mahendran and Vedaldi, 2015)."""
    import torch

    from advtools.attacks.loop import State, optimise
    from advtools.attacks.rules import Adam
    from advtools.attacks.spaces import Ball
    from advtools.attacks.view import Scene, Victim, as_bytes
    from advtools.fashion.naturalness import total_variation
    from advtools.models.load import load
    from advtools.models.locate import locate

    net = load(locate(model))
    with store.read(file, "adversarial") as reader:
        pair = next(pair for entry in reader.entries if isinstance(pair := Attacked(reader).pair(entry.load()), Pair))
    both = [Victim.of(photo, [net]).work for photo in (pair.clean, pair.attacked)]
    scene, rows = Scene([net], both[0].shape[:2]), [{"clean": both[0]}, {"attacked": both[1]}]

    def inverted(name: str) -> torch.Tensor:
        def features(images: torch.Tensor) -> torch.Tensor:
            return net.run(scene.views[0].canvas(images, scene.region), [name], candidates=False, fast=True)[0][
                name
            ].float()

        wanted, grey = features(scene.crop(both) / 255), torch.full_like(scene.crop(both), 128)

        def objective(images: torch.Tensor, live: torch.Tensor, step: int) -> tuple[torch.Tensor, torch.Tensor]:
            mismatch = (features(images) - wanted).square().mean((1, 2, 3)) / wanted.square().mean()
            return mismatch + 2 * total_variation(images) / images[0].numel(), live.bool()

        return optimise(Ball(grey, 128), objective, Adam(6, 1), State(0, grey, []), steps).variable / 255

    for name in layer:
        for row, image in zip(rows, inverted(name)):
            row[f"layer {name}"] = as_bytes(
                (image - image.mean()) / (5 * image.std() + 1e-6) + 0.5
            )  # stretched, to be seen
    _grid(rows, output)


@app.command()
def perturbations(files: list[Path], output: Path) -> None:
    """TFA's Figure 7: universal perturbations, stretched over the whole range."""
    row = {}
    for file in files:
        with store.read(file, "universal") as reader:
            row[reader.header.settings["target"]] = thumbnail(amplified(reader.arrays["delta"]))
    _grid([row], output)


@app.command()
def guides(results: Path, output: Path) -> None:
    """TFA's Figure 10: success with each of a class's guides."""
    lines = defaultdict(list)
    for row in _rows(results):
        lines[row["target"]].append((f"guide {len(lines[row['target']]) + 1}", 100 * (row["success"]["rate"] or 0)))
    _lines(lines, output, "o-", ylabel="Success, %")


@app.command()
def methods(results: Path, output: Path) -> None:
    """FashionAdv's AP against SSIM: each method uncompressed, and at each JPEG quality."""
    lines = defaultdict(list)
    for row in _rows(results):
        lines[Path(row["file"]).stem].append((row["ssim"]["mean"], _ap(row)))
    _lines(lines, output, "o:", xlabel="SSIM (higher is more natural)", ylabel="Person AP (lower is stronger)")


@app.command()
def jpeg(results: Path, output: Path) -> None:
    """FashionAdv's JPEG sweep, beside the clean photos."""
    lines, clean = defaultdict(list), {}
    for row in _rows(results):
        if row["corruption"] != "none":
            quality = int(row["corruption"].partition(":")[2])
            lines[Path(row["file"]).stem].append((quality, _ap(row)))
            clean[quality] = _ap(row, "clean")
    _lines({**lines, "no attack": list(clean.items())}, output, "o-", xlabel="JPEG quality", ylabel="Person AP")


if __name__ == "__main__":
    app()
