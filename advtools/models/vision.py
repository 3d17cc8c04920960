"""torchvision's Faster R-CNN, Mask R-CNN, RetinaNet, FCOS and SSD, from state dicts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torchvision
from torch import Tensor
from torchvision.models import detection
from torchvision.ops import FrozenBatchNorm2d, box_iou, clip_boxes_to_image, nms

from advtools.errors import InputError
from advtools.models.contract import Candidates, Detector, against_the_rest, pick
from advtools.models.fuse import fuse_norms
from advtools.models.spec import Resize, Spec

PROPOSALS = 128  # attacked in each pass; scoring uses the model's own number
COCO_91 = tuple(detection.FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"])


def _architecture(state: Mapping[str, Tensor]) -> tuple[str, int]:
    """The builder that made a state dict, and its number of classes."""

    def has(part: str) -> bool:
        return any(part in key for key in state)

    if has("roi_heads."):
        name = "maskrcnn" if has("mask_head") else "fasterrcnn"
        body = "resnet50_fpn" if has("body.layer1") else "mobilenet_v3_large_fpn"
        return f"{name}_{body}" + "_v2" * has("box_head.0."), len(state["roi_heads.box_predictor.cls_score.bias"])
    if has("bbox_ctrness"):
        return "fcos_resnet50_fpn", len(state["head.classification_head.cls_logits.bias"])
    if has("cls_logits"):
        name = "retinanet_resnet50_fpn" + "_v2" * has("classification_head.conv.0.1.")
        return name, len(state["head.classification_head.cls_logits.bias"]) // 9
    if has("scale_weight"):
        return "ssd300_vgg16", len(state["head.classification_head.module_list.0.bias"]) // 4
    return "ssdlite320_mobilenet_v3_large", len(state["head.classification_head.module_list.0.1.bias"]) // 6


def from_state(state: Mapping[str, Tensor], stem: str, names: Sequence[str] | None) -> Detector:
    architecture, count = _architecture(state)
    if architecture == "fasterrcnn_mobilenet_v3_large_fpn" and "_320" in stem:  # same weights' shapes, smaller input
        architecture = "fasterrcnn_mobilenet_v3_large_320_fpn"
    net = torchvision.models.get_model(architecture, weights=None, weights_backbone=None, num_classes=count)
    net.load_state_dict(state)
    if architecture in ("fasterrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn", "retinanet_resnet50_fpn"):
        frozen = not any(key.endswith("num_batches_tracked") for key in state)
        for module in net.modules():
            # torchvision runs its first COCO weights with frozen norms whose epsilon is zero.
            if frozen and count == len(COCO_91) and isinstance(module, torch.nn.BatchNorm2d | FrozenBatchNorm2d):
                module.eps = 0.0
    if names is None:
        names = COCO_91 if count == len(COCO_91) else ["__background__", *(f"class {i}" for i in range(1, count))]
    elif len(names) == count - 1:
        names = ["__background__", *names]
    if len(names) != count:
        raise InputError(f"{stem}.names lists {len(names)} classes, but the model has {count - 1} and a background")
    return adapt(net, names)


def adapt(net: Any, names: Sequence[str]) -> Detector:
    """Wrap a torchvision detection model, which is changed in place. `names` starts with the background."""
    return (TwoStage if hasattr(net, "roi_heads") else OneStage)(net, tuple(names))


class _Torchvision(Detector):
    def __init__(self, net: Any, names: tuple[str, ...]) -> None:
        super().__init__()
        self.net: Any = net.eval()
        fuse_norms(net.backbone)
        transform = net.transform
        if transform.fixed_size:
            resize = Resize("stretch", transform.fixed_size[1], transform.fixed_size[0], method="float")
        else:
            resize = Resize("shortest", transform.min_size[-1], transform.max_size, method="float")
        # The canvas is resized already, and masks are pasted on the photo later.
        transform.resize = lambda image, target=None: (image, target)
        transform.postprocess = lambda results, *sizes: results
        masks = getattr(getattr(net, "roi_heads", None), "mask_head", None) is not None
        self.spec = Spec("torchvision", names, resize, multi_label=True, masks="boxed" if masks else None)
        self.local = not transform.fixed_size
        pyramid = [
            f"backbone.fpn.layer_blocks.{i}"
            for i in range(len(getattr(net.backbone, "fpn", []) and net.backbone.fpn.layer_blocks))
        ]
        self.layers = tuple(pyramid[-3:] or ["backbone.features", "backbone.extra.0"])
        if "backbone.features.1.0" in self.named_layers() and not hasattr(net.backbone, "scale_weight"):
            self.layers = ("backbone.features.0", "backbone.features.1")  # SSDlite calls its blocks one by one

    def named_layers(self) -> dict[str, torch.nn.Module]:
        return {name: module for name, module in self.net.named_modules() if name}

    def select(self, canvas: Tensor, conf: Tensor) -> tuple[Tensor, ...]:
        found = self.net([canvas[0]])[0]
        rows = torch.nonzero(found["scores"] > conf)[:, 0]
        outputs = (found["boxes"][rows], found["scores"][rows], found["labels"][rows])
        return (*outputs, found["masks"][rows][:, 0]) if self.spec.masks else outputs

    def select_all(self, canvases: Tensor, conf: Tensor) -> list[list[np.ndarray]]:
        return [[part.cpu().numpy() for part in self.select(canvas[None], conf)[:3]] for canvas in canvases]

    def _features(self, canvas: Tensor) -> tuple[Any, dict[str, Tensor]]:
        images, _ = self.net.transform(list(canvas))
        return images, self.net.backbone(images.tensors.contiguous(memory_format=torch.channels_last))

    @staticmethod
    def _decode(coder: Any, offsets: Tensor, anchors: Sequence[Tensor]) -> Tensor:
        decode = getattr(coder, "decode_single", coder.decode)
        return torch.stack([decode(own.float(), base.float()) for own, base in zip(offsets, anchors)])


class OneStage(_Torchvision):
    def forward(self, canvas: Tensor, near: Tensor | None = None) -> Candidates:
        images, features = self._features(canvas)
        levels = list(features.values())
        outputs = self.net.head(levels)
        anchors = self.net.anchor_generator(
            images, [level.new_empty(0, 0, *level.shape[2:], dtype=torch.float) for level in levels]
        )
        boxes, logits = (
            self._decode(self.net.box_coder, outputs["bbox_regression"], anchors),
            outputs["cls_logits"].float(),
        )
        if "bbox_ctrness" in outputs:  # FCOS scores the geometric mean of class and centre-ness
            log_p = (
                torch.nn.functional.logsigmoid(logits) + torch.nn.functional.logsigmoid(outputs["bbox_ctrness"].float())
            ) / 2
            logits = log_p - torch.log(1e-7 - torch.expm1(log_p))
        elif isinstance(self.net, detection.ssd.SSD):
            logits = _without_background(logits)
        return Candidates(boxes, logits)


class TwoStage(_Torchvision):
    def forward(self, canvas: Tensor, near: Tensor | None = None) -> Candidates:
        images, features = self._features(canvas)
        rpn, heads, levels = self.net.rpn, self.net.roi_heads, list(features.values())
        scores, offsets = detection.rpn.concat_box_prediction_layers(*rpn.head(levels))
        scores, offsets = scores.float().view(len(canvas), -1), offsets.view(len(canvas), -1, 4)
        anchors = rpn.anchor_generator(
            images, [level.new_empty(0, 0, *level.shape[2:], dtype=torch.float) for level in levels]
        )
        proposals = clip_boxes_to_image(self._decode(rpn.box_coder, offsets, anchors), canvas.shape[2:])
        wanted = [None] * len(canvas) if near is None else near.expand(len(canvas), 4)
        rows = torch.stack([_choose(*own) for own in zip(proposals.detach(), scores.detach(), wanted)])
        proposals = pick(proposals, rows)

        features = {name: level.float() for name, level in features.items()}
        pooled = heads.box_roi_pool(features, list(proposals.detach()), images.image_sizes)
        logits, offsets = (part.unflatten(0, rows.shape) for part in heads.box_predictor(heads.box_head(pooled)))
        logits = _without_background(logits)
        best = logits.argmax(-1)
        offsets = offsets.unflatten(2, (-1, 4)).take_along_dim(best[..., None, None], 2)[:, :, 0]
        boxes = self._decode(heads.box_coder, offsets, list(proposals))

        def masks(chosen: Tensor) -> Tensor:
            pooled = heads.mask_roi_pool(features, list(pick(boxes, chosen).detach()), images.image_sizes)
            every = heads.mask_predictor(heads.mask_head(pooled)).unflatten(0, chosen.shape)
            return every.take_along_dim(pick(best, chosen)[..., None, None, None], 2)[:, :, 0].float()

        return Candidates(boxes, logits, proposal=pick(scores, rows), masks=masks if self.spec.masks else None)


def _choose(proposals: Tensor, scores: Tensor, near: Tensor | None) -> Tensor:
    """The likeliest distinct proposals; and those at `near`, however unlikely, so that an attack can raise them."""
    top = scores.topk(min(2000, len(scores))).indices
    rows = torch.cat([top[nms(proposals[top], scores[top], 0.7)], top])[:PROPOSALS]
    if near is None:
        return rows
    fit = 10 * box_iou(proposals, near[None])[:, 0].clamp(1e-6, 0.8).log() + scores.clamp(max=0)
    return torch.cat([rows, fit.topk(16).indices])


def _without_background(logits: Tensor) -> Tensor:
    logits = against_the_rest(logits)
    return torch.cat([torch.full_like(logits[..., :1], -30), logits[..., 1:]], -1)
