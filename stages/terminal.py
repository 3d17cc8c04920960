"""All that the command line prints. Called from Python, the stages print nothing."""

import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from advtools import cluster, progress, provenance

if TYPE_CHECKING:
    from rich.console import Console

    from advtools.report.tables import Table


def plain(text: object) -> str:
    """One line, with nothing in it that a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", str(text))


class Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING or cluster.rank() == 0:
            print("warning: " * (record.levelno >= logging.WARNING) + plain(record.getMessage()), file=sys.stderr)


@contextmanager
def bar(label: str, total: float) -> Iterator[progress.Advance]:
    if not sys.stderr.isatty() or cluster.rank():
        yield progress.ignore
        return
    from rich import progress as rich
    from rich.console import Console

    columns = (rich.TextColumn("{task.description}", markup=False), rich.BarColumn(), rich.MofNCompleteColumn())
    times = (rich.TimeElapsedColumn(), rich.TimeRemainingColumn(), rich.TextColumn("left"))
    with rich.Progress(
        *columns, *times, console=Console(stderr=True), redirect_stdout=False, speed_estimate_period=600
    ) as display:
        task = display.add_task(plain(label), total=total)
        yield lambda amount: display.advance(task, amount)


def _console() -> "Console":
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 250)


def _draw(console: "Console", table: "Table") -> None:
    from rich import box
    from rich.table import Column, Table

    columns = list(zip(table.headings, *table.rows))
    shared = [column for column in columns[: table.described] if len(set(column[1:])) == 1]
    console.print(table.title, style="bold")
    if shared:
        console.print(plain(", ".join(f"{heading}: {value}" for heading, value, *_ in shared)))
    columns = [column for column in columns if column not in shared]
    headings, *rows = zip(*columns) if len(table.rows) > 1 else [("", "Result"), *columns]
    drawn = Table(
        *(Column(plain(heading), overflow="fold") for heading in headings), box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0)
    )
    for cells in rows:
        drawn.add_row(*map(plain, cells))
    console.print(drawn)


def conclude(
    results: dict[str, Any], fail_above: float | None, streamed: str | None = None, summarise: bool = False
) -> dict[str, Any]:
    """Show the results, then apply the gate."""
    from advtools.metrics.checks import gate
    from advtools.report import tables
    from advtools.report.summary import summary

    if streamed is not None:
        sys.stdout.write(streamed)
    elif provenance.command.get():
        console = _console()
        for table in tables.tables(results):
            _draw(console, table)
        console.print(*map(plain, [tables.LEGEND, *tables.remarks(results)]), sep="\n")
        if summarise:
            gist = summary(results["results"])
            console.print(f"\n{gist['verdict']}.", *map(plain, gist["findings"]), sep="\n")
    for line in tables.warnings(results):
        progress.log.warning("%s", line)
    if fail_above is not None:
        gate(results["results"], fail_above)
    return results


def show_facts(facts: dict[str, Any], as_json: bool) -> None:
    if not provenance.command.get():
        return
    if as_json:
        print(json.dumps(facts, indent=1))
        return
    models = [
        f"{model['name']}, sha256 {model['sha256']}, resized {model['spec']['resize']}" for model in facts["models"]
    ]
    for key, value in (facts | {"models": models, "shard": "/".join(map(str, facts["shard"]))}).items():
        if isinstance(value, dict):
            value = [f"{name}: {own}" for name, own in value.items() if own not in (None, [], {}, "")]
        for place, line in enumerate(value if isinstance(value, list) else [value]):
            print(f"{'' if place else key:<15}{plain(line)}")
