"""What every stage file says about itself."""

from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from typing import Any

import advtools
from advtools.cluster import parse_shard
from advtools.errors import InputError
from advtools.files.disk import digest
from advtools.provenance import history

KINDS = ("features", "attention", "adversarial", "universal", "clothes", "styled")


@cache
def versions() -> dict[str, str]:
    libraries = ("torch", "torchvision", "ultralytics", "transformers", "numpy", "pillow", "h5py")
    return {"advtools": advtools.__version__} | {name: version(name) for name in libraries}


@dataclass(frozen=True)
class Header:
    kind: str
    settings: dict[str, Any]
    models: list[dict[str, Any]] = field(default_factory=list)  # name, source, sha256, spec
    inputs: dict[str, str] = field(default_factory=dict)  # role: SHA-256
    total: int = 0  # photos in the whole run, of which a shard holds every n-th
    shard: list[int] = field(default_factory=lambda: [0, 1])
    commands: list[str] = field(default_factory=list)  # this file's own, after those of its inputs
    device: str = "cpu"
    versions: dict[str, str] = field(default_factory=versions)
    results: dict[str, Any] = field(default_factory=dict)  # what a universal run found

    def __post_init__(self) -> None:
        shapes = [(self.settings, dict), (self.models, list), (self.inputs, dict), (self.commands, list)]
        if self.kind not in KINDS or not all(isinstance(*pair) for pair in shapes) or not 0 <= len(self.indices) < 1e9:
            raise ValueError("its header is malformed")

    @property
    def indices(self) -> range:
        return range(self.shard[0], self.total, self.shard[1])

    def identity(self) -> dict[str, Any]:
        """All that decides the results. Paths, the shard and the device do not."""
        models = [(model["sha256"], model.get("spec")) for model in self.models]
        whole = {"kind": self.kind, "models": digest(models), "photo count": self.total, "versions": self.versions}
        return whole | self.settings | {f"{role} input": value for role, value in self.inputs.items()}

    def derived(
        self,
        kind: str,
        settings: dict[str, Any],
        models: list[dict[str, Any]],
        inputs: dict[str, str],
        shard: str | None,
        device: str,
    ) -> "Header":
        """The header of a stage that reads this file. A shard's output is the same shard of the next file."""
        own = list(parse_shard(shard))
        if shard and self.shard not in ([0, 1], own):
            raise InputError(
                f"the input is shard {self.shard[0]}/{self.shard[1]} already; leave out --shard, or merge first"
            )
        inputs = inputs | {self.kind: digest(self.identity())}
        return Header(
            kind, settings, models, inputs, self.total, own if shard else self.shard, history(self.commands), device
        )

    def fingerprint(self) -> str:
        return digest([self.identity(), self.shard])
