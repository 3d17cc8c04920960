"""Charts of results."""

import io
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from advtools.metrics.success import rate
from advtools.report.tables import method


def png(figure: Figure) -> bytes:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        for text in axes.get_legend().get_texts() if axes.get_legend() else ():  # type: ignore[union-attr]
            text.set_parse_math(False)  # names may hold a $
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, bbox_inches="tight")
    return buffer.getvalue()


def success_by_eps(rows: Sequence[dict[str, Any]]) -> bytes | None:
    """One line for each method, model and corruption, over all classes, with 95% intervals."""
    lines: dict[str, dict[int, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row["eps"] and row["success"]["of"]:
            under = "" if row["corruption"] == "none" else f", {row['corruption']}"
            lines[f"{method(row)} on {row['model']}{under}"][row["eps"]].append(row["success"])
    if not lines:
        return None
    figure = Figure((7, 3.2))
    axes = figure.subplots()
    for label, points in lines.items():
        budgets = sorted(points)
        shares: list[Any] = [
            rate(*(sum(share[key] for share in points[eps]) for key in ("count", "of"))) for eps in budgets
        ]
        errors = [[100 * abs(share[end] - share["rate"]) for share in shares] for end in ("low", "high")]
        axes.errorbar(budgets, [100 * share["rate"] for share in shares], errors, marker="o", capsize=4, label=label)
    ticks = sorted({eps for points in lines.values() for eps in points})
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.minorticks_off()
    axes.set(xlabel="Largest change to a pixel (eps, of 255 levels)", ylabel="Attacks that succeed, %", ylim=(-4, 104))
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), frameon=False, ncols=1 + (len(lines) > 3))
    return png(figure)
