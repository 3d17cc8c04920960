"""Builds ONNX graphs in the layout of ONNX Runtime's fast convolutions on a CPU.

A map is declared [1, C, h, w], but lies in memory as [C / b, h, w, b], where b channels fill a vector register.
ONNX Runtime's own optimiser leaves that layout, at the price of two copies, for every padding and at a graph's ends.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

NCHWC = "com.microsoft.nchwc"
OPSETS = {"": 18, "com.microsoft": 1, NCHWC: 1}


class Blocked:
    def __init__(self, prefix: str) -> None:
        self.prefix, self.nodes, self.constants = prefix, list[onnx.NodeProto](), list[onnx.TensorProto]()

    def add(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Inputs are names or constants: a list is of integers, and a number is a float32."""
        output, names = f"{self.prefix}{len(self.nodes)}", list(inputs)
        for place, own in enumerate(inputs):
            if not isinstance(own, str):
                names[place] = f"{output}.{place}"
                values = np.array(own, np.int64 if isinstance(own, list) else np.float32)
                self.constants.append(numpy_helper.from_array(values, names[place]))
        self.nodes.append(helper.make_node(kind, names, [output], **attributes))
        return output

    def model(self, inputs: Sequence[str], outputs: Sequence[str], **facts: str) -> bytes:
        def declared(names: Sequence[str]) -> list[onnx.ValueInfoProto]:
            return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]

        graph = helper.make_graph(self.nodes, self.prefix, declared(inputs), declared(outputs), self.constants)
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid(*own) for own in OPSETS.items()], ir_version=9
        )
        helper.set_model_props(model, facts)
        return model.SerializeToString()

    def entered(self, plain: str) -> str:
        """From [1, h, w, C]."""
        return self.add("ReorderInput", plain, channels_last=True, domain=NCHWC)

    def left(self, values: str, channels: int) -> str:
        """The first so many channels, as [1, h, w, C]."""
        return self.add("ReorderOutput", values, channels=channels, channels_last=True, domain=NCHWC)

    def conv(self, values: str, weights: np.ndarray, bias: Any = "", plus: str = "", **attributes: Any) -> str:
        """Fewer input channels than a block are read as plain [1, C, h, w]. The output's are padded to whole blocks."""
        size, (outputs, inputs, *kernel) = block(), weights.shape
        padded, inner = np.pad(weights, [(0, -outputs % size), *[(0, 0)] * 3]), size if inputs >= size else 1
        packed = padded.reshape(-1, size, inputs // inner, inner, *kernel).transpose(0, 2, 4, 5, 3, 1)
        return self.add("Conv", values, packed.reshape(padded.shape), bias, plus, domain=NCHWC, **attributes)

    def pool(self, kind: str, values: str, side: int, **attributes: Any) -> str:
        return self.add(kind, values, kernel_shape=[side, side], domain=NCHWC, **attributes)

    def _as_stored(self, values: str) -> str:
        return self.add("Reshape", values, [1, -1, 0, 0, block()])

    def padded(self, values: str, reach: int) -> str:
        wider = self.add("Pad", self._as_stored(values), [0, 0, reach, reach, 0] * 2)
        return self.add("Reshape", wider, [1, -1, 0, 0])

    def interleaved(self, corners: Sequence[str]) -> str:
        """A map twice as high and wide, from those of the four cells of each 2x2 square, row by row."""
        cells = [self._as_stored(own) for own in corners]
        rows = [self.add("Concat", *pair, axis=4) for pair in (cells[:2], cells[2:])]
        shape = self.add("Mul", self.add("Shape", corners[0]), [1, 1, 2, 2])
        return self.add("Reshape", self.add("Concat", *rows, axis=3), shape)


def arranged(plain: np.ndarray) -> np.ndarray:
    """A map [C, h, w], for an input that is in blocks already."""
    return np.moveaxis(plain.reshape(-1, block(), *plain.shape[1:]), 1, 3).reshape(1, *plain.shape)


@functools.cache
def block() -> int:
    """The channels in a block on this processor: 16 with AVX-512, 8 with AVX2, and 0 where there is no such layout."""
    graph = Blocked("probe")
    probe = graph.model(["cell"], [graph.entered("cell")])
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = ort.InferenceSession(probe, options, ["CPUExecutionProvider"])
    except Exception:  # ONNX Runtime's errors share no base class
        return 0
    return session.run(None, {"cell": np.zeros((1, 1, 1, 4), np.float32)})[0].size
