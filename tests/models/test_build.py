from urllib.error import URLError

import pytest
import torch
import torchvision

from bittrue.errors import InputError
from bittrue.models.build import build_model
from bittrue.models.imagenet import imagenet_names, imagenet_wordnet_ids
from bittrue.models.settings import ModelSettings
from bittrue.preprocessing import Preprocessing


def build(arch, seed=0, **settings):
    return build_model(ModelSettings(arch=arch, **settings), seed=seed)


def test_a_hub_model_brings_weights_and_preprocessing():
    model = build("timm/resnet18.a1_in1k")
    assert (model.trained, model.imagenet, model.outputs) == (True, True, 1000)
    assert model.preprocessing == Preprocessing(crop_pct=0.95, interpolation="bicubic")
    resized = build("timm/resnet18.a1_in1k", num_classes=5, image_size=64)
    assert (resized.new_head, resized.imagenet, resized.outputs) == (True, False, 5)
    assert torch.equal(resized.module.conv1.weight, model.module.conv1.weight)


def test_torchvision_brings_weights_or_one_clear_message(monkeypatch, capsys):
    weights = torchvision.models.mobilenet_v2().state_dict()

    def download(*_, **__):
        print("Downloading")
        return weights

    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", download)
    model = build("mobilenet_v2")
    assert model.trained
    assert torch.equal(model.module.classifier[1].weight, weights["classifier.1.weight"])
    assert model.preprocessing.crop_pct == 224 / 232
    assert build("mobilenet_v2.imagenet1k_v1").preprocessing == Preprocessing()
    assert capsys.readouterr().out == ""

    def offline(*_, **__):
        raise URLError("no route")

    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", offline)
    with pytest.raises(InputError, match=r"no route.*--pretrained none"):
        build("mobilenet_v2")
    assert not build("mobilenet_v2", pretrained="none", image_size=32).trained


def test_preprocessing_rules(networks):
    def preprocessing(**settings):
        return build(f"{networks}:tiny", **settings).preprocessing

    assert preprocessing() == Preprocessing()
    assert (preprocessing(image_size=64).crop_pct, preprocessing(image_size=65).crop_pct) == (
        1,
        0.875,
    )
    assert preprocessing(channel_order="bgr").mean == (0.406, 0.456, 0.485)
    own = {"mean": (0, 0, 0), "std": (1, 1, 1), "crop_pct": 0.9, "interpolation": "nearest"}
    assert preprocessing(image_size=32, **own) == Preprocessing(size=(32, 32), **own)


def test_timm_models_adapt_to_size_and_grey():
    model = build("timm/test_vit", pretrained="none", image_size=32, mean=(0.5,))
    assert model.module(torch.zeros(1, 1, 32, 32)).shape == (1, 1000)


def test_the_seed_alone_decides_the_weights(networks):
    state = torch.get_rng_state()
    weights = [build(f"{networks}:tiny", seed).module[0].weight for seed in (0, 0, 1)]
    assert torch.equal(weights[0], weights[1])
    assert not torch.equal(weights[0], weights[2])
    assert torch.equal(torch.get_rng_state(), state)


def test_whether_a_users_model_is_trained(networks):
    torch.save(build(f"{networks}:tiny").module.state_dict(), f"{networks}.pth")
    assert build(f"{networks}:loads_its_own").trained
    for name in ("tiny", "seeds_itself", "probes_itself"):
        assert not build(f"{networks}:{name}").trained
    for settings in ({"pretrained": "none"}, {"init": "xavier"}):
        with pytest.raises(InputError, match="--pretrained none"):
            build(f"{networks}:loads_its_own", **settings)


@pytest.mark.parametrize(("init", "fan"), [("fan-in", 64), ("fan-out", 128), ("xavier", 192)])
def test_initialisation(init, fan):
    model = build("resnet18", pretrained="none", init=init, image_size=32)
    weight = model.module.layer2[0].conv1.weight.detach()
    assert float(weight.var()) == pytest.approx(2 / (9 * fan), rel=0.03)


@pytest.mark.parametrize(
    ("arch", "settings", "message"),
    [
        ("resnet19", {}, "Did you mean resnet18"),
        ("timm/resnet18.a1_in1", {}, "Did you mean timm/resnet18.a1_in1k"),
        ("resnet18.v9", {}, "Unknown model"),
        ("gone.py:Net", {}, "no model file"),
        ("{}", {}, "which class or function"),
        ("{}:tinny", {}, "Did you mean tiny"),
        ("{}:fails", {}, r"networks.py, line \d+: KeyError: 'width'"),
        ("{}:not_a_model", {}, "not a torch.nn.Module"),
        ("{}:tiny", {"image_size": 2}, r"fails on images of shape \(2, 3, 2, 2\)"),
        ("{}:tiny", {"num_classes": 0}, "at least 1"),
    ],
)
def test_mistakes(networks, arch, settings, message):
    with pytest.raises(InputError, match=message):
        build(arch.format(networks), **settings)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("arch", "parameters"),
    [
        ("alexnet-bn", 61_110_184),
        ("resnext101-32x4d", 44_177_704),
        ("se-resnext101-32x4d", 48_955_416),
        ("googlenet", 13_004_888),
    ],
)
def test_the_papers_models(arch, parameters):
    module = build(arch, pretrained="none").module
    assert sum(parameter.numel() for parameter in module.parameters()) == parameters
    assert module.train()(torch.zeros(2, 3, 224, 224)).shape == (2, 1000)


def test_imagenet_classes():
    assert (imagenet_wordnet_ids()[1], imagenet_names()[1]) == ("n01443537", "goldfish")
    assert len(imagenet_wordnet_ids()) == len(imagenet_names()) == 1000
