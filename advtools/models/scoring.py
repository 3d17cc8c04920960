"""The predictor that scores a model. With a cached ONNX export, torch is never imported."""

import functools
import json
from importlib.metadata import version
from pathlib import Path

import filelock

import advtools
from advtools.files.disk import cache_dir, digest, sweep
from advtools.models import deployed
from advtools.models.locate import ModelRef
from advtools.models.predictor import Predictor
from advtools.models.session import Session, of_body, with_maps
from advtools.models.spec import Spec
from advtools.progress import log
from advtools.settings import Backend


@functools.cache
def code_key() -> str:
    """Changes whenever the code that makes a prediction does, so that no cache outlives it."""
    package = Path(advtools.__file__).parent
    sources = [path for folder in ("models", "transforms") for path in sorted((package / folder).glob("*.py"))]
    libraries = [version(name) for name in ("torch", "torchvision", "ultralytics", "transformers", "pillow")]
    return digest([[digest(path.read_bytes()) for path in [*sources, package / "files/images.py"]], libraries])


_session = functools.lru_cache(maxsize=4)(Session)  # an export's name changes with its contents


def _exported(ref: ModelRef, maps: bool) -> Path:
    path = cache_dir("onnx") / f"{ref.key[:32]}-{code_key()[:8]}.onnx"
    wanted = with_maps(path) if maps else path
    with filelock.FileLock(path.with_suffix(".lock")):
        if not (path.exists() and wanted.exists()):
            from advtools.models.export import export
            from advtools.models.load import load

            log.info("exporting %s to ONNX, once", ref.name)
            for file in (path, with_maps(path), of_body(path)):
                sweep(file)
            export(load(ref, "cpu"), path)
    return wanted


def predictor(
    ref: ModelRef, backend: Backend = "onnx", device: str = "auto", threads: int = 0, maps: bool = False
) -> Predictor:
    """Only a model with `surrounded` layers has `maps`."""
    if ref.kind == "onnx" and ref.path:
        return deployed.predictor(ref, Session(ref.path, device, threads))
    if backend == "torch":
        from advtools.models.load import load

        return load(ref, device).predictor(maps)
    session = _session(_exported(ref, maps), device, threads)
    spec = Spec.from_json(json.loads(session.metadata["advtools"]))
    return Predictor(spec, session.mapped if maps else session.scored, session.provider, maps=maps)


def body(ref: ModelRef) -> Path | None:
    """The export of a model's layers before its head, if it has one."""
    return path if (path := of_body(_exported(ref, False))).exists() else None
