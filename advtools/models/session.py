"""ONNX Runtime sessions: on CUDA only where there is a GPU, and never on the CPU without saying so."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from advtools.errors import InputError, reason
from advtools.progress import log


def gpu_count() -> int:
    """Asks the driver, since ONNX Runtime lists CUDA regardless and importing torch takes seconds."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return count.value if driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 else 0


def with_maps(export: Path) -> Path:
    return export.with_suffix(".maps.onnx")


def of_body(export: Path) -> Path:
    return export.with_suffix(".body.onnx")


class Session:
    def __init__(self, path: Path | bytes, device: str = "auto", threads: int = 0) -> None:
        kind, _, index = device.partition(":")
        if kind not in ("auto", "cpu", "cuda") or (kind == "cuda" and not gpu_count()):
            raise InputError(f"cannot use --device {device}: ONNX Runtime runs on cpu, or on cuda where there is a GPU")
        providers: list = ["CPUExecutionProvider"]
        if wants_cuda := kind != "cpu" and gpu_count() > 0:
            ort.preload_dlls()  # the CUDA libraries that came with torch
            ort.set_default_logger_severity(3)  # or it warns of a missing plugin, also when CUDA starts
            number = int(index) if index.isdecimal() else int(os.environ.get("LOCAL_RANK", 0)) % gpu_count()
            cuda = {"device_id": number, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
            providers.insert(0, ("CUDAExecutionProvider", cuda))
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would hold up torch's
        try:
            self.session = ort.InferenceSession(path, options, providers)
        except Exception as error:  # ONNX Runtime's errors share no base class
            name = "a derived graph" if isinstance(path, bytes) else path
            raise InputError(f"{name} is no usable ONNX model: {reason(error)}") from error
        self.provider: str = self.session.get_providers()[0]
        if wants_cuda and self.provider != "CUDAExecutionProvider":
            if kind == "cuda":
                raise InputError(f"cannot use --device {device}: ONNX Runtime could not start CUDA")
            log.warning("ONNX Runtime could not start CUDA, and scores on the CPU")
        self.inputs = self.session.get_inputs()
        self.outputs = self.session.get_outputs()
        self.metadata: dict[str, str] = self.session.get_modelmeta().custom_metadata_map

    def __call__(self, *arrays: np.ndarray) -> Sequence[np.ndarray]:
        feed = {place.name: array for place, array in zip(self.inputs, arrays)}
        if self.provider == "CPUExecutionProvider":  # there binding saves no copy, and takes time for each array
            return self.session.run(None, feed)
        binding = self.session.io_binding()
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        for place in self.outputs:
            binding.bind_output(place.name)
        self.session.run_with_iobinding(binding)
        return [output.numpy() for output in binding.get_outputs()]

    def scored(self, canvas: np.ndarray, conf: float) -> Sequence[np.ndarray]:
        """One of our own exports as a `Graph`."""
        return self(canvas, np.array(conf, np.float32))

    def mapped(self, canvas: np.ndarray, conf: float) -> Sequence[Any]:
        """The same for its second file: the last output is the `Maps`."""
        outputs, count = self.scored(canvas, conf), int(self.metadata["maps"])
        return [*outputs[:-count], [values[0] for values in outputs[-count:]]]
