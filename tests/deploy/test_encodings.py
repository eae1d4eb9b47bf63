import json

import ml_dtypes
import onnx
import pytest
import torch
from nets import Residual, calibrated, constants, images, train_steps

import bittrue
from bittrue.deploy.encodings import Encoding
from bittrue.numerics.formats import Format
from bittrue.numerics.quantizer import Grid

VERSIONS = ("0.6.1", "1.0.0", "2.0.0")


def test_offsets_count_from_the_lowest_unsigned_code():
    unsigned = Format(bits=8, low=0, high=255, zero_point=None, signed=False)
    grid = Grid(*torch.tensor([0.0185014, -114, 141]), unsigned)
    encoding = Encoding.of("x", grid, False, "1.0.0")
    assert (
        encoding.entry()["offset"] == [-114] and encoding.quantize_linear()["y_zero_point"] == 114
    )
    assert encoding.channels()[0]["min"] == pytest.approx(-2.10916)

    grid = Grid(*torch.tensor([[0.5], [-127], [127]]), Format(bits=8, low=-127, high=127))
    weight = Encoding.of("w", grid, True, "1.0.0")
    assert weight.entry()["offset"] == [-128] and weight.channels()[0]["is_symmetric"] == "True"
    expected = {"name": "w", "output_dtype": "int8", "y_scale": [0.5], "axis": 0}
    assert weight.quantize_linear() == expected


def without(entries, name):
    if isinstance(entries, dict):
        return {key: each for key, each in entries.items() if key != name}
    return [each for each in entries if each["name"] != name]


@pytest.mark.parametrize("version", VERSIONS)
def test_every_quantized_tensor_needs_its_own_encoding(version, tmp_path):
    q = calibrated(Residual())
    path, _, file = bittrue.export(q, tmp_path / "model.onnx", encodings=version)
    assert bittrue.verify(q, path, [images(2)]).ok
    text = file.read_text()
    written, key = json.loads(text), "encodings" if version == "2.0.0" else "activation_encodings"
    scale = repr(q.named_layers()["add"].quantizer.grid().scale.item())
    spoiled = {
        "lacks add.": json.dumps(written | {key: without(written[key], "add")}),
        "model.float.onnx lacks: sum.": text.replace('"add"', '"sum"'),
        "differs from the model in add.": text.replace(scale, "0.5"),
        "cannot be read": text[:100],
    }
    for message, content in spoiled.items():
        file.write_text(content)
        result = bittrue.verify(q, path, [images(2)])
        assert not result.ok and message in str(result)
    assert bittrue.export(q, path) == [path] and not file.exists()


def test_qnn_gets_encodings_by_default_and_the_float_file_has_no_quantizers(tmp_path):
    q = calibrated(Residual(), target="qnn")
    _, float_file, encodings = bittrue.export(q, tmp_path / "model.onnx")
    assert json.loads(encodings.read_text())["version"] == "1.0.0"
    assert not any("Quantize" in node.op_type for node in onnx.load(float_file).graph.node)
    assert len(bittrue.export(q, tmp_path / "alone.onnx", encodings="none")) == 1


@pytest.mark.parametrize(
    ("options", "version", "message"),
    [({"bits": "w4a3"}, "2.0.0", "3-bit"), ({"narrow_range": True}, "1.0.0", "narrow")],
)
def test_grids_that_a_version_cannot_hold_are_refused(options, version, message, tmp_path):
    with pytest.raises(bittrue.InputError, match=f"cannot describe {message}"):
        bittrue.export(calibrated(Residual(), **options), tmp_path / "m.onnx", encodings=version)


@pytest.mark.heavy
@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(("target", "bits"), [("qnn", "w8a8"), ("qnn", "w4a16"), ("tidl", "w8a8")])
def test_aimet_reads_back_the_same_grids(target, bits, version, tmp_path):
    from aimet_onnx.quantsim import encodings_to_onnx_qdq

    torch.manual_seed(0)
    q = calibrated(Residual(), target=target, bits=bits)
    train_steps(q)
    path, *_, float_file, encodings = bittrue.export(q, tmp_path / "model.onnx", encodings=version)
    theirs = encodings_to_onnx_qdq(str(float_file), str(encodings), force_activation_as=None)
    onnx.save(theirs, tmp_path / "aimet.onnx")
    stored, layers = constants(tmp_path / "aimet.onnx"), q.named_layers()
    scales = constants(path)
    nodes = {
        "head" if node.input[0].startswith("logits") else node.input[0]: node
        for node in theirs.graph.node
        if node.op_type == "QuantizeLinear"
    }
    quantizers = {name: layer.quantizer for name, layer in layers.items() if layer.quantizer}
    quantizers |= {f"{each.name}.weight": each.weight_quantizer for each in q.weighted_layers()}
    assert len(quantizers) == 18
    for name, quantizer in quantizers.items():
        scale, zero_point = (stored[each] for each in nodes[name].input[1:])
        assert (scale == scales[f"{name}.scale"]).all()
        highest = ml_dtypes.iinfo(zero_point.dtype).max - zero_point.astype(int)
        assert (highest == quantizer.grid().high.detach().numpy()).all()
