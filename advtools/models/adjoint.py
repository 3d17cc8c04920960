"""From a network's ONNX graph, the two of a step on a window: one for its features, and one for their gradient.

They compute what `quick.py` and `surroundings.py` do in torch.
"""

import json
from collections import defaultdict
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from advtools.models.blocked import NCHWC, Blocked, block
from advtools.models.quick import DEEP, SHALLOW
from advtools.models.surroundings import CAP, POOLED, SHARPNESS

STEMS, CONVOLUTIONS = {(3, 2), (6, 2)}, {(1, 1), (3, 1), (3, 2)}  # side and stride
# Part of a gradient: a tensor, and the weights of a convolution that it has yet to go through, if any.
type Share = tuple[str, np.ndarray | None]


class Unsupported(Exception):
    """The network has a layer with no rule here."""


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {own.name: helper.get_attribute_value(own) for own in node.attribute}


class _Network:
    def __init__(self, model: onnx.ModelProto) -> None:
        graph = onnx.shape_inference.infer_shapes(model).graph
        self.canvas, self.outputs = graph.input[0].name, [own.name for own in graph.output]
        self.constants = {own.name: numpy_helper.to_array(own) for own in graph.initializer}
        values = (*graph.input, *graph.value_info, *graph.output)
        self.shapes = {own.name: [side.dim_value for side in own.type.tensor_type.shape.dim] for own in values}
        self.gates = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Sigmoid"}
        self.surrounded = int(model.metadata_props[0].value)
        self.layers = [node for node in graph.node if node.op_type != "Sigmoid"]

    def stride(self, name: str) -> int:
        return self.shapes[self.canvas][3] // self.shapes[name][3]


