import pytest
import torch
from nets import Net, Residual, calibrated, conv_bn, exported, images, train_steps
from torch import nn

import bittrue
from bittrue.graph.placement import grid_owner


def bits_read(q, name):
    layers = q.named_layers()
    quantizers = [grid_owner(layers, each).quantizer for each in layers[name].inputs]
    return [each and each.format.bits for each in quantizers]


def weight_bits(q):
    quantizers = (layer.weight_quantizer for layer in q.weighted_layers())
    return [each and each.format.bits for each in quantizers]


def test_low_bits_spare_the_ends_and_the_residual_sums():
    q = bittrue.prepare(Residual(), images(), bits="w4a4")
    assert weight_bits(q) == [8, 4, 4, 4, 4, 4, 8]
    assert [bits_read(q, layer.name)[0] for layer in q.weighted_layers()] == [8, 4, 4, 4, 4, 4, 8]
    assert bits_read(q, "add") == bits_read(q, "add_2") == [8, 8]
    assert q.layers[-1].quantizer is None


@pytest.mark.parametrize(("bits", "inner"), [("w4", 4), ("binary", 1), ("shift2", 3)])
def test_weights_only_leaves_the_ends_in_float(bits, inner):
    q = bittrue.prepare(Residual(), images(), bits=bits)
    assert weight_bits(q) == [None, *[inner] * 5, None] and q.activation_bits is None


def test_tensorrt_quantizes_only_the_shortcut_and_has_no_zero_points():
    q = calibrated(Residual(), target="tensorrt")
    assert bits_read(q, "add") == [None, 8] and bits_read(q, "add_2") == [8, None]
    assert all(not each.grid().zero_point.any() for each in q.quantizers())


def test_patterns_override_layers(tmp_path):
    q = calibrated(Residual(), layer_bits={"a": "float", "dep*": "w4a8", "project.0": "w16a16"})
    assert weight_bits(q) == [8, None, 8, 8, 4, 16, 8]
    assert {"a.0 (conv)", "project.0 (conv)"} <= set(q.float_operators())
    assert bittrue.verify(q, exported(q, tmp_path), [images()]).ok


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer_bits": {"depthwsie.0": "float"}}, "Did you mean depthwise.0"),
        ({"target": "onnxruntme"}, "Did you mean onnxruntime"),
        ({"target": "tensorrt", "bits": "w4a4"}, "tensorrt cannot run w4a4"),
        ({"bits": "w0a8"}, "from 1 to 16"),
        ({"bits": "w1a1"}, "its activations have 2, 3"),
        ({"bits": "int8"}, "Unknown bits"),
        ({"bn_fold": "lvie"}, "Did you mean live"),
        ({"bn_flod": "live"}, "Did you mean bn_fold"),
        ({"classes": ["one", "two"]}, "2 class names for 5 outputs"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(bittrue.InputError, match=message):
        bittrue.prepare(Residual(), images(), **options)


@pytest.mark.parametrize("join", [torch.cat, torch.concat, torch.concatenate])
@pytest.mark.parametrize("shared", [False, True])
def test_concatenation_shares_one_range_where_the_target_says(join, shared, tmp_path):
    def forward(net, x):
        inner = join((net.small(x).relu(), net.large(x)), 1)
        return join((inner, net.left(x) + net.right(x)), 1)

    convs = {name: nn.Conv2d(3, 2, 1) for name in ("small", "large", "left", "right")}
    convs["large"].weight.data *= 50
    target = tmp_path / "mine.yaml"
    target.write_text(
        "runtime: onnxruntime\nweights: {signed: false}\nclip_codes: true\n"
        f"quantized_operators: [add, concat]\nshared_concat: {shared}\n"
    )
    q = calibrated(Net(forward, **convs), target=target)
    train_steps(q)
    bittrue.save(q, tmp_path / "q.safetensors")
    q = bittrue.load(tmp_path / "q.safetensors")
    layers = q.named_layers()
    joined = {layers[name].quantizer for name in ("small", "large", "add", "concat", "concat_2")}
    assert len(joined) == (1 if shared else 5)
    assert joined.isdisjoint((layers["left"].quantizer, layers["right"].quantizer))
    result = bittrue.verify(q, exported(q, tmp_path), [images(seed=1)])
    assert result.ok and result.differing_logits == result.float_ops == 0


def test_a_prepared_model_can_be_prepared_again():
    low = calibrated(model := Residual(), bits="w4a4")
    again, direct = calibrated(low), calibrated(model)
    assert torch.equal(again(images()), direct(images()))


def test_operators_without_a_kernel_are_substituted_and_compute_the_same():
    parts = [conv_bn(3, 4), nn.SiLU(), conv_bn(4, 4)[1], nn.ReLU(), nn.Conv2d(4, 4, 1)]
    model = nn.Sequential(*parts, nn.Hardswish(), nn.Conv2d(4, 2, 1)).eval()
    q = bittrue.prepare(model, images(), "qnn")
    kinds = ["conv", "sigmoid", "mul", "depthwise", "conv", "hardsigmoid", "mul", "conv"]
    assert [layer.kind for layer in q.layers[1:]] == kinds
    torch.testing.assert_close(q.float_copy()(images()), model(images()))
    bittrue.calibrate(q, [images()])
    train_steps(q)
    assert q.named_layers()["1.gate"].quantizer.grid().scale == 1 / 256
