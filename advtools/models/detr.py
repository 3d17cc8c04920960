"""Hugging Face set-prediction detectors: DETR, RT-DETR and YOLOS."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from advtools.errors import InputError
from advtools.models import backdrop
from advtools.models.contract import Candidates, Detector, against_the_rest, corners, normalised
from advtools.models.fuse import fuse_norms
from advtools.models.hub import pretrained
from advtools.models.spec import Resize, Spec


class Detr(Detector):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.kind = pretrained("AutoConfig", folder).model_type
        if self.kind not in ("detr", "rt_detr", "rt_detr_v2", "yolos"):
            raise InputError(f"{folder} holds a '{self.kind}' model; advtools takes DETR, RT-DETR and YOLOS")
        # Always named, since a model's own settings could name a kernel to download and run.
        attention = "eager" if self.kind.startswith("rt_detr") else "sdpa"
        self.net: Any = pretrained(
            "AutoModelForObjectDetection", folder, attn_implementation=attention, dtype=torch.float32
        )
        processor, config = pretrained("AutoImageProcessor", folder), self.net.config
        self.statistics = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0.0], [1.0])
        size = processor.size
        if size.get("height"):
            resize = Resize("stretch", size["height"], size["width"], method="antialias")
        else:
            multiple = 16 if self.kind == "yolos" else 1
            resize = Resize("shortest", size["shortest_edge"], size["longest_edge"], multiple, "antialias")
        self.softmax = not self.kind.startswith("rt_detr")
        names = tuple(config.id2label.get(i, "N/A") for i in range(config.num_labels))
        self.spec = Spec(
            self.kind, names, resize, multi_label=not self.softmax, most=getattr(config, "num_queries", 100)
        )
        if self.kind == "yolos":
            self.layers = (list(self._blocks())[config.num_hidden_layers * 2 // 3 - 1],)
        else:
            fuse_norms(self.net.model.backbone)
            backdrop.admit(self.net.model.backbone)
            self.layers = ("model.input_projection",) if self.softmax else self._pyramid()

    def _blocks(self) -> list[str]:
        return [name for name, module in self.net.named_modules() if type(module).__name__ == "YolosLayer"]

    def _pyramid(self) -> tuple[str, ...]:
        return tuple(f"model.decoder_input_proj.{i}" for i in range(len(self.net.config.decoder_in_channels)))

    def named_layers(self) -> dict[str, nn.Module]:
        return {name: module for name, module in self.net.named_modules() if name}

    def as_map(self, output: Any, canvas: Tensor) -> Tensor:
        if self.kind == "yolos" and isinstance(output, Tensor) and output.ndim == 3:
            rows, columns = (side // self.net.config.patch_size for side in canvas.shape[2:])
            return output[:, 1 : 1 + rows * columns].unflatten(1, (rows, columns)).permute(0, 3, 1, 2)
        return super().as_map(output, canvas)

    def from_map(self, features: Tensor, output: Tensor) -> Tensor:
        if output.ndim == 3:
            patches = features.flatten(2).transpose(1, 2)
            return torch.cat([output[:, :1], patches, output[:, 1 + patches.shape[1] :]], 1)
        return super().from_map(features, output)

    def forward(self, canvas: Tensor, near: Tensor | None = None) -> Candidates:
        outputs = self.net(pixel_values=normalised(canvas, *self.statistics))
        x0, y0, x1, y1 = corners(*outputs.pred_boxes.float().split(2, -1)).unbind(-1)
        height, width = canvas.shape[2:]
        logits = against_the_rest(outputs.logits)[..., :-1] if self.softmax else outputs.logits
        return Candidates(torch.stack([x0 * width, y0 * height, x1 * width, y1 * height], -1), logits)
