import copy

import pytest
import torch
import torch.nn.functional as F
from nets import Net, Residual, calibrated, conv_bn, exported, images, run_file, train_steps
from timm.layers import BatchNormAct2d, StdConv2d
from torch import nn

import bittrue


def assert_same_in_float(model, x):
    q = bittrue.prepare(model.eval(), x[:1])
    with torch.no_grad():
        torch.testing.assert_close(q.float_copy()(x), model(x.clone()), rtol=1e-4, atol=1e-5)
    return q


def test_the_model_is_untouched():
    model = Residual().train()
    before = copy.deepcopy(model.state_dict())
    q = bittrue.prepare(model, images(1), bits="w4a4")
    bittrue.calibrate(q, [images()])
    train_steps(q)
    assert all(module.training for module in model.modules())
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


def test_one_relu_called_twice_gets_two_ranges():
    def forward(net, x):
        return net.large(net.relu(net.up(x))) + net.small(net.relu(net.down(x)))

    convs = {name: nn.Conv2d(3, 3, 1, bias=False) for name in ("up", "down", "large", "small")}
    convs["up"].weight.data = convs["down"].weight.data * 100
    layers = calibrated(Net(forward, relu=nn.ReLU(), **convs)).named_layers()
    up, down = (layers[name].quantizer.grid().scale.item() for name in ("up", "down"))
    assert up / down == pytest.approx(100, rel=0.05)


def test_shared_weights_stay_tied_through_training_and_saving(tmp_path):
    net = Net(lambda net, x: net.twice(F.relu(net.twice(x))), twice=conv_bn(3, 3))
    bittrue.save(calibrated(net, bn_fold="live"), tmp_path / "q.safetensors")
    q = bittrue.load(tmp_path / "q.safetensors")
    train_steps(q)
    first, second = q.weighted_layers()
    assert first.weight is second.weight and first.norm is second.norm
    assert first.quantizer is not second.quantizer


def test_the_activation_inside_a_batch_norm_subclass_survives_folding():
    net = nn.Sequential(nn.Conv2d(3, 4, 3), BatchNormAct2d(4, act_layer=nn.ReLU6))
    (layer,) = assert_same_in_float(net, images() * 20).weighted_layers()
    assert layer.norm is not None and (layer.clip.low, layer.clip.high) == (0, 6)


def write_into_a_slice(net, x):
    y = net.conv(x)
    y[:, :2] += 1
    return net.drop(y).mean((2, 3))


def change_the_base_of_a_view(net, x):
    y = net.conv(x)
    view = y[:, 1:]
    y.relu_()
    return net.drop(view * 2).flatten(1)


def change_the_input(net, x):
    x -= 0.5
    return net.drop(net.conv(x))


def without_gradients(net, x):
    with torch.no_grad():
        x = x * 2
    return net.drop(net.conv(x))


@pytest.mark.parametrize(
    "forward", [write_into_a_slice, change_the_base_of_a_view, change_the_input, without_gradients]
)
def test_in_place_calls_keep_their_meaning(forward):
    q = assert_same_in_float(Net(forward, conv=conv_bn(3, 4), drop=nn.Dropout(0.3)), images())
    assert [layer.op.probability for layer in q.layers if layer.kind == "dropout"] == [0.3]
    assert q.weighted_layers()[0].norm is not None


def test_computed_weights_become_plain_ones():
    q = assert_same_in_float(nn.Sequential(StdConv2d(3, 4, 3), nn.ReLU()), images())
    assert q.float_operators() == []


def test_train_and_eval_match_the_original_through_repeated_switches():
    model = nn.Sequential(
        nn.BatchNorm2d(3, eps=1e-3, momentum=0.03),
        nn.Conv2d(3, 6, 3),
        nn.BatchNorm2d(6, eps=1e-3, momentum=0.03),
        nn.ReLU(),
        nn.Dropout2d(0.1),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(6 * 14 * 14, 5),
        nn.BatchNorm1d(5, momentum=None, affine=False),
    )
    q = bittrue.prepare(model, images(), bn_fold="live")
    q.quantizing = False
    for step in range(6):
        results = []
        for each in (model, q):
            torch.manual_seed(step)
            results.append(each.train(step % 2 == 0)(images(seed=step)))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def branches_on_values(net, x):
    if x.sum() > 0:
        x = x * 2
    return net.conv(x)


def fixes_the_batch(net, x):
    return net.conv(x).view(2, 4 * 14 * 14)


def test_a_model_that_cannot_be_captured_names_its_line():
    with pytest.raises(bittrue.InputError, match=r"(?s)values of a tensor.*if x.sum\(\) > 0:"):
        bittrue.prepare(Net(branches_on_values, conv=nn.Conv2d(3, 4, 3)), images())
    with pytest.raises(bittrue.InputError, match="one batch size"):
        bittrue.prepare(Net(fixes_the_batch, conv=nn.Conv2d(3, 4, 3)), images(2))


