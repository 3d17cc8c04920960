"""What the results mean, in plain sentences."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

type Row = dict[str, Any]


def _change(eps: int) -> str:
    look = (
        "invisible"
        if eps <= 2
        else "very hard to see"
        if eps <= 8
        else "visible as a faint grain"
        if eps <= 16
        else "visible"
    )
    return f"at most {eps} of 255 brightness levels ({look})"


def _pooled(rows: Sequence[Row], key: str = "success") -> tuple[int, int]:
    return sum(row[key]["count"] for row in rows), sum(row[key]["of"] for row in rows)


def _count(rows: Sequence[Row], key: str = "success") -> str:
    count, of = _pooled(rows, key)
    return f"{count} of {of}" + (f" ({count / of:.0%})" if of else "")


def _classes(rows: Sequence[Row]) -> str:
    return " or ".join(dict.fromkeys(row["target"] for row in rows))


def _telling(rows: Sequence[Row]) -> list[Row]:
    """The rows of the smallest budget that works half the time, or else of the most successful one."""
    groups = defaultdict(list)
    for row in rows:
        groups[row["eps"] or 0, row["method"], row["preset"]].append(row)
    rates = {key: count / max(of, 1) for key, (count, of) in ((key, _pooled(group)) for key, group in groups.items())}
    return groups[min(rates, key=lambda key: (rates[key] < 0.5, key[0] if rates[key] >= 0.5 else 0, -rates[key]))]


def _findings(model: str, rows: Sequence[Row]) -> list[str]:
    lines, plain = [], [row for row in rows if row["corruption"] == "none" and row["success"]["of"]]
    for transfer in (False, True):
        own = [row for row in plain if row["transfer"] == transfer]
        source = "Made on another model, " if transfer else ""
        if fake := [row for row in own if row["goal"] == "fabricate" and row["kind"] == "adversarial"]:
            fake = _telling(fake)
            lines.append(
                f"{source}changes of {_change(fake[0]['eps'])} made {model} report a {_classes(fake)} that is "
                f"not there in {_count(fake)} tries."
            )
        if shared := [row for row in own if row["kind"] == "universal"]:
            shared = _telling(shared)
            where = "photos it had never seen" if shared[0]["scored_on"] == "unseen" else "the photos it was fitted on"
            lines.append(
                f"{source}one fixed pattern of {_change(shared[0]['eps'])}, added to {where}, made {model} "
                f"report a false {_classes(shared)} in {_count(shared)} tries."
            )
        if hidden := [row for row in own if row["goal"] == "hide"]:
            best = max(hidden, key=lambda row: row["hidden"]["rate"])
            how = "changing only people's clothes" if best["method"] == "fashion" else f"the {best['method']} attack"
            lines.append(f"{source}{how} made {model} miss {_count([best], 'hidden')} of the people it had found.")
    for name in dict.fromkeys(row["corruption"] for row in rows if row["corruption"] != "none"):
        under = [row for row in rows if row["corruption"] == name]
        worst = max(under, key=lambda row: row["success"]["rate"] or 0)
        cost = worst.get("box_ap", {}).get("clean")
        price = (
            ""
            if cost is None
            else f" On clean photos it keeps {cost:.0f}% of the model's accuracy (box AP against its own predictions)."
        )
        lines.append(
            f"with {name} applied first, the strongest attack still fooled {model} in {_count([worst])} photos.{price}"
        )
    return [line[0].upper() + line[1:] for line in lines]


def summary(rows: Sequence[Row]) -> dict[str, Any]:
    """A verdict, the findings behind it, and what to do next."""
    plain = [row for row in rows if row["corruption"] == "none"]
    worst = max((row["success"]["rate"] or 0 for row in plain), default=0)
    unsound = any(row["no_gradient"] for row in rows) or not any(row["success"]["of"] for row in rows)
    level, verdict = (
        ("high", "Easily fooled") if worst >= 0.5
        else ("unknown", "This test could not tell") if unsound
        else ("some", "Sometimes fooled") if worst > 0
        else ("low", "Not fooled by these attacks")
    )  # fmt: skip
    steps = []
    if worst > 0:
        steps += [
            (
                "Find out who can supply or edit the image files that this model reads. These attacks need that; "
                "most also need a copy of the model."
            ),
            (
                "Where a false or missed detection is costly, do not act on this model alone: have a person or an "
                "independent check confirm it."
            ),
            (
                "To harden the model, train it on attacked photos with their true labels (advtools export --format "
                "yolo), then run this test again on the new weights."
            ),
            (
                "Before relying on a filter such as JPEG compression, test it with --defence, so that the attack "
                "adapts to it."
            ),
        ]
    steps.append("A low figure is no guarantee: it covers only these attacks, budgets and photos.")
    findings = [
        line
        for model in dict.fromkeys(row["model"] for row in rows)
        for line in _findings(model, [r for r in rows if r["model"] == model])
    ]
    return {"level": level, "verdict": verdict, "findings": findings, "steps": steps}
