"""Results as tables: the same cells for the terminal, Markdown, CSV and the page."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

type Row = dict[str, Any]


@dataclass(frozen=True)
class Table:
    title: str
    headings: list[str]
    rows: list[list[str]]
    described: int = 0  # the first columns, which say what a row is about


def percent(share: dict[str, Any], interval: bool = True) -> str:
    if share["rate"] is None:
        return "-"
    return f"{share['rate']:.1%}" + (f" ({100 * share['low']:.0f}-{100 * share['high']:.0f})" if interval else "")


def _mean(values: dict[str, Any], digits: int) -> str:
    if values["mean"] is None:
        return "-"
    return f"{values['mean']:.{digits}f}" + (
        f" ({values['low']:.{digits}f}-{values['high']:.{digits}f})" if values["low"] is not None else ""
    )


def _ap(key: str) -> Callable[[Row], str]:
    def cell(row: Row) -> str:
        pair = row.get(key, {})
        return "-" if pair.get("attacked") is None else f"{pair['attacked']:.1f} / {pair['clean']:.1f}"

    return cell


def _beside_clean(key: str) -> Callable[[Row], str]:
    return lambda row: f"{percent(row[key])} / {percent(row['clean'][key], False)}" if row[key]["of"] else "-"


def method(row: Row) -> str:
    words = ["universal" * (row["kind"] == "universal"), row["method"], "(paper)" * (row["preset"] == "paper")]
    return " ".join(filter(None, words))


_WHAT: dict[str, Callable[[Row], str]] = {
    "File": lambda row: row["file"],
    "Method": method,
    "Target": lambda row: row["target"],
    "eps": lambda row: str(row["eps"] or "-"),
    "Model": lambda row: row["model"],
    "Under": lambda row: "-" if row["corruption"] == "none" else row["corruption"],
    "Photos": lambda row: (
        f"{row['success']['of']} of {row['photos'] + len(row['unreadable'])}"
        + " unseen" * (row["scored_on"] == "unseen")
    ),
}
_FIGURES: dict[str, dict[str, Callable[[Row], str]]] = {
    "fabricate": {
        "Success": _beside_clean("success"),
        "Placed": _beside_clean("placed"),
        "Objects lost": _beside_clean("lost"),
        "Kept outside box": lambda row: percent(row["kept_outside"]),
        "Extra a photo": lambda row: _mean(row["extra"], 2),
        "Box AP": _ap("box_ap"),
        "Box AP (labels)": _ap("box_ap_labels"),
    },
    "hide": {
        "People hidden": _beside_clean("hidden"),
        "Success": _beside_clean("success"),
        "Mask AP": _ap("mask_ap"),
        "Box AP": _ap("box_ap"),
        "Mask AP (labels)": _ap("mask_ap_labels"),
        "Box AP (labels)": _ap("box_ap_labels"),
        "SSIM": lambda row: _mean(row["ssim"], 3),
        "SSIM in mask": lambda row: _mean(row["ssim_mask"], 2),
    },
}
_TITLES = {"fabricate": "Fabricating an object", "hide": "Hiding people"}
LEGEND = "Cells read attacked (95% interval) / clean photos under the same corruption."


def tables(results: dict[str, Any]) -> list[Table]:
    made = []
    for goal, figures in _FIGURES.items():
        if rows := [row for row in results["results"] if row["goal"] == goal]:
            columns = {heading: [cell(row) for row in rows] for heading, cell in (_WHAT | figures).items()}
            columns = {
                heading: cells for heading, cells in columns.items() if set(cells) != {"-"} or heading == "Success"
            }
            made.append(
                Table(
                    _TITLES[goal],
                    list(columns),
                    [list(cells) for cells in zip(*columns.values())],
                    len(columns.keys() & _WHAT),
                )
            )
    return made + _transfer(results["results"])


def _transfer(rows: Sequence[Row]) -> list[Table]:
    cells: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    models = {row["model_sha256"]: row["model"] for row in rows}
    for row in rows:
        if row["corruption"] == "none":
            cells[row["file"], " + ".join(row["attacked_models"])][row["model_sha256"]] = percent(row["success"])
    if all(len(scored) < 2 for scored in cells.values()):
        return []
    body = [[*source, *(scored.get(model, "-") for model in models)] for source, scored in cells.items()]
    return [Table("Success on each model", ["File", "Made on", *models.values()], body)]


def remarks(results: dict[str, Any]) -> list[str]:
    """What was counted apart, and where the scoring ran."""
    lines = []
    for row in results["results"]:
        counts = {
            f"already show a {row['target']}": row.get("already_present"),
            "were left out, as the perturbation was fitted on them": row["also_fitted"],
            **{f"have {status}": count for status, count in row["statuses"].items() if status.startswith("no ")},
            f"cannot be read ({', '.join(photo['name'] for photo in row['unreadable'][:10])})": len(row["unreadable"]),
        }
        if told := [f"{count} {what}" for what, count in counts.items() if count]:
            lines.append(f"{row['file']} on {row['model']}: of the photos, {'; '.join(told)}.")
    scored = {f"{row['model']} with {row['provider']} at confidence {row['conf']:g}": 0 for row in results["results"]}
    return [*dict.fromkeys(lines), f"Scored: {'; '.join(scored)}."]


def warnings(results: dict[str, Any]) -> list[str]:
    return list(
        dict.fromkeys(
            f"{row['file']} on {row['model']}: {text}" for row in results["results"] for text in row["warnings"]
        )
    )


def worst_cases(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """For each photo and model: the smallest eps at which each class was fabricated, and the most people hidden."""
    cases: dict[tuple[str, str], dict[str, Any]] = {}
    for row in rows:
        for photo in row["images"] if row["corruption"] == "none" else ():
            blank: dict[str, Any] = {
                "smallest_eps": None,
                "tried_eps": [],
                "fabricated": {},
                "universal_eps": None,
                "people": None,
                "hidden": None,
            }
            case = cases.setdefault(
                (row["model"], photo["name"]), {"model": row["model"], "name": photo["name"]} | blank
            )
            if row["goal"] == "hide":
                case["people"], case["hidden"] = photo["people"], max(case["hidden"] or 0, photo["hidden"])
            elif not photo["already"]:
                case["tried_eps"] = sorted({*case["tried_eps"], row["eps"]})
            if row["goal"] == "fabricate" and photo["success"] and not photo["already"]:
                case["fabricated"][row["target"]] = min(case["fabricated"].get(row["target"], 255), row["eps"])
                case["smallest_eps"] = min(case["fabricated"].values())
                if row["kind"] == "universal":
                    case["universal_eps"] = min(case["universal_eps"] or 255, row["eps"])
    return list(cases.values())


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))


def markdown_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [list(map(_escaped, headings)), ["---"] * len(headings), *(map(_escaped, cells) for cells in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def markdown(results: dict[str, Any]) -> str:
    parts = [f"### {table.title}\n\n{markdown_table(table.headings, table.rows)}" for table in tables(results)]
    return "\n".join([*parts, *(f"{_escaped(line)}\n" for line in [LEGEND, *remarks(results), *warnings(results)])])


def _flat(row: Row, prefix: str = "") -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for key, value in row.items():
        if isinstance(value, dict):
            cells |= _flat(value, f"{prefix}{key}.")
        elif key != "images":
            text = len(value) if key == "unreadable" else "; ".join(value) if isinstance(value, list) else value
            # A spreadsheet would run a name that starts like a formula.
            cells[prefix + key] = (
                f"'{text}" if isinstance(text, str) and text.lstrip().startswith(tuple("=+-@")) else text
            )
    return cells


def as_csv(results: dict[str, Any]) -> str:
    rows, text = [_flat(row) for row in results["results"]], io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
