import json

import numpy as np
import pytest
import torch
from fit_clothes_head import read_ccp
from safetensors.torch import save_file

from advtools.errors import InputError
from advtools.fashion import head, parsers
from advtools.fashion.naturalness import STYLE_EVERY, Naturalness
from advtools.fashion.style import StyleNet, grams
from advtools.files import images
from advtools.models.session import Session

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def parse():
    return parsers.load_parser(None, CPU)


def test_the_default_parser_marks_clothes_and_spares_faces(parse):
    mask, person = parse(images.decode(images.sample_photos()[1].read_bytes()))
    assert person and mask[520:640, 280:480].mean() > 0.8 and mask[400:600, 820:900].mean() > 0.8
    assert not mask[260:380, 520:600].any() and not mask[110:220, 950:1020].any()
    assert head.WEIGHTS.stat().st_size < 1_500_000


def test_a_photo_without_people_has_no_clothes(parse, bus):
    mask, person = parse(bus[:220])
    assert not mask.any() and not person


@pytest.mark.parametrize("count", [16, pytest.param(80, marks=pytest.mark.slow)])
def test_the_default_parser_on_ccp(assets, parse, count):
    pairs = [(parse(image)[0], labels == head.CLOTHES) for image, labels in read_ccp(assets / "data/ccp/test")[:count]]
    assert (
        sum((found & true).sum() for found, true in pairs) / sum((found | true).sum() for found, true in pairs) >= 0.9
    )


def test_schp_gets_bgr_and_its_fused_map_is_read(tmp_path):
    class Fake(torch.nn.Conv2d):
        def forward(self, x):
            fused = super().forward(x)
            return -fused, fused, fused[:, :2]

    net = Fake(3, 20, 1, stride=4, bias=False)
    net.weight.data.zero_()
    net.weight.data[5, 0] = net.weight.data[13, 2] = 1  # blue is upper clothes, red is a face
    net.weight.data[0] = -0.1
    torch.onnx.export(net, (torch.zeros(1, 3, 473, 473),), tmp_path / "schp.onnx", dynamo=False)
    photo = np.zeros((200, 100, 3), np.uint8)
    photo[:80, :, 0] = photo[80:, :, 2] = 255
    mask = parsers.schp(Session(tmp_path / "schp.onnx"))(photo)
    assert mask[85:-3, 3:-3].all() and not mask[:75].any()


@pytest.mark.parametrize("label", ["Upper-clothes", "laptop"])
def test_a_hugging_face_segmenter(tmp_path, bus, label):
    import transformers

    net = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(id2label={0: "Hair", 1: label}))
    net.decode_head.classifier.bias.data = torch.tensor([0.0, 9])
    net.save_pretrained(tmp_path)
    transformers.SegformerImageProcessor(size={"height": 64, "width": 64}).save_pretrained(tmp_path)
    if label == "laptop":
        with pytest.raises(InputError, match="no clothing labels"):
            parsers.load_parser(str(tmp_path), CPU)
    else:
        assert parsers.load_parser(str(tmp_path), CPU)(bus)[0][500:800, 100:200].all()


def test_vgg19_gives_the_papers_layers(tmp_path):
    import timm

    net = timm.create_model("vgg19", num_classes=0).eval()
    config = {"architecture": "vgg19", "num_classes": 0, "pretrained_cfg": {"mean": [0.0] * 3, "std": [1.0] * 3}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(net.state_dict(), tmp_path / "model.safetensors")
    image = torch.rand(1, 3, 32, 32)
    maps, content = StyleNet(str(tmp_path), "paper", CPU)(image)
    assert [tuple(level.shape[1:3]) for level in maps] == [(64, 32), (128, 16), (256, 8), (512, 4), (512, 2)]
    convs = [i for i, layer in enumerate(net.features) if isinstance(layer, torch.nn.Conv2d)]
    torch.testing.assert_close(content, net.features[: convs[9] + 2](image))  # conv4_2 is the tenth


def test_a_gram_matrix_and_its_gradient_are_those_of_a_masked_mean():
    draw = torch.Generator().manual_seed(0)
    values, mask, lopsided = (torch.rand(size, generator=draw) for size in ((2, 3, 4, 5), (2, 1, 4, 5), (2, 3, 3)))
    values.requires_grad_()
    ours, plain = grams([values], mask)[0], torch.einsum("bihw,bjhw->bij", values * mask, values)
    plain = plain / mask.sum((1, 2, 3))[:, None, None]
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(own, values, lopsided)[0] for own in (ours, plain)))


@pytest.mark.parametrize("paper", [False, True])
@pytest.mark.parametrize("term", ["style", "content"])
def test_the_tuned_style_network_rests_but_weighs_the_same(term, paper):
    clean, fabric, changed = torch.rand(3, 1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    weights = {"ssim": 0, "tv": 0, "style": 0, "content": 0, term: 1}
    natural = Naturalness(lambda x: ([x], x), clean, torch.ones(1, 1, 8, 8), fabric, weights, 1, paper)
    own, other = (grams([x])[0] for x in (changed, fabric)) if term == "style" else (changed, clean)
    plain = (own - other).square().mean() / (9 if paper else other.square().mean())
    losses = torch.cat([natural(changed, step) for step in range(STYLE_EVERY)])
    assert losses.mean().item() == pytest.approx(plain.item(), rel=1e-4)
    assert losses.count_nonzero() == (STYLE_EVERY if paper else 1)
