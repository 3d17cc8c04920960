"""Load any model behind the contract: frozen, fused, channels-last and on the right device."""

import functools
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from advtools.errors import AdvtoolsError, InputError, reason
from advtools.models import yolov5
from advtools.models.contract import Detector
from advtools.models.locate import ModelRef, make


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None and torch.cuda.is_available():
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot use --device {name}: {reason(error)}") from error
    return device


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware itself multiplies in bfloat16; emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def read_state(path: Path) -> Mapping[str, torch.Tensor]:
    """A state dict, bare or inside a training checkpoint, read without running anything."""
    import argparse

    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # torchvision's training script stores one
            state = torch.load(path, "cpu", weights_only=True)
        state = next((state[key] for key in ("model", "state_dict", "model_state_dict") if key in state), state)
        return {key.removeprefix("module."): value for key, value in state.items()}
    except Exception as error:  # a foreign file fails in many ways
        raise InputError(f"{path} is no checkpoint that can be loaded safely: {_why(error)}") from error


def _why(error: Exception) -> str:
    """torch's refusal starts by advising an unsafe load; its cause comes later."""
    cause = str(error).partition("Unsupported global: GLOBAL ")[2].partition(" ")[0]
    if cause or "weights_only" in str(error):
        return (
            f"it needs {cause}, which is not among the layers known to be safe"
            if cause
            else "it is damaged, or holds more than weights"
        )
    return reason(error)


def _pickle_of(path: Path) -> bytes:
    """The start of a checkpoint's pickle, as bytes: the classes that it names tell the family."""
    if not zipfile.is_zipfile(path):
        return b""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        return archive.open(names[0]).read(1 << 24) if names else b""


def _from_checkpoint(ref: ModelRef, path: Path) -> Detector:
    pickled = _pickle_of(path)
    if b"cmodels.yolo\n" in pickled:
        with torch.serialization.safe_globals(yolov5.allowed_globals()):
            return yolov5.YoloV5(torch.load(path, "cpu", weights_only=True))
    if b"cultralytics." in pickled:
        from advtools.models.ultra import Ultralytics

        return Ultralytics(path)
    state = read_state(path)
    if "proto_net.0.weight" in state:
        from advtools.models import yolact

        return yolact.from_state(state, ref.names)
    if any(key.startswith(("roi_heads.", "head.classification_head.")) for key in state):
        from advtools.models import vision

        return vision.from_state(state, path.stem, ref.names)
    raise InputError(f"{path} is no YOLO, YOLACT or torchvision detection checkpoint")


def _build(ref: ModelRef) -> Detector:
    if ref.path is None:
        return make(ref.source)
    if ref.kind == "onnx":
        raise InputError(
            f"{ref.name} is an ONNX file, which has no gradients: attack its checkpoint, then evaluate on it"
        )
    if ref.kind == "hub":
        from advtools.models.detr import Detr

        return Detr(ref.path)
    try:
        return _from_checkpoint(ref, ref.path)
    except (AdvtoolsError, MemoryError, ImportError):
        raise
    except Exception as error:  # a foreign file fails in many ways
        raise InputError(f"{ref.path} is no checkpoint that can be loaded safely: {_why(error)}") from error


@functools.lru_cache(maxsize=4)
def _load(ref: ModelRef, device: torch.device, compiled: bool) -> Detector:
    model = _build(ref).eval().requires_grad_(False).to(device)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    model.fast = has_bfloat16(device)
    if compiled:
        for own in filter(None, [model.quick, model]):
            own.compile()
    return model


def load(ref: ModelRef, device: str = "auto", compiled: bool = False) -> Detector:
    return _load(ref, pick_device(device), compiled)


def record(ref: ModelRef, model: Detector) -> dict[str, Any]:
    """What a stage file keeps about a model."""
    return {"name": ref.name, "source": ref.source, "sha256": ref.sha256, "spec": model.spec.to_json()}
