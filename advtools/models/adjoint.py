"""From a network's ONNX graph, the two of a step on a window: one for its features, and one for their gradient.

They compute what `quick.py` and `surroundings.py` do in torch.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from advtools.models.quick import DEEP, SHALLOW
from advtools.models.surroundings import POOLED

CONVOLUTIONS = {(1, 1), (3, 1), (3, 2), (6, 2)}  # side and stride
# Part of a gradient: a tensor, and the weights of a convolution that it has yet to go through, if any.
Share = tuple[str, np.ndarray | None]


class Unsupported(Exception):
    """The network has a layer with no rule here."""


def _declared(name: str) -> onnx.ValueInfoProto:
    kind = onnx.TensorProto.INT64 if name.endswith(".cells") else onnx.TensorProto.FLOAT
    return helper.make_tensor_value_info(name, kind, [None] * 4)


class _Graph:
    def __init__(self, constants: dict[str, np.ndarray], prefix: str) -> None:
        self.constants, self.prefix, self.nodes = dict(constants), prefix, list[NodeProto]()

    def add(self, kind: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        output = f"{self.prefix}{len(self.nodes)}"
        names = [own if isinstance(own, str) else f"{output}.{place}" for place, own in enumerate(inputs)]
        self.constants |= {name: own for name, own in zip(names, inputs) if not isinstance(own, str)}
        self.nodes.append(helper.make_node(kind, names, [output], **attributes))
        return output

    def reads(self) -> list[str]:
        """The tensors that it does not make."""
        made = {name for node in self.nodes for name in node.output}
        return sorted({name for node in self.nodes for name in node.input if name} - made)

    def model(self, inputs: Sequence[str], outputs: Sequence[str], like: onnx.ModelProto) -> onnx.ModelProto:
        ends = ([_declared(name) for name in own] for own in (inputs, outputs))
        constants = [numpy_helper.from_array(self.constants[name], name) for name in self.reads() if name not in inputs]
        graph = helper.make_graph(self.nodes, self.prefix, next(ends), next(ends), constants)
        return helper.make_model(graph, opset_imports=like.opset_import, ir_version=like.ir_version)


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {own.name: helper.get_attribute_value(own) for own in node.attribute}


class _Backward(_Graph):
    """Convolutions are put off, so that a concatenation splits their weights and not their large outputs."""

    def __init__(self, constants: dict[str, np.ndarray], graph: onnx.GraphProto) -> None:
        super().__init__(constants, "gradient")
        values = (*graph.input, *graph.value_info, *graph.output)
        self.shapes = {own.name: [side.dim_value for side in own.type.tensor_type.shape.dim] for own in values}
        self.shares: dict[str, list[Share]] = defaultdict(list)
        self.makers = {name: node for node in graph.node for name in node.output}
        self.deep, coarsest = set[str](), self.shapes[graph.input[0].name][3] // 32
        for node in graph.node:
            if self.deep or self.shapes.get(node.output[0], [])[3:] == [coarsest]:
                self.deep.update(node.output)

    def total(self, name: str) -> str:
        """A tensor's gradient, once all that read it have given their shares."""
        total, *others = (
            own if weights is None else self.add("Conv", own, weights, pads=[weights.shape[2] // 2] * 4)
            for own, weights in self.shares[name]
        )
        for other in others:
            total = self.add("Add", total, other)
        return total

    def through(self, node: NodeProto) -> None:
        """Hand the gradient of a node's output to its inputs."""
        source, output, shares = node.input[0], node.output[0], self.shares
        match node.op_type, _attributes(node):
            case "Conv", {"group": 1, "dilations": [1, 1], "kernel_shape": kernel, "strides": strides, "pads": pads}:
                (side, _), (stride, _) = kernel, strides
                if (side, stride) not in CONVOLUTIONS or [*kernel, *pads] != [side] * 2 + [(side - 1) // 2] * 4:
                    raise Unsupported("Conv")
                weights, gradient = self.constants[node.input[1]].swapaxes(0, 1)[..., ::-1, ::-1], self.total(output)
                shares[source].append((gradient, weights) if stride == 1 else (self._widened(gradient, weights), None))
            case "Mul", _ if self._is_silu(node):
                start, rise = DEEP if output in self.deep else SHALLOW
                slope = self.add("HardSigmoid", source, alpha=rise, beta=start)
                shares[source].append((self.add("Mul", self.total(output), slope), None))
            case "Add", _ if all(self.shapes.get(name) == self.shapes[output] for name in node.input):
                gradient = self.total(output)
                for name in node.input:
                    shares[name].append((gradient, None))
            case "Concat", {"axis": 1} if all(weights is not None for _, weights in shares[output]):
                ends = accumulate((self.shapes[name][1] for name in node.input), initial=0)
                for name, part in zip(node.input, pairwise(ends)):
                    shares[name] += [(own, w[slice(*part)]) for own, w in shares[output] if w is not None]
            case "Slice", _ if self.shapes[output][2:] == self.shapes[source][2:]:  # of channels
                before = self.constants[node.input[1]].item()
                after = self.shapes[source][1] - self.shapes[output][1] - before
                pads = np.array([0, before, 0, 0, 0, after, 0, 0])
                shares[source].append((self.add("Pad", self.total(output), pads), None))
            case "Resize", {"mode": b"nearest"} if self.shapes[output][3] == 2 * self.shapes[source][3]:
                mean = self.add("AveragePool", self.total(output), kernel_shape=[2, 2], strides=[2, 2])
                shares[source].append((self.add("Mul", mean, np.array(4, np.float32)), None))
            case "MaxPool", {"strides": [1, 1], "kernel_shape": [side, _]}:
                shares[source].append((self._unpooled(node, side // 2), None))
            case kind, _:
                raise Unsupported(kind)

    def _is_silu(self, node: NodeProto) -> bool:
        gate = self.makers.get(node.input[1])
        return gate is not None and gate.op_type == "Sigmoid" and gate.input[0] == node.input[0]

    def _unpooled(self, node: NodeProto, reach: int) -> str:
        """Each maximum's gradient goes to its cell, in a map that includes the surroundings."""
        node.output.append(cells := f"{node.name}.cells")
        self.makers[cells] = node
        pads, flat = np.array([0, 0, reach, reach] * 2), np.array([-1])
        gradient = self.add("Mul", self.total(node.output[0]), np.array(POOLED, np.float32))
        empty = self.add("Mul", self.add("Pad", gradient, pads), np.array(0, np.float32))
        flattened = [self.add("Reshape", own, flat) for own in (empty, cells, gradient)]
        summed = self.add("ScatterElements", *flattened, reduction="add")
        return self.add("Pad", self.add("Reshape", summed, self.add("Shape", empty)), -pads)

    def _widened(self, gradient: str, weights: np.ndarray) -> str:
        """Back through a stride of 2: one convolution for each pixel of a 2x2 block, which beats `ConvTranspose`."""
        corners = [(row, column) for row in (0, 1) for column in (0, 1)]
        parts = [weights[..., 1 - row :: 2, 1 - column :: 2] for row, column in corners]
        if weights.shape[2:] == (6, 6):
            blocks = self.add("Conv", gradient, np.concatenate(parts), pads=[1] * 4)
        else:
            each = [self.add("Conv", gradient, part, pads=[0, 0, *corner]) for part, corner in zip(parts, corners)]
            blocks = self.add("Concat", *each, axis=1)
        return self.add("DepthToSpace", blocks, blocksize=2)


def passes(network: onnx.ModelProto, surrounded: int) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """For a network of fixed size, whose last so many padded layers are `surrounded`; the graphs take any size.

    Forward: from the canvas and each such layer's surroundings, zero inside the window, to the network's outputs and
    then the tensors to keep. Backward: from those outputs' gradients, and the kept tensors, to the canvas's gradient.
    The canvas and its gradient are channels-last.
    """
    graph = onnx.shape_inference.infer_shapes(network).graph
    constants = {own.name: numpy_helper.to_array(own) for own in graph.initializer}
    canvas, outputs = graph.input[0].name, [own.name for own in graph.output]
    backward, gradients = _Backward(constants, graph), [f"{name}.gradient" for name in outputs]
    for name, gradient in zip(outputs, gradients):
        backward.shares[name].append((gradient, None))
    for node in reversed(graph.node):
        if any(backward.shares[name] for name in node.output):
            backward.through(node)
    result = backward.add("Transpose", backward.total(canvas), perm=[0, 2, 3, 1])
    kept = [name for name in backward.reads() if name in backward.makers]

    forward = _Graph(constants, "window")
    padded = [node for node in graph.node if any(_attributes(node).get("pads", ()))]
    rings = {node.name: f"{node.name}.around" for node in padded[-surrounded:]}
    forward.nodes.append(helper.make_node("Transpose", ["pixels"], [canvas], perm=[0, 3, 1, 2]))
    layers, width = [], backward.shapes[canvas][3]
    for node in graph.node:
        if node.name in rings:
            pads = next(own.ints for own in node.attribute if own.name == "pads")
            layers.append([width // backward.shapes[node.input[0]][3], pads[0], node.op_type == "MaxPool"])
            wider = forward.add("Pad", node.input[0], np.array([0, 0, *pads[:2], 0, 0, *pads[2:]]))
            node.input[0], pads[:] = forward.add("Add", wider, rings[node.name]), [0] * 4
        forward.nodes.append(node)
    model = forward.model(["pixels", *rings.values()], [*outputs, *kept], network)
    helper.set_model_props(model, {"levels": str(len(outputs)), "surrounded": json.dumps(layers)})
    return model, backward.model([*gradients, *kept], [result], network)