def test_other_operators_run_in_float_and_survive_saving_and_export(tmp_path):
    def forward(net, x):
        x = F.mish(net.first(x))
        tokens = (x + net.second(x)).flatten(2).transpose(1, 2)
        tokens = torch.cat((net.token.expand(x.shape[0], -1, -1), tokens), 1)
        return net.head(net.norm(tokens)).max(1).values

    parts = {"first": conv_bn(3, 4), "second": conv_bn(4, 4), "norm": nn.LayerNorm(4)}
    net = Net(forward, token=nn.Parameter(torch.randn(1, 1, 4)), head=nn.Linear(4, 5), **parts)
    assert_same_in_float(net, images())
    q = calibrated(net)
    train_steps(q)
    listed = ["mish (mish)", "concat (concat)", "norm (layer_norm)", "max (max)"]
    assert q.float_operators() == listed
    bittrue.save(q, tmp_path / "q.safetensors")
    path = exported(bittrue.load(tmp_path / "q.safetensors"), tmp_path)
    result = bittrue.verify(q, path, [images(3, seed=1)])
    assert result.ok and not result.bit_true and result.float_ops
    assert run_file(path, images(1)).shape == (1, 5)


def test_arithmetic_that_changes_nothing_leaves_no_float_operator(tmp_path):
    def forward(net, x):
        x = sum(branch(x) for branch in net.branches)
        x += 0
        return net.last(F.relu((x * 1.0 - 0) / 1))

    net = Net(forward, branches=nn.ModuleList([conv_bn(3, 4), conv_bn(3, 4)]), last=conv_bn(4, 4))
    q = calibrated(net)
    result = bittrue.verify(q, exported(q, tmp_path), [images()])
    assert result.ok and result.bit_true and result.float_ops == 0
    flooring = Net(lambda net, x: net.last(x.div(1, rounding_mode="floor")), last=conv_bn(3, 4))
    assert_same_in_float(flooring, images())


def test_printing_shows_bits_and_ranges():
    lines = repr(calibrated(Residual(), bits="w4a4")).splitlines()
    (line,) = [each for each in lines if each.split()[0] == "expand.0"]
    assert "conv+norm+clip" in line and "4 bits [-" in line and "4 bits [0, " in line


def test_images_of_another_shape_or_type_are_refused():
    q = calibrated(Residual())
    for wrong in (images(size=20), images().to(torch.uint8)):
        with pytest.raises(bittrue.InputError, match="normalised float images of shape"):
            q(wrong)


def test_a_constant_that_a_private_operator_computes_is_folded(tmp_path):
    def forward(net, x):
        return net.conv(x) + F.interpolate(net.position, 16, mode="bicubic", antialias=True)

    net = Net(forward, conv=nn.Conv2d(3, 2, 1), position=nn.Parameter(torch.randn(1, 2, 20, 20)))
    q = calibrated(net)
    torch.testing.assert_close(q.float_copy()(images()), net(images()))
    assert bittrue.verify(q, exported(q, tmp_path), [images()]).ok


def test_a_strided_pointwise_stem_trains():
    conv, x = nn.Conv2d(3, 48, 1, 2), images(4, 95).requires_grad_()
    q = calibrated(nn.Sequential(conv), x.detach())
    op, grad = q.layers[1].op, torch.randn(4, 48, 48, 48)
    expected = torch.autograd.grad(conv(x), (x, conv.weight, conv.bias), grad)
    ours = op.gradients(grad, x.detach(), conv.weight.detach(), [True] * 3)
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-3)
    assert train_steps(q, x.detach(), steps=10).isfinite()


def assign_to_a_slice(net, x):
    y = net.conv(x)
    y[:, :2] = y[:, :2] * 2
    return y.mean((2, 3))


def test_assigning_to_a_slice_trains_and_exports(tmp_path):
    net = Net(assign_to_a_slice, conv=conv_bn(3, 4))
    assert_same_in_float(net, images())
    q = calibrated(net)
    train_steps(q)
    assert q.weighted_layers()[0].weight.grad[:2].any()
    assert bittrue.verify(q, bittrue.export(q, tmp_path / "model.onnx"), [images()]).ok


def test_a_batch_norm_without_statistics_is_refused():
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, track_running_stats=False))
    with pytest.raises(bittrue.InputError, match="without running statistics"):
        bittrue.prepare(net, images())


def test_wrapped_models_are_unwrapped_and_unprepared_ones_are_named(tmp_path):
    model = Residual()
    assert torch.equal(calibrated(nn.DataParallel(model))(images()), calibrated(model)(images()))
    for call in (bittrue.calibrate, bittrue.export, bittrue.save):
        with pytest.raises(bittrue.InputError, match="not a Residual"):
            call(model, tmp_path / "unused")
