import pytest

from bittrue import InputError
from bittrue.options import explanations, options
from bittrue.pipeline.config import Config, groups, read_recipe


def test_every_setting_has_one_home_and_an_explanation():
    names = [option.name for kind in groups().values() for option in options(kind)]
    assert len(names) == len(set(names))
    for kind in groups().values():
        assert explanations(kind).keys() == {option.field for option in options(kind)}


def test_yaml_as_people_write_it(tmp_path):
    text = (
        "LR: 1e-4\r\nweight-decay: '0.1'\r\n\r\nmean: 0.5\r\nnesterov: yes\r\ndevices: [0, 1]\r\n"
    )
    (tmp_path / "recipe.yaml").write_text(text, encoding="utf-8-sig")
    config = Config.of({"data": "photos", **read_recipe(str(tmp_path / "recipe.yaml"))})
    assert (config.training.lr, config.training.wd, config.training.nesterov) == (1e-4, 0.1, True)
    assert config.model.mean == (0.5,) and config.hardware.device_choice() == [0, 1]


def test_config_survives_its_file(tmp_path):
    given = {"data": "synthetic", "layer_bits": ["fc*=w4a8"], "std": "1,2,3", "pretrained": "none"}
    config = Config.of(given)
    (tmp_path / "config.yaml").write_text(config.to_yaml())
    assert Config.of(read_recipe(str(tmp_path / "config.yaml"))) == config
    assert config.quantization.layer_bits == {"fc*": "w4a8"} and config.model.pretrained == "none"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epocs: 1", "Did you mean epochs"),
        ("epochs: 1.5", "whole number"),
        ("optimizer: adamm", "Did you mean adam"),
        ("layer_bits: w4", "KEY=VALUE"),
        ("lr: 1\nepochs: 1\nlr: 2", "lr twice, on lines 1 and 3"),
        ("wd: 1\nWeight-Decay: 2", "wd twice"),
        ("layer_bits: {fc: w4a4, fc: w8a8}", "fc twice"),
        ("start_epoch: 90\nepochs: 1", "--start-epoch 0"),
        ("version: 2", "version"),
        ("- epochs", "must hold lines"),
        ("epochs: [", "not valid YAML"),
    ],
)
def test_mistakes_in_a_recipe(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        Config.of({"data": "photos", **read_recipe(str(tmp_path / "recipe.yaml"))})


def test_a_recipe_in_another_encoding_is_named(tmp_path):
    (tmp_path / "recipe.yaml").write_text("data: café", encoding="cp1252")
    with pytest.raises(InputError, match="UTF-8"):
        read_recipe(str(tmp_path / "recipe.yaml"))
