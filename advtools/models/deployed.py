"""A user's own ONNX export of a YOLO model, scored as it is deployed."""

import ast

import numpy as np

from advtools.errors import InputError
from advtools.models.locate import ModelRef
from advtools.models.predictor import Predictor
from advtools.models.session import Session
from advtools.models.spec import Resize, Spec


def predictor(ref: ModelRef, session: Session) -> Predictor:
    """Reads classic rows (box, objectness, classes), Ultralytics columns (box, classes), or final detections."""
    try:
        facts = {key: ast.literal_eval(session.metadata.get(key, "None")) for key in ("names", "imgsz", "stride")}
        names = ref.names or tuple(str(facts["names"][i]) for i in range(len(facts["names"] or ())))
    except (ValueError, SyntaxError, KeyError, TypeError) as error:
        raise InputError(f"{ref.name} has malformed metadata") from error
    if not names:
        raise InputError(f"{ref.name} names no classes; list them, one a line, in a .names file beside it")
    shape, kind = session.inputs[0].shape, np.float16 if "float16" in session.inputs[0].type else np.float32
    if len(session.inputs) != 1 or len(shape) != 4 or shape[1] != 3 or "float" not in session.inputs[0].type:
        raise InputError(f"{ref.name} is no YOLO export: its input is not one float image [N, 3, H, W]")
    batch, fixed = shape[0] if isinstance(shape[0], int) else 1, all(isinstance(side, int) for side in shape[2:])
    height, width = shape[2:] if fixed else facts["imgsz"] or (640, 640)

    def run(canvas: np.ndarray) -> list[np.ndarray]:
        return [output[0].astype(np.float32) for output in session(canvas.astype(kind).repeat(batch, 0))]

    sample, *others = run(np.zeros((1, 3, height, width)))
    masks = len(others[0]) if len(others) == 1 and others[0].ndim == 3 else 0
    final = sample.ndim == 2 and sample.shape[1] == 6 + masks and len(sample) <= 1000
    classic = not final and sample.ndim == 2 and sample.shape[1] == 5 + len(names) + masks
    if not (final or classic or (sample.ndim == 2 and len(sample) == 4 + len(names) + masks)):
        raise InputError(f"{ref.name} is no YOLO export with {len(names)} classes: its output is {sample.shape}")

    def graph(canvas: np.ndarray, conf: float) -> list[np.ndarray]:
        rows, *prototypes = run(canvas)
        rows = rows if final or classic else rows.T
        if final:
            boxes, scores, classes = rows[:, :4], rows[:, 4], rows[:, 5].astype(int)
        else:
            each = rows[:, 4 + classic : 4 + classic + len(names)] * (rows[:, 4:5] if classic else 1)
            boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
            scores, classes = each.max(1), each.argmax(1)
        return [boxes, scores, classes, *([rows[:, -masks:], prototypes[0]] if masks else [])]

    resize = Resize("letterbox", height, width, 0 if fixed else facts["stride"] or 32)
    nms = None if final else 0.45 if classic else 0.7
    return Predictor(Spec("onnx", names, resize, nms, masks="prototypes" if masks else None), graph, session.provider)
