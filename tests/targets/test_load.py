import pytest

from bittrue.errors import InputError
from bittrue.graph.prepare import check_scheme
from bittrue.graph.scheme import Scheme
from bittrue.targets.load import BUILT_IN, load_target


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_targets_load(name):
    assert check_scheme(Scheme(target=name)).name == name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_target_as_editors_save_it(encoding, tmp_path):
    path = tmp_path / "npu.yaml"
    path.write_bytes("power-of-two: yes\r\nweights:\r\n  bits: 4\r\n".encode(encoding))
    target = load_target(path)
    assert (target.name, target.power_of_two, target.weights.bits) == ("npu", True, (4,))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("residuel: both", "Did you mean residual"),
        ("weights: {symmetric: maybe}", "symmetric must be true or false"),
        ("bias: int33", "Did you mean int32"),
        ("weights: 8", "weights must be keys and values"),
        ("quantized_operators: [concatt]", "Did you mean concat"),
        ("activations: {bits: [32]}", "from 1 to 16"),
        ("weights: {bits: []}", "from 1 to 16"),
        ("symmetric_operators: [maxpool]", "Did you mean max_pool"),
        ("runtime: integer", "needs power_of_two"),
        (
            "runtime: openvino\nactivations: {rounding: half_up}",
            "needs activations that round to even",
        ),
        ("[1, 2", "not valid"),
        ("bias: float\nBias: int32", "bias twice"),
        ("weights: {per-channel: [conv, depthwize]}", "Did you mean depthwise"),
        ("", "keys and values"),
    ],
)
def test_mistakes_are_named(text, message, tmp_path):
    (tmp_path / "npu.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        check_scheme(Scheme(target=str(tmp_path / "npu.yaml")))
