"""The files that results are written to."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from advtools.errors import InputError
from advtools.files import disk, images, store
from advtools.report import tables


@dataclass(frozen=True, kw_only=True)
class Outputs:
    json: Path | None = None
    markdown: Path | None = None
    csv: Path | None = None
    report: Path | None = None

    def _texts(self) -> list[tuple[Path, Callable[[dict[str, Any]], str]]]:
        renderers = (
            (self.json, lambda r: json.dumps(r) + "\n"),
            (self.markdown, tables.markdown),
            (self.csv, tables.as_csv),
        )
        return [(path, render) for path, render in renderers if path]

    def write(self, results: dict[str, Any]) -> None:
        for path, render in self._texts():
            if path != store.STREAM:
                disk.write_text(path, render(results))

    def streamed(self, results: dict[str, Any]) -> str | None:
        """What was asked for on standard output."""
        return "".join(render(results) for path, render in self._texts() if path == store.STREAM) or None

    def check(self, inputs: Sequence[Path]) -> None:
        if self.report == store.STREAM:
            raise InputError("--report needs a file name")
        paths = [Path(path) for path in vars(self).values() if path not in (None, store.STREAM)]
        if len({path.resolve() for path in paths}) < len(paths):
            raise InputError("two outputs have the same name")
        for path in paths:
            disk.check_output(path, inputs)
            if path.is_file() and (store.is_hdf5(path) or path.suffix.lower() in images.SUFFIXES):
                raise InputError(f"the output {path} exists and is a stage file or photo; choose another name")
