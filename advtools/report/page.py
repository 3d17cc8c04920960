"""The report: one HTML page that needs no other file, no network and no script."""

import base64
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jinja2
import numpy as np

from advtools.files import images
from advtools.files.attacked import Attacked, Pair
from advtools.metrics.success import rate
from advtools.models.detections import Detections
from advtools.report import charts, pictures, tables
from advtools.report.summary import summary
from advtools.transforms.corruptions import Corruption

EXAMPLES = 40  # in all, so that the page's size does not grow with the number of photos
type Look = Callable[[Pair, Corruption], tuple[Detections, Detections]]


def _address(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _picture(pixels: np.ndarray) -> str:
    return _address(images.encode(pixels, "JPEG", quality=85), "jpeg")


def _example(pair: Pair, row: dict[str, Any], facts: dict[str, Any], look: Look) -> dict[str, Any]:
    before, after = (found.above(row["conf"]) for found in look(pair, Corruption()))
    panels = {
        "Before": pictures.annotated(pair.clean, before, row["target"]),
        "After": pictures.annotated(pair.attacked, after, row["target"]),
        "The change, amplified": pictures.thumbnail(
            pictures.amplified(pair.attacked.astype(np.int16) - pair.clean), 320
        ),
    }
    if row["method"] == "fashion":
        panels["Clothes that may change"] = pictures.tinted(
            pictures.thumbnail(pair.clean, 320), pair.item.arrays["mask"]
        )
        if "style" in pair.item.arrays:
            panels[f"Style: {pair.item.info['style']}"] = pair.item.arrays["style"]
    if row["goal"] == "hide":
        outcome = f"{facts['hidden']} of {facts['people']} people hidden"
    else:
        outcome = (
            f"false {row['target']} at confidence {facts['confidence']:.2f}"
            if facts["success"]
            else f"no false {row['target']}"
        )
    return {
        "name": pair.item.name,
        "success": facts["success"],
        "outcome": outcome,
        "panels": {k: _picture(v) for k, v in panels.items()},
    }


def _gallery(file: Attacked, row: dict[str, Any], look: Look, most: int, turn: int) -> dict[str, Any]:
    """Successes and failures in equal number, where there are both; each gallery starts at another photo."""
    counted = [facts for facts in row["images"] if "success" in facts and not facts.get("already")]
    start = turn * most % max(1, len(counted))
    wins, losses = (
        [facts for facts in counted[start:] + counted[:start] if facts["success"] == outcome]
        for outcome in (True, False)
    )
    chosen = wins[: max(most // 2, most - len(losses))]
    entries = {entry.index: entry for entry in file.entries}
    pairs = ((file.pair(entries[facts["index"]].load()), facts) for facts in chosen + losses[: most - len(chosen)])
    attention = file.reader.arrays.get("attention")
    return {
        "row": row,
        "method": tables.method(row),
        "examples": [_example(pair, row, facts, look) for pair, facts in pairs if isinstance(pair, Pair)],
        "attention": None if attention is None else _picture(attention),
    }


def _by_class(rows: Sequence[dict[str, Any]]) -> tables.Table | None:
    pooled: dict[str, dict[tuple[bool, int, str], list[int]]] = defaultdict(lambda: defaultdict(lambda: [0, 0]))
    for row in rows:
        if row["goal"] == "fabricate" and row["corruption"] == "none":
            column = (row["kind"] == "universal", row["eps"], tables.method(row))
            counts = pooled[f"{row['target']} ({row['model']})"][column]
            counts[:] = counts[0] + row["success"]["count"], counts[1] + row["success"]["of"]
    columns = sorted({column for cells in pooled.values() for column in cells})
    body = [[name, *(tables.percent(rate(*cells[column])) for column in columns)] for name, cells in pooled.items()]
    return (
        tables.Table("Success by class", ["Class", *(f"{name}, eps {eps}" for _, eps, name in columns)], body)
        if body
        else None
    )


def page(results: dict[str, Any], trials: Sequence[tuple[Attacked, dict[str, Any], Look]], notes: Sequence[str]) -> str:
    rows = results["results"]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("advtools.report", ""), autoescape=True, trim_blocks=True
    )
    chart, most = charts.success_by_eps(rows), min(6, max(2, EXAMPLES // len(trials)))
    return environment.get_template("page.html").render(
        title=f"How easily is {' and '.join(dict.fromkeys(row['model'] for row in rows))} fooled?",
        results=results,
        summary=summary(rows),
        notes=notes,
        warnings=tables.warnings(results),
        remarks=tables.remarks(results),
        legend=tables.LEGEND,
        chart=chart and _address(chart, "png"),
        by_class=_by_class(rows),
        tables=tables.tables(results),
        galleries=[_gallery(*trial, most, turn) for turn, trial in enumerate(trials)],
    )
