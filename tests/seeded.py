"""Real architectures with seeded weights, for the families whose trained weights the tests cannot have."""

import zlib

import torch

from advtools.files import images
from advtools.models.spec import Resize


def by_name(state):
    """Weights that depend on each tensor's name alone, so that two implementations can be given the same."""
    seeded = {}
    for key, value in state.items():
        noise = torch.randn(value.shape, generator=torch.Generator().manual_seed(zlib.crc32(key.encode())))
        if value.ndim == 4:
            seeded[key] = noise / value[0].numel() ** 0.5
        elif value.is_floating_point():
            seeded[key] = noise * 0.1 + key.endswith(("weight", "running_var"))
    return seeded


def calibrated(net, backbone=None):
    """Give batch norms a photo's statistics; fresh ones let the signal die out or blow up."""
    for module in net.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.data.uniform_(0.2, 0.4)
    photo = Resize("letterbox", 320, 320, 32).canvas(images.decode(images.sample_photos()[0].read_bytes()))[0]
    batch = torch.from_numpy(photo).repeat(2, 1, 1, 1)
    with torch.no_grad():
        (backbone or net).train()(batch * 4 - 2 if backbone else batch)
    return net.eval()


def ultralytics_checkpoint(folder, name):
    from ultralytics.nn.tasks import DetectionModel, SegmentationModel

    torch.manual_seed(0)
    net = calibrated((SegmentationModel if "seg" in name else DetectionModel)(f"{name}.yaml", nc=3, verbose=False))
    for branch in net.model[-1].cv3:
        branch[-1].bias.data[:] = -1
    net.names = {0: "helmet", 1: "person", 2: "vest"}
    torch.save(
        {"model": net, "train_args": {"imgsz": 320, "task": "segment" if "seg" in name else "detect"}},
        folder / "best.pt",
    )
    return folder / "best.pt"
