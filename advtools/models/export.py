"""Export a model's scoring graph to ONNX, and keep the export only if it agrees with torch."""

import io
import json
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import torch
from torch import Tensor, nn

from advtools.errors import AdvtoolsError, reason
from advtools.files import images
from advtools.files.disk import atomic, write_bytes
from advtools.models.contract import Detector
from advtools.models.detections import iou
from advtools.models.predictor import Graph
from advtools.models.session import Session, of_body, with_maps
from advtools.models.surroundings import inputs_of


class _Scored(nn.Module):
    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model, self.maps = model, 0

    def forward(self, canvas: Tensor, conf: Tensor) -> tuple[Tensor, ...]:
        with inputs_of(self.model.surrounded()) as maps:
            outputs = self.model.exported(canvas, conf)
        self.maps = len(maps)
        return (*outputs, *maps)


class _Body(nn.Module):
    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model

    def forward(self, canvas: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.model.run(canvas, self.model.layers, candidates=False)[0].values())


def export(model: Detector, path: Path) -> None:
    """A model with `surrounded` layers gets a second file, which gives their inputs too; a small one, its body."""
    resize, scored = model.spec.resize, _Scored(model).eval()
    # A portrait and a landscape photo, so that a size fixed by tracing is caught.
    canvases = [resize.canvas(images.decode(photo.read_bytes()))[0] for photo in images.sample_photos()]
    axes = {} if resize.mode == "stretch" else {"canvas": {2: "height", 3: "width"}}
    try:
        with atomic(path) as scratch, warnings.catch_warnings(action="ignore"), torch.no_grad():
            example = (torch.from_numpy(canvases[0]), torch.tensor(0.01))
            names = ["canvas", "conf"]
            torch.onnx.export(scored, example, scratch, input_names=names, dynamic_axes=axes, dynamo=False)
            graph = onnx.load(scratch, "protobuf")
            onnx.helper.set_model_props(graph, {"advtools": json.dumps(model.spec.to_json()), "maps": str(scored.maps)})
            whole = graph.SerializeToString() if scored.maps else b""
            del graph.graph.output[len(graph.graph.output) - scored.maps :]
            onnx.save(graph, scratch, "protobuf")
            session = Session(scratch, "cpu")
            for canvas in canvases:
                compare(model.predictor().graph, session.scored, canvas)
            if whole:
                write_bytes(with_maps(path), whole)
            if whole and model.small:
                _export_body(model, scored.maps, path)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # the exporter and the runtime have many kinds
        raise AdvtoolsError(f"no faithful ONNX export of this model ({reason(error)}); use --backend torch") from error


def _export_body(model: Detector, surrounded: int, path: Path) -> None:
    """At a fixed size, so that ONNX Runtime can fold away all arithmetic on shapes. It also reorders the layers."""
    traced = io.BytesIO()
    torch.onnx.export(_Body(model).eval(), (torch.zeros(1, 3, 128, 128),), traced, dynamo=False)  # type: ignore[arg-type]
    order = {node.name: place for place, node in enumerate(onnx.load_from_string(traced.getvalue()).graph.node)}
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = f"{folder}/folded.onnx"
        ort.InferenceSession(traced.getvalue(), options, ["CPUExecutionProvider"])
        network = onnx.load(options.optimized_model_filepath)
    if any(node.name not in order for node in network.graph.node):  # it has rewritten layers, such as attention's
        return
    network.graph.node.sort(key=lambda node: order[node.name])
    onnx.helper.set_model_props(network, {"surrounded": str(surrounded)})
    write_bytes(of_body(path), network.SerializeToString())


def compare(expected: Graph, actual: Graph, canvas: np.ndarray) -> None:
    """Raise unless the best candidates of one graph are the other's too."""
    for conf in (0.1, 0.01, 0.0):
        boxes, scores, classes, *parts = expected(canvas, conf)
        if len(scores):
            break
    other_boxes, other_scores, other_classes, *other_parts = actual(canvas, conf * 0.9)
    best = np.argsort(-scores)[:5]
    close = (iou(boxes[best], other_boxes) > 0.98) | (np.abs(boxes[best, None] - other_boxes).max(-1) < 0.5)
    same = close & (classes[best, None] == other_classes) & (np.abs(scores[best, None] - other_scores) < 2e-3)
    if not same.any(1).all() or abs(scores.max(initial=0) - other_scores.max(initial=0)) > 2e-3:
        raise ValueError("its boxes or scores differ from torch's")
    if len(parts) == 2 and not np.allclose(parts[1], other_parts[1], atol=1e-2 * np.abs(parts[1]).max()):
        raise ValueError("its mask prototypes differ from torch's")
