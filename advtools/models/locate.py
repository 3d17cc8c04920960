"""From what a user calls a model to its weights and their hash. Nothing here imports torch unless it must download."""

import importlib
import inspect
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from advtools.errors import InputError, reason
from advtools.files.disk import atomic, cache_dir, digest, file_digest, read_lines
from advtools.models import hub
from advtools.progress import log

_FACTORY = re.compile(r"[A-Za-z_][\w.]+:[A-Za-z_]\w*")
_CLASSIC = re.compile(r"yolov5[nsmlx](6|-seg)?")
_ULTRALYTICS = re.compile(r"yolov5[nsmlx]6?u|yolo(v8|11|26)[nsmlx](-seg)?")
_TORCHVISION = re.compile(
    r"(fasterrcnn|maskrcnn|retinanet)_resnet50_fpn(_v2)?|fasterrcnn_mobilenet_v3_large(_320)?_fpn"
    r"|fcos_resnet50_fpn|ssd300_vgg16|ssdlite320_mobilenet_v3_large"
)
_SUFFIXES = (".pt", ".pth", ".onnx", ".safetensors", ".bin", ".ckpt")


@dataclass(frozen=True)
class ModelRef:
    name: str  # for people
    source: str  # what finds it again
    kind: Literal["checkpoint", "hub", "onnx", "factory"]
    path: Path | None
    sha256: str
    names: tuple[str, ...] | None = None  # from a .names file beside weights that hold none

    @property
    def files(self) -> list[Path]:
        return [self.path] if self.path else []

    @property
    def key(self) -> str:
        """Equal for two references only if they predict alike."""
        return digest([self.sha256, self.names, "_320" in self.name])


def download(url: str, path: Path) -> Path:
    """Fetch weights that were asked for by name, unless they are there already."""
    if not path.exists():
        from torch.hub import download_url_to_file

        log.info("downloading %s", url)
        try:
            with atomic(path) as scratch:
                download_url_to_file(url, str(scratch), progress=False)
        except OSError as error:
            raise InputError(
                f"cannot download {url} ({reason(error)}); fetch it yourself and save it as {path}"
            ) from error
    return path


def _known(name: str) -> Path | None:
    if _CLASSIC.fullmatch(name) or _ULTRALYTICS.fullmatch(name):
        release = "yolov5/releases/download/v7.0" if _CLASSIC.fullmatch(name) else "assets/releases/download/v8.4.0"
        return download(f"https://github.com/ultralytics/{release}/{name}.pt", cache_dir("weights") / f"{name}.pt")
    if not _TORCHVISION.fullmatch(name):
        return None
    if (path := cache_dir("weights") / f"{name}.pth").exists():
        return path
    from torchvision.models import get_model_weights

    return download(get_model_weights(name).DEFAULT.url, path)


def make(source: str) -> Any:
    """Call the factory `package.module:function`, looked for in the current folder too."""
    module, function = source.split(":")
    if "" not in sys.path:
        sys.path.append("")
    try:
        factory = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError) as error:
        raise InputError(f"cannot import the factory {source}: {reason(error)}") from error
    from advtools.models.contract import Detector

    if not isinstance(model := factory(), Detector):
        raise InputError(f"{source} must return an advtools.models.contract.Detector, not {type(model).__name__}")
    return model


def _factory_digest(source: str) -> str:
    """The weights and the code that runs them: a change to either must not reuse an export."""
    model = make(source)
    weights = [digest(value.detach().cpu().double().numpy().tobytes()) for value in model.state_dict().values()]
    files = {inspect.getfile(sys.modules[source.split(":")[0]]), inspect.getfile(type(model))}
    return digest([weights, sorted(file_digest(Path(file)) for file in files), model.spec.to_json()])


def locate(model: str | Path) -> ModelRef:
    """A path, a known name, a Hugging Face id or folder, or `package.module:factory`."""
    source, path = str(model), Path(model).expanduser()
    if path.is_dir():
        folder = hub.snapshot(str(path))
        return ModelRef(folder.name, str(folder), "hub", folder, hub.folder_digest(folder))
    if path.is_file():
        sidecar = path.with_suffix(".names")
        names = tuple(line for _, line in read_lines(sidecar)) if sidecar.is_file() else None
        kind: Any = "onnx" if path.suffix.lower() == ".onnx" else "checkpoint"
        return ModelRef(path.name, str(path.absolute()), kind, path, file_digest(path), names)
    if _FACTORY.fullmatch(source):
        return ModelRef(source, source, "factory", None, _factory_digest(source))
    if weights := _known(source):
        return ModelRef(source, source, "checkpoint", weights, file_digest(weights))
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and path.suffix.lower() not in _SUFFIXES and not path.parent.is_dir():
        folder = hub.snapshot(source)
        return ModelRef(source, source, "hub", folder, hub.folder_digest(folder))
    raise InputError(
        f"no such model: {source}; give a checkpoint's path, a name such as yolov5s, yolo11n-seg or "
        "fasterrcnn_resnet50_fpn, a Hugging Face id, or package.module:factory"
    )


def recall(record: dict[str, Any], owner: str, given: str | Path | None = None) -> ModelRef:
    """The very weights that a stage file was made with: at `given`, or where the file says."""
    source = str(record["source"])
    if given is None and _FACTORY.fullmatch(source):
        raise InputError(f"{owner} was made with a factory, and a file never imports code: add --model {source}")
    if given is None and Path(source).is_absolute() and not Path(source).exists():
        raise InputError(f"{owner} was made with {source}, which is not there; say where it is with --model")
    found = locate(given or source)
    if found.sha256 != record["sha256"]:
        hashes = f"{record['name']} {str(record['sha256'])[:12]}, not {found.name} {found.sha256[:12]}"
        raise InputError(f"{owner} was made with other weights: {hashes}")
    return found
