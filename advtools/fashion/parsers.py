"""Clothes parsers: each turns a photo into a mask of upper clothes, dress, coat, trousers, skirt and jumpsuit."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from advtools.errors import InputError
from advtools.fashion import head
from advtools.files.disk import digest, file_digest
from advtools.models import hub
from advtools.models.load import has_bfloat16
from advtools.models.session import Session

type Parse = Callable[[np.ndarray], np.ndarray]  # RGB bytes to a mask of the same size
SIDE = 644  # long side of the first look
ZOOM = 252  # long side of the second look at a small person
MOST_ZOOMS = 8
WORKING_SIDE = 1288  # larger photos are parsed at this size
_GARMENT = re.compile(
    r"\b(upper|lower)? ?(clothes|clothing)\b|\b(dress|coat|jacket|pants|trousers|jeans|shorts|skirt|jumpsuit|shirt"
    r"|blouse|top|sweater|sweatshirt|cardigan|vest|hoodie|blazer|suit|cape|sleeve|apparel|upperclothes)(e?s)?\b"
)
# SCHP's garment labels, by its number of classes: LIP, then ATR.
_SCHP = {20: [5, 6, 7, 9, 10, 12], 18: [4, 5, 6, 7]}


def _resized(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    shrinking = shape[0] < array.shape[0]
    return cv2.resize(array, (shape[1], shape[0]), interpolation=cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR)


def _regions(person: np.ndarray) -> Iterator[tuple[slice, slice]]:
    """A box with some room around each patch of `person`, largest first."""
    stats = cv2.connectedComponentsWithStats(person.astype(np.uint8))[2][1:]
    for left, top, width, height, size in stats[np.argsort(-stats[:, 4])]:
        room = max(width, height) // 4 + 14
        if size >= 40:
            yield slice(max(0, top - room), top + height + room), slice(max(0, left - room), left + width + room)


class Parser:
    """The default parser. It also finds the people for `parse`, another parser that expects one person a picture."""

    def __init__(self, device: torch.device, parse: Parse | None = None, sha256: str = "") -> None:
        folder = hub.snapshot(head.BACKBONE)
        self.device, self.parse = device, parse
        self.sha256 = digest([hub.folder_digest(folder), file_digest(head.WEIGHTS), sha256])
        self.backbone = hub.pretrained("AutoModel", folder, attn_implementation="sdpa").to(device)
        self.head = head.Head().eval().to(device)
        self.head.load_state_dict(load_file(head.WEIGHTS))

    @torch.no_grad()
    def _look(self, pixels: np.ndarray, side: int) -> np.ndarray:
        """[H, W, 2]: the chance that a pixel is part of a person, and that it is clothes."""
        shape = [max(2, round(s * side / max(pixels.shape[:2]) / head.PATCH)) * head.PATCH for s in pixels.shape[:2]]
        image = torch.tensor(_resized(pixels, shape), device=self.device).permute(2, 0, 1)[None] / 255
        with torch.autocast(self.device.type, torch.bfloat16, enabled=has_bfloat16(self.device)):
            chances = self.head(head.tokens(self.backbone, image), image).float().softmax(1)[0]
        pair = torch.stack([1 - chances[head.BACKGROUND], chances[head.CLOTHES]], -1)
        return _resized(pair.cpu().numpy(), pixels.shape)

    def __call__(self, photo: np.ndarray) -> tuple[np.ndarray, bool]:
        """The clothes mask, and whether there is a person at all."""
        scale = min(1, WORKING_SIDE / max(photo.shape[:2]))
        pixels = _resized(photo, [max(1, round(side * scale)) for side in photo.shape[:2]])
        long = max(pixels.shape[:2])
        chances = self._look(pixels, SIDE)
        # A far person shows only faintly at first, so even a faint patch gets a closer look.
        faint = (box for least in (0.4, 0.06) for box in _regions(chances[..., 0] > least))
        small: list[tuple[slice, slice]] = []
        covered = np.zeros(pixels.shape[:2], bool)
        for box in faint:
            if max(pixels[box].shape[:2]) < long * 0.4 and covered[box].mean() < 0.5:
                small.append(box)
                covered[box] = True
        for box in small[:MOST_ZOOMS]:
            chances[box] = 0.25 * chances[box] + 0.75 * self._look(pixels[box], ZOOM)
        person, clothes = chances[..., 0] > 0.5, chances[..., 1]
        if self.parse:
            clothes = np.zeros_like(clothes)
            for box in _regions(person):
                own, parsed = clothes[box], self.parse(pixels[box])
                np.maximum(own, parsed, out=own)
        return _resized(np.ascontiguousarray(clothes), photo.shape) > 0.5, bool(person.sum() >= 40)


def schp(session: Session) -> Parse:
    """SCHP (Li et al., 2019), the paper's parser, from an ONNX export trained on LIP or ATR."""
    declared = session.inputs[0].shape[-1]
    side = declared if isinstance(declared, int) else 473
    names = [output.name for output in session.outputs]
    # The fused map is called `logits`, or follows the plain parsing map.
    maps = [
        i
        for i, out in enumerate(session(np.zeros((1, 3, side, side), np.float32)))
        if out.ndim == 4 and out.shape[1] in _SCHP
    ]
    if not maps:
        raise InputError("that ONNX parser has no output with SCHP's 20 LIP or 18 ATR classes")
    fused = names.index("logits") if "logits" in names else maps[-1]

    def parse(pixels: np.ndarray) -> np.ndarray:
        height, width = (max(1, round(s * side / max(pixels.shape[:2]))) for s in pixels.shape[:2])
        place = np.s_[(side - height) // 2 : (side + height) // 2, (side - width) // 2 : (side + width) // 2]
        square = np.zeros((side, side, 3), np.float32)
        square[place] = _resized(pixels, (height, width))[..., ::-1] / 255
        scaled = (square - [0.406, 0.456, 0.485]) / [0.225, 0.224, 0.229]
        logits = torch.from_numpy(session(scaled.transpose(2, 0, 1)[None].astype(np.float32, order="C"))[fused])
        labels = F.interpolate(logits, (side, side), mode="bilinear", align_corners=True)[0].argmax(0).numpy()
        return _resized(np.isin(labels[place], _SCHP[logits.shape[1]]).astype(np.float32), pixels.shape) > 0.5

    return parse


class Segmenter:
    """Any Hugging Face semantic or universal segmentation model."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        universal = hasattr(hub.pretrained("AutoConfig", folder), "mask_feature_size")
        self.net: Any = hub.pretrained(
            f"AutoModelFor{'Universal' if universal else 'Semantic'}Segmentation", folder, attn_implementation="eager"
        ).to(device)
        self.processor = hub.pretrained("AutoImageProcessor", folder)
        self.labels: dict[int, str] = self.net.config.id2label

    @torch.no_grad()
    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        inputs = self.processor(np.ascontiguousarray(pixels), return_tensors="pt", input_data_format="channels_last")
        outputs = self.net(**inputs.to(self.net.device))
        return (
            self.processor.post_process_semantic_segmentation(outputs, target_sizes=[pixels.shape[:2]])[0].cpu().numpy()
        )


def load_parser(name: str | None, device: torch.device) -> Parser:
    if name is None:
        return Parser(device)
    if name.lower().endswith(".onnx"):
        sha256 = file_digest(Path(name))
        return Parser(device, schp(Session(Path(name), str(device))), sha256)
    folder = hub.snapshot(name)
    segment = Segmenter(folder, device)
    garments = [i for i, label in segment.labels.items() if _GARMENT.search(re.sub(r"[_-]", " ", label.lower()))]
    if not garments:
        raise InputError(f"{name} has no clothing labels; it has: {', '.join(list(segment.labels.values())[:12])}")
    return Parser(device, lambda pixels: np.isin(segment(pixels), garments), hub.folder_digest(folder))
