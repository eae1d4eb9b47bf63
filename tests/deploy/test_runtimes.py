"""The runtimes that are extras, each on small networks."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import timm
import torch
from nets import Residual, calibrated, conv_bn, images, train_steps
from operator_nets import OPERATORS, around, corrupt
from PIL import Image
from torch import nn

import bittrue
from bittrue.cli.main import main
from bittrue.deploy.export import check_deployable, file_name
from bittrue.deploy.latency import latency
from bittrue.deploy.runtime import open_file
from bittrue.deploy.settings import ExportSettings

pytestmark = pytest.mark.heavy


def written(q, folder):
    return bittrue.export(q, folder / file_name(q))[0]


def verified(q, x, folder):
    result = bittrue.verify(q, written(q, folder), [x])
    assert result.ok, str(result)
    return result


@pytest.mark.parametrize(
    ("target", "bits", "bit_true"),
    [
        ("openvino", "w8a8", False),
        ("openvino", "w4a8", False),
        ("qnn", "w8a8", False),
        ("qnn", "w4a16", False),
        ("executorch", "w8a8", True),
        ("executorch", "ternary-a8", True),
        *(("qonnx", bits, True) for bits in ("w8a8", "w3a5", "binary-a2", "w1a1", "shift2-a4")),
    ],
)
def test_a_trained_network_runs_on_integer_kernels(target, bits, bit_true, tmp_path):
    torch.manual_seed(0)
    q = calibrated(Residual(), target=target, bits=bits, classes=list("abcde"))
    train_steps(q)
    bittrue.save(q, tmp_path / "q.safetensors")
    q, x = bittrue.load(tmp_path / "q.safetensors"), images(7, seed=1)
    result = verified(q, x, tmp_path)
    assert result.bit_true == bit_true and result.float_ops == 0 and result.integer_ops >= 9
    file = open_file(tmp_path / file_name(q))
    assert (file.classes, file.image_shape, file.outputs) == (list("abcde"), (3, 16, 16), 5)
    assert torch.equal(file(x), q(x)) or not bit_true
    assert latency(q, tmp_path / file_name(q)).keys() == {"float_ms", "deployed_ms", "float_bytes"}


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("target", ["openvino", "qnn", "qonnx"])
def test_each_operator(target, name, tmp_path):
    result = verified(*around(name, target=target), tmp_path)
    assert result.bit_true or target != "qonnx"
    assert result.float_ops == 0 or target != "qnn"


@pytest.mark.parametrize("name", ["add_relu6", "add_by_channel", "mul", "split", "squeeze_excite"])
def test_operators_on_xnnpack_where_ties_are_everywhere(name, tmp_path):
    q, x = around(name, target="executorch")
    for quantizer in q.quantizers():
        quantizer.start_scale.copy_(quantizer.start_scale.log2().floor().exp2())
    result = verified(q, x, tmp_path)
    assert result.bit_true == (name != "squeeze_excite") == (result.float_ops == 0)


@pytest.mark.parametrize("target", ["openvino", "qnn", "executorch", "qonnx"])
def test_a_dead_channel_a_lone_batch_norm_and_float_operators(target, tmp_path):
    torch.manual_seed(0)
    dead = conv_bn(8, 8, groups=8)
    dead[1].weight.data[:4] = torch.tensor([0, 1e-12, 1e-8, -1e-7])
    dead[1].bias.data[:4] = 0.2
    layers = [conv_bn(3, 8), nn.ReLU(), dead, nn.ReLU(), conv_bn(8, 8)[1], nn.GELU()]
    q = calibrated(nn.Sequential(*layers, nn.Conv2d(8, 8, 1), nn.Softmax(1)), target=target)
    check_deployable(q, ExportSettings())
    result = verified(q, images(2), tmp_path)
    assert result.float_ops and not result.bit_true and result.layers


@pytest.mark.parametrize(
    ("target", "tensor", "factor"),
    [
        ("openvino", "a.0.weight.scale", 1.003),
        ("qnn", "a.0.weight.scale", 1.02),
        ("qonnx", "a.0.weight", -1),
    ],
)
def test_a_corrupted_file_fails_and_names_its_layer(target, tensor, factor, tmp_path):
    torch.manual_seed(0)
    q = calibrated(Residual(), target=target)
    corrupt(path := written(q, tmp_path), tensor, factor)
    result = bittrue.verify(q, path, [images()])
    assert not result.ok and result.first_mismatch.name == "a.0"


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Sigmoid])
def test_a_program_of_other_weights_or_cut_short_fails(activation, tmp_path):
    torch.manual_seed(0)
    q = calibrated(
        nn.Sequential(conv_bn(3, 4), activation(), nn.Conv2d(4, 2, 1)), target="executorch"
    )
    path = written(q, tmp_path)
    q.layers[1].weight.data[0] *= 0.8
    assert "The logits differ" in str(bittrue.verify(q, path, [images()]))
    path.write_bytes(path.read_bytes()[:600])
    with pytest.raises(bittrue.InputError, match="truncated"):
        open_file(path)


@pytest.mark.parametrize(("bits", "levels"), [("binary-a4", {-1, 1}), ("ternary-a4", {-1, 0, 1})])
def test_qonnx_executes_only_the_levels_and_keeps_finns_rules(bits, levels, tmp_path):
    model = Residual()
    model.a[0].weight.data[0, 0, 0, 0] = 0
    path = written(calibrated(model, target="qonnx", bits=bits), tmp_path)
    nodes = onnx.load(path).graph.node
    (node,) = [each for each in nodes if "a.0.weight" in each.input]
    (executed,) = open_file(path).run(images(1).numpy(), (node.output[0],))
    assert set(np.unique(executed)) == levels and executed[0, 0, 0, 0] == (0 not in levels)
    producers = {each.output[0]: each.op_type for each in nodes}
    for each in nodes:
        if each.op_type == "Quant":
            signed = onnx.helper.get_node_attr_value(each, "signed")
            assert (producers.get(each.input[0]) == "Relu") == (not signed)


def test_one_bit_activations_are_signs_unless_they_follow_a_relu(tmp_path):
    layers = [conv_bn(3, 4), nn.Hardtanh(), conv_bn(4, 4), nn.ReLU(), conv_bn(4, 4), conv_bn(4, 4)]
    q = calibrated(nn.Sequential(*layers), target="qonnx", bits="w1a1")
    train_steps(q)
    assert verified(q, images(), tmp_path).bit_true
    file = open_file(tmp_path / "model.onnx")
    executed = file.run(images(1).numpy(), ("0.0.centred", "2.0.centred"))
    assert [set(np.unique(each)) for each in executed] == [{-1, 1}, {0, 1}]


@pytest.mark.parametrize("target", ["openvino", "qnn", "executorch", "qonnx", "tidl-pow2"])
def test_a_vision_transformer(target, tmp_path):
    torch.manual_seed(0)
    model, x = timm.create_model("test_vit", img_size=32, depth=1, num_classes=5), images(4, 32)
    result = verified(calibrated(model, x, target=target), x[:2], tmp_path)
    assert result.integer_ops >= 6 and result.float_ops


def test_a_model_that_the_htp_cannot_compile_is_refused_before_calibration():
    model = nn.Sequential(conv_bn(3, 8), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 1))
    with pytest.raises(bittrue.InputError, match=r"qnn cannot run this model.*group_norm"):
        check_deployable(bittrue.prepare(model.eval(), images(), "qnn"), ExportSettings())


def test_the_commands_take_a_program(tmp_path, capsys):
    for name in ("cats", "dogs"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.effect_noise((20, 20), 40).convert("RGB").save(tmp_path / "photos" / name / "1.png")
    q = calibrated(Residual(classes=2), target="executorch", classes=["cats", "dogs"])
    bittrue.save(q, checkpoint := tmp_path / "q.safetensors")
    assert main(["export", str(checkpoint)]) == 0
    capsys.readouterr()
    scores = []
    for model in (checkpoint, tmp_path / "q.pte"):
        assert main(["eval", str(model), str(tmp_path / "photos"), "--json"]) == 0
        scores.append(json.loads(capsys.readouterr().out))
    assert scores[0]["loss"] == scores[1]["loss"] and scores[1]["images"] == 2


def in_a_new_process(code, folder, **environment):
    start = "import sys, torch, bittrue\nfrom nets import *\nx = images()\n"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    command = [sys.executable, "-c", start + code]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_runtimes_print_nothing_and_load_no_telemetry(tmp_path):
    code = """
for target in ("openvino", "qnn"):
    q = calibrated(Residual(), target=target)
    assert bittrue.verify(q, bittrue.export(q, "model.onnx")[0], [x]).ok
print([name for name in sys.modules if name.startswith(("openvino_telemetry", "openvino.tools."))])
"""
    assert in_a_new_process(code, tmp_path) == "[]\n"


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="Only x86 saturates")
def test_without_vnni_full_bytes_are_blamed_on_saturation_and_seven_bits_pass(tmp_path):
    (tmp_path / "full.yaml").write_text("runtime: openvino\n")
    code = """
conv, x = nn.Conv2d(32, 32, 3), torch.rand(4, 32, 8, 8) ** 0.2
nn.init.uniform_(conv.weight, 0.8, 1)
for target in ("full.yaml", "openvino"):
    q = calibrated(nn.Sequential(conv), x, target=target)
    result = bittrue.verify(q, bittrue.export(q, "model.onnx")[0], [x])
    print(result.ok, "saturation" in str(result))
"""
    printed = in_a_new_process(code, tmp_path, ONEDNN_MAX_CPU_ISA="AVX2")
    assert printed.splitlines() == ["False True", "True False"]
