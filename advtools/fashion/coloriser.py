"""The user-guided colourisation network of Zhang et al. (SIGGRAPH 2017), named as in cAdv's `latest_net_G.pth`."""

from pathlib import Path

from torch import Tensor, nn

from advtools.errors import InputError, reason
from advtools.models.load import read_state

# Input channels, output channels, convolutions and dilation of blocks 1 to 7.
_ENCODER = [
    (4, 64, 2, 1),
    (64, 128, 2, 1),
    (128, 256, 3, 1),
    (256, 512, 3, 1),
    (512, 512, 3, 2),
    (512, 512, 3, 2),
    (512, 512, 3, 1),
]
# For blocks 8 to 10: input channels, output channels, and the block whose output joins in.
_DECODER = {8: (512, 256, 3), 9: (256, 128, 2), 10: (128, 128, 1)}


def _convs(inputs: int, outputs: int, count: int, dilation: int = 1) -> list[nn.Module]:
    convs = (nn.Conv2d(outputs if i else inputs, outputs, 3, padding=dilation, dilation=dilation) for i in range(count))
    return [layer for conv in convs for layer in (conv, nn.ReLU())]


class Coloriser(nn.ModuleDict):
    def __init__(self) -> None:
        super().__init__()
        for number, block in enumerate(_ENCODER, 1):
            self[f"model{number}"] = nn.Sequential(*_convs(*block), nn.BatchNorm2d(block[1]))
        for number, (inputs, outputs, skip) in _DECODER.items():
            self[f"model{number}up"] = nn.Sequential(nn.ConvTranspose2d(inputs, outputs, 4, 2, 1))
            self[f"model{skip}short{number}"] = nn.Sequential(nn.Conv2d(_ENCODER[skip - 1][1], outputs, 3, padding=1))
        self["model8"] = nn.Sequential(nn.ReLU(), *_convs(256, 256, 2), nn.BatchNorm2d(256))
        self["model9"] = nn.Sequential(nn.ReLU(), *_convs(128, 128, 1), nn.BatchNorm2d(128))
        self["model10"] = nn.Sequential(nn.ReLU(), nn.Conv2d(128, 128, 3, padding=1), nn.LeakyReLU(0.2))
        self["model_class"] = nn.Sequential(nn.Conv2d(256, 529, 1))
        self["model_out"] = nn.Sequential(nn.Conv2d(128, 2, 1), nn.Tanh())

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """From lightness, two hint channels and the hint mask to a and b over 110, and logits of 529 colour bins."""
        outputs: dict[int, Tensor] = {}
        for number in range(1, 11):
            if number in _DECODER:
                skip = _DECODER[number][2]
                x = self[f"model{number}up"](x) + self[f"model{skip}short{number}"](outputs[skip])
            outputs[number] = x = self[f"model{number}"](x[..., ::2, ::2] if number in (2, 3, 4) else x)
        return self["model_out"](x), self["model_class"](outputs[8])


def load_coloriser(path: Path) -> Coloriser:
    net = Coloriser()
    try:
        net.load_state_dict(read_state(path))
    except RuntimeError as error:
        raise InputError(f"{path} is not the SIGGRAPH 2017 colourisation checkpoint: {reason(error)}") from error
    return net.eval().requires_grad_(False)
