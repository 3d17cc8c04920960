"""What every stage file says about itself."""

from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from typing import Any

import advtools
from advtools.files.disk import digest

MAX_PHOTOS = 10_000_000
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
    reads: list[str] = field(default_factory=list)  # SHA-256 of the very stage files read, which differ by shard
    results: dict[str, Any] = field(default_factory=dict)  # what a universal run found

    def __post_init__(self) -> None:
        shapes = [(self.settings, dict), (self.models, list), (self.inputs, dict), (self.commands, list)]
        if (
            self.kind not in KINDS
            or not all(isinstance(*pair) for pair in shapes)
            or not len(self.indices) <= self.total <= MAX_PHOTOS
        ):
            raise ValueError("its header is malformed")

    @property
    def indices(self) -> range:
        return range(self.shard[0], self.total, self.shard[1])

    def identity(self) -> dict[str, Any]:
        """All that decides the results. Paths, the shard and the device do not."""
        models = [(model["sha256"], model.get("spec")) for model in self.models]
        whole = {"kind": self.kind, "models": digest(models), "photo count": self.total, "versions": self.versions}
        return whole | self.settings | {f"{role} input": value for role, value in self.inputs.items()}

    def fingerprint(self) -> str:
        return digest([self.identity(), self.shard, self.reads])
