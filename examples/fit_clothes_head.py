"""Fit the default clothes parser's head:  python examples/fit_clothes_head.py CCP_TRAIN COCO_YOLO_DIR

CCP (Yang, Luo and Lin, CVPR 2014) shows one large, well-lit person a photo, so its people are also
zoomed into, darkened, shrunk and pasted in crowds. COCO photos teach what is not a person: inside
their person outlines only "some part of a person" is asked for.
"""

import json
import random
import sys
from itertools import zip_longest
from pathlib import Path

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file
from transformers import AutoModel

from advtools.fashion import head
from advtools.files import photos
from advtools.files.labels import Labels
from advtools.models.detections import Detections, decode_mask, slices

GARMENTS = [
    *("blazer", "blouse", "bodysuit", "cape", "cardigan", "coat", "dress", "hoodie", "jacket", "jeans", "jumper"),
    *("leggings", "pants", "romper", "shirt", "shorts", "skirt", "suit", "sweater", "sweatshirt", "swimwear"),
    *("t-shirt", "top", "vest"),
]
HEIGHT, WIDTH, EPOCHS, BATCH = 448, 308, 6, 8
ANY_PERSON, UNKNOWN = 5, 6
type Sample = tuple[np.ndarray, np.ndarray]  # RGB bytes, label map


def read_ccp(folder: Path) -> list[Sample]:
    known = {"null": head.BACKGROUND, "skin": head.SKIN, "hair": head.HAIR} | dict.fromkeys(GARMENTS, head.CLOTHES)
    legend = json.loads((folder.parent / "legend.json").read_bytes())
    table = np.array([known.get(legend[str(i)], head.ACCESSORY) for i in range(len(legend))], np.uint8)
    return [
        (np.array(Image.open(p).convert("RGB")), table[np.array(Image.open(p.with_suffix(".png")))])
        for p in sorted(folder.glob("*.jpg"))
    ]


def read_coco(folder: Path) -> list[Sample]:
    truth, samples = Labels(folder), []
    for item, image in photos.readable(photos.collect([folder / "images"])):
        people = (truth.of(item.name, image.shape[:2], "person") or Detections()).named("person")
        labels = np.zeros(image.shape[:2], np.uint8)
        for box, mask in zip_longest(people.boxes.clip(0).astype(int), people.masks):
            labels[decode_mask(mask) if mask else slices(box)] = ANY_PERSON if mask else UNKNOWN
        samples.append((image, labels))
    return samples


def place(sample: Sample, scale: float, at: tuple[float, float], to: tuple[float, float], tilt: float) -> Sample:
    """Scale and turn a sample so that its point `at` lands on `to`; both are in fractions."""
    image, labels = sample
    if scale < 0.8:
        image = cv2.GaussianBlur(image, (0, 0), 0.35 / scale)
    centre = np.multiply(at, image.shape[1::-1])
    matrix = cv2.getRotationMatrix2D(centre.tolist(), tilt, scale)
    matrix[:, 2] += np.multiply(to, (WIDTH, HEIGHT)) - centre
    return (
        cv2.warpAffine(image, matrix, (WIDTH, HEIGHT), borderMode=cv2.BORDER_REPLICATE),
        cv2.warpAffine(labels, matrix, (WIDTH, HEIGHT), flags=cv2.INTER_NEAREST, borderValue=UNKNOWN),
    )


def scene(sample: Sample) -> Sample:
    scale = HEIGHT / sample[0].shape[0] * random.uniform(1, 1.6)
    return place(sample, scale, (random.uniform(0.25, 0.75), random.uniform(0.4, 0.6)), (0.5, 0.5), 0)


def close_up(sample: Sample) -> Sample:
    scale = 2 ** random.uniform(0.6, 2.5)
    at = (random.uniform(0.4, 0.6), random.choice([0.15, 0.2, 0.25, random.uniform(0.2, 0.7)]))
    return place(sample, scale, at, (0.5, 0.5), random.gauss(0, 15))