class _Forward(Blocked):
    """`maps` names its counterpart of each of the network's tensors."""

    def __init__(self, network: _Network) -> None:
        super().__init__("window")
        self.network, self.rings = network, dict[str, tuple[int, int, bool]]()
        self.seen: dict[str, str] = {}  # by surrounded layer
        self.maps = {network.canvas: self.add("Transpose", "pixels", perm=[0, 3, 1, 2])}
        padded = [node.name for node in network.layers if any(_attributes(node).get("pads", ()))]
        self.surrounded = padded[-network.surrounded :]
        for node in network.layers:
            shape = network.shapes.get(node.output[0], [])
            if len(shape) != 4 or shape[1] % block() or node.input[0] not in self.maps:
                raise Unsupported(node.op_type)
            self.maps[node.output[0]] = self._layer(node)

    def _layer(self, node: NodeProto) -> str:
        network, source = self.network, self.maps[node.input[0]]
        before, after = network.shapes[node.input[0]], network.shapes[node.output[0]]
        others: list[Any] = [self.maps.get(name, network.constants.get(name)) for name in node.input[1:]]
        match node.op_type, _attributes(node):
            case "Conv", {"group": 1, "dilations": [1, 1], "kernel_shape": kernel, "strides": strides, "pads": pads}:
                (side, _), (stride, _) = kernel, strides
                known = STEMS if node.input[0] == network.canvas else CONVOLUTIONS
                if (side, stride) in known and [*kernel, *pads] == [side] * 2 + [(side - 1) // 2] * 4:
                    source, pads = self._read(node, pads)
                    return self.conv(source, *others, strides=strides, pads=pads)
            case "Mul", _ if network.gates.get(node.input[1]) == node.input[0]:
                return self.add("QuickGelu", source, alpha=1.0, domain="com.microsoft")  # SiLU
            case "Add", _ if network.shapes.get(node.input[1]) == before == after:
                return self.add("Add", source, *others)
            case "Concat", {"axis": 1}:
                return self.add("Concat", source, *others, axis=1)
            case "Slice", _ if after[2:] == before[2:] and not others[0] % block():  # of channels
                return self.add("Slice", source, *(own.tolist() for own in others))
            case "Resize", {"mode": b"nearest"} if after[3] == 2 * before[3]:
                return self.add("Upsample", source, scales=[1, 1, 2, 2], domain=NCHWC)
            case "MaxPool", {"strides": [1, 1], "kernel_shape": [side, _], "pads": pads}:
                if node.name in self.surrounded:
                    return self.pool("MaxPool", self._read(node, pads)[0], side)
        raise Unsupported(node.op_type)

    def _read(self, node: NodeProto, pads: list[int]) -> tuple[str, list[int]]:
        """A layer's input, in its surroundings if it has any, and the padding that it still needs."""
        source = self.maps[node.input[0]]
        if node.name not in self.surrounded:
            return source, pads
        self.rings[ring := f"{node.name}.around"] = self.network.stride(node.input[0]), pads[0], node.op_type != "Conv"
        self.seen[node.name] = self.add("Add", self.padded(source, pads[0]), ring)
        return self.seen[node.name], [0] * 4


class _Backward(Blocked):
    """Convolutions are put off, so that a concatenation splits their weights and not their large outputs."""

    def __init__(self, forward: _Forward) -> None:
        super().__init__("gradient")
        self.forward, self.network = forward, (network := forward.network)
        self.shares: dict[str, list[Share]] = defaultdict(list)
        for name in network.outputs:
            self.shares[name].append((self.entered(f"{name}.gradient"), None))
        furthest = accumulate((network.stride(node.output[0]) for node in network.layers), max)
        for node, stride in reversed(list(zip(network.layers, furthest))):
            if self.shares[node.output[0]]:
                self._through(node, deep=stride >= 32)

    def total(self, name: str) -> str:
        """A tensor's gradient, once all that read it have given their shares."""
        total = ""
        for own, weights in sorted(self.shares[name], key=lambda share: share[1] is not None):
            if weights is not None:
                total = self.conv(own, weights, plus=total, pads=[weights.shape[2] // 2] * 4)
            else:
                total = self.add("Add", total, own) if total else own
        return total

    def _through(self, node: NodeProto, deep: bool) -> None:
        """Hand the gradient of a node's output to its inputs."""
        source, output, shares, shapes = node.input[0], node.output[0], self.shares, self.network.shapes
        match node.op_type:
            case "Conv":
                weights, gradient = (
                    self.network.constants[node.input[1]].swapaxes(0, 1)[..., ::-1, ::-1],
                    self.total(output),
                )
                widens = shapes[source][3] > shapes[output][3]
                shares[source].append((self._widened(gradient, weights), None) if widens else (gradient, weights))
            case "Mul":
                start, rise = DEEP if deep else SHALLOW
                slope = self.add("HardSigmoid", self.forward.maps[source], alpha=rise, beta=start)
                shares[source].append((self.add("Mul", self.total(output), slope), None))
            case "Add":
                gradient = self.total(output)
                for name in node.input:
                    shares[name].append((gradient, None))
            case "Concat" if all(weights is not None for _, weights in shares[output]):
                ends = accumulate((shapes[name][1] for name in node.input), initial=0)
                for name, part in zip(node.input, pairwise(ends)):
                    shares[name] += [(own, w[slice(*part)]) for own, w in shares[output] if w is not None]
            case "Slice":
                before = self.network.constants[node.input[1]].item()
                pads = [0, before, 0, 0, 0, shapes[source][1] - shapes[output][1] - before, 0, 0]
                shares[source].append((self.add("Pad", self.total(output), pads), None))
            case "Resize":
                mean = self.pool("AveragePool", self.total(output), 2, strides=[2, 2])
                shares[source].append((self.add("Mul", mean, 4), None))
            case "MaxPool":
                shares[source].append((self._unpooled(node), None))
            case kind:
                raise Unsupported(kind)

    def _unpooled(self, node: NodeProto) -> str:
        """`surroundings._Pooled`'s gradient, inside the window."""
        side = _attributes(node)["kernel_shape"][0]
        inner, wider = (
            self.add("Exp", self.add("Clip", self.add("Mul", own, SHARPNESS), -CAP, CAP))
            for own in (self.forward.maps[node.input[0]], self.forward.seen[node.name])
        )
        each = self.add("Div", self.total(node.output[0]), self.pool("AveragePool", wider, side))
        spread = self.pool("AveragePool", each, side, pads=[side // 2] * 4, count_include_pad=1)
        return self.add("Mul", self.add("Mul", spread, inner), POOLED)

    def _widened(self, gradient: str, weights: np.ndarray) -> str:
        """Back through a stride of 2: one convolution for each cell of a 2x2 square, which beats `ConvTranspose`."""
        corners, canvas = [(row, column) for row in (0, 1) for column in (0, 1)], len(weights) == 3
        if canvas and weights.shape[2] == 3:
            weights = np.pad(weights, [(0, 0), (0, 0), (2, 1), (2, 1)])
        parts = [weights[..., 1 - row :: 2, 1 - column :: 2] for row, column in corners]
        if canvas:  # a square's twelve values share their blocks
            squares = self.left(self.conv(gradient, np.concatenate(parts), pads=[1] * 4), 12)
            return self.add("Transpose", self.add("Reshape", squares, [1, 0, 0, 2, 6]), perm=[0, 1, 3, 2, 4])
        cells = [self.conv(gradient, part, pads=[0, 0, *corner]) for part, corner in zip(parts, corners)]
        return self.interleaved(cells)


def graphs(body: onnx.ModelProto) -> tuple[bytes, bytes]:
    """For this processor and any size, from the body that `export` saves.

    Forward: from the canvas and each surrounded layer's `arranged` surroundings, zero inside the window, to the body's
    outputs and then the tensors to keep. Backward: from those outputs' gradients, and the kept tensors, to the values
    of the canvas's gradient. The canvas, the outputs and their gradients are channels-last.
    """
    if not block():
        raise Unsupported("this processor")
    network = _Network(body)
    forward = _Forward(network)
    backward = _Backward(forward)
    gradients, result = [f"{name}.gradient" for name in network.outputs], backward.total(network.canvas)
    made = {node.output[0] for node in forward.nodes}
    kept = sorted({name for node in backward.nodes for name in node.input} & made)
    outputs = [forward.left(forward.maps[name], network.shapes[name][1]) for name in network.outputs]
    facts = {"levels": str(len(outputs)), "surrounded": json.dumps(list(forward.rings.values()))}
    return (
        forward.model(["pixels", *forward.rings], [*outputs, *kept], **facts),
        backward.model([*gradients, *kept], [result]),
    )