def crowd(people: list[Sample], background: Sample) -> Sample:
    image, labels = scene(background)
    for scale in sorted(2 ** random.uniform(-3.6, 0) for _ in range(random.randint(3, 10))):
        to = (random.random(), random.uniform(0.2, 0.95))
        person, parts = place(random.choice(people), scale, (0.5, 0.5), to, random.gauss(0, 20))
        inside = (parts != head.BACKGROUND) & (parts != UNKNOWN)
        image[inside], labels[inside] = person[inside], parts[inside]
    return image, labels


def degrade(sample: Sample) -> Sample:
    image, labels = sample
    tint = np.array([random.uniform(0.85, 1.1) for _ in range(3)]) * random.uniform(0.45, 1.1)
    pixels = (image / 255) ** random.uniform(0.8, 1.6) * tint
    if random.random() < 0.12:
        pixels[:] = pixels.mean(2, keepdims=True)
    encoded = cv2.imencode(".jpg", (pixels.clip(0, 1) * 255).astype(np.uint8), [1, random.randint(35, 95)])[1]
    return cv2.imdecode(encoded, cv2.IMREAD_COLOR), labels


def loss_of(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Cross-entropy against the set of classes that each label allows, plus the clothes' soft IoU."""
    allowed = torch.cat([torch.eye(5), torch.tensor([[0.0, 1, 1, 1, 1], [1, 1, 1, 1, 1]])])
    chances = logits.float().softmax(1).permute(0, 2, 3, 1)
    wrong = -((chances * allowed[labels.long()]).sum(-1) + 1e-7).log()
    clothes, true, vague = chances[..., head.CLOTHES], labels == head.CLOTHES, labels == ANY_PERSON
    found = clothes * (labels < ANY_PERSON) * ~vague.any((1, 2), keepdim=True)
    overlap = (found * true).sum() / (found + true - found * true).sum()
    # Left free inside COCO's outlines, the head calls clothes hair or skin. About half of a person is clothes.
    size = vague.sum((1, 2))
    bare = ((0.5 - (clothes * vague).sum((1, 2)) / (size + 1)).relu() * (size > 0)).mean()
    return (wrong * (1 + 2 * vague)).mean() + 0.5 * (1 - overlap) + 0.1 * bare


def main(ccp: Path, coco: Path) -> None:
    random.seed(0)
    torch.manual_seed(0)
    people, scenes = read_ccp(ccp), read_coco(coco)
    samples = [place(p, random.uniform(0.9, 1.3), (0.5, 0.5), (0.5, 0.5), 0) for p in people]
    people += [(image[:, ::-1].copy(), labels[:, ::-1].copy()) for image, labels in people]
    mirrored = people[len(samples) :]
    samples += [place(p, random.uniform(1.3, 1.7), (0.5, random.uniform(0.4, 0.6)), (0.5, 0.5), 0) for p in mirrored]
    samples += [degrade(close_up(p)) for p in random.sample(people, 400)]
    samples += [degrade(crowd(people, random.choice(scenes))) for _ in range(350)]
    samples += [scene(s) for s in scenes] + [scene(s) for s in scenes if (s[1] == ANY_PERSON).any()]
    images = torch.from_numpy(np.stack([s[0] for s in samples])).permute(0, 3, 1, 2)
    labels = torch.from_numpy(np.stack([s[1] for s in samples]))
    labels = F.interpolate(labels[:, None], (HEIGHT * 4 // 14, WIDTH * 4 // 14), mode="nearest-exact")[:, 0]

    backbone = AutoModel.from_pretrained(head.BACKBONE).eval()
    with torch.no_grad(), torch.autocast("cpu"):
        features = [head.tokens(backbone, image[None] / 255).bfloat16() for image in images]

    net = head.Head().to(memory_format=torch.channels_last)
    batches = [b for _ in range(EPOCHS) for b in torch.randperm(len(images)).split(BATCH)]
    optimiser = torch.optim.AdamW(net.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=len(batches), pct_start=0.1)
    for step, batch in enumerate(batches):
        with torch.autocast("cpu"):
            logits = net(torch.cat([features[i] for i in batch]), images[batch] / 255)
        loss = loss_of(logits, labels[batch])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}/{len(batches)}: loss {loss.item():.3f}", flush=True)
    save_file({k: v.half().contiguous() for k, v in net.state_dict().items()}, head.WEIGHTS)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
