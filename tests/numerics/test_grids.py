import pytest
import torch
import torch.nn.functional as F

from bittrue.numerics.formats import LEVEL_SETS, ROUNDINGS, Format
from bittrue.numerics.integer import count_pieces, exact_sums
from bittrue.numerics.quantizer import Grid, Quantizer, covering_grid


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("even", [-2, -2, 0, 0, 0, 2, 2]),
        ("half_up", [-2, -1, 0, 0, 1, 2, 3]),
        ("half_away", [-3, -2, -1, 0, 1, 2, 3]),
    ],
)
def test_ties(rounding, expected):
    steps = torch.tensor([-2.5, -1.5, -0.5, 0.49999997, 0.5, 1.5, 2.5])
    assert ROUNDINGS[rounding](steps).tolist() == expected


@pytest.mark.parametrize("name", LEVEL_SETS)
def test_every_value_lands_on_its_nearest_level(name):
    format, levels = Format.of_levels(name), torch.tensor(LEVEL_SETS[name][0]).float()
    values = torch.arange(-96, 97) / 16  # Includes every boundary.
    grid = Grid(torch.tensor(1.0), levels[0], levels[-1], format)
    codes = grid.encode(values)
    assert torch.isin(codes, levels).all()
    assert torch.equal((codes - values).abs(), (values[:, None] - levels).abs().amin(1))


@pytest.mark.parametrize("bits", range(2, 17))
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("channels", [None, 6])
def test_a_covering_grid_is_within_half_a_step_and_holds_zero(bits, symmetric, channels):
    torch.manual_seed(bits)
    half = 2 ** (bits - 1)
    format = Format(bits=bits, low=-half, high=half - 1, zero_point=0 if symmetric else None)
    values = (torch.randn(6, 200) + torch.randn(6, 1)).view(channels or 1, -1).double()
    quantizer = Quantizer(format, channels)
    quantizer.start_at(covering_grid(format, *values.aminmax(dim=1, keepdim=True)))
    grid, values = quantizer.grid(), values.T
    codes = grid.encode(values)
    assert ((codes - values / grid.scale).abs() <= 0.5 + half * 2**-22).all()
    assert (codes + grid.zero_point).min() >= -half and (codes + grid.zero_point).max() < half
    assert not grid.encode(torch.zeros_like(values)).any()


@pytest.mark.parametrize("offset", [-torch.inf, -1e30, -3.0, 3.0, 1e30, torch.inf])
def test_any_parameters_give_a_valid_grid(offset):
    quantizer = Quantizer(Format(bits=8, low=0, high=255, zero_point=None), ceiling=6.0)
    quantizer.start_at(covering_grid(quantizer.format, torch.tensor(-1.0), torch.tensor(2.0)))
    for parameter in quantizer.parameters():
        parameter.data.fill_(offset)
    grid = quantizer.grid()
    assert 0 < grid.scale * 255 <= 6.000001
    assert grid.zero_point in (0, 255)


@pytest.mark.parametrize(("channels", "groups", "pieces"), [(8, 1, 1), (256, 1, 4), (256, 2, 2)])
def test_sums_are_exact_beyond_float32(channels, groups, pieces):
    torch.manual_seed(0)
    codes = torch.randint(200, 256, (2, channels, 5, 5))
    weight = torch.randint(100, 128, (4, channels // groups, 3, 3))
    bias = torch.randint(-(2**20), 2**20, (4,)) * (1 if pieces == 1 else 1001)

    def conv(x, w, b):
        return F.conv2d(x, w, b, groups=groups)

    assert count_pieces(weight.float(), bias.double(), 0, 255) == pieces
    for split in (pieces, 0):
        sums = exact_sums(conv, codes.float(), weight.float(), bias.double(), split)
        assert torch.equal(sums, conv(codes, weight, bias).float())


@pytest.mark.parametrize(("low", "high"), [(0, 255), (-255, 0), (-40, 215), (-128, 127)])
@pytest.mark.parametrize("mean", [-20, 0, 20])
def test_a_layer_is_split_just_when_its_worst_input_would_pass_float32(low, high, mean):
    torch.manual_seed(0)
    weight = torch.randint(-100, 101, (3, 300)).float() + mean
    extremes = torch.stack([weight * low, weight * high])
    worst = max(extremes.amax(0).sum(1).max(), -extremes.amin(0).sum(1).min())
    room = (2**24 - worst.double()).view(1)
    assert [count_pieces(weight, bias, low, high) for bias in (room - 1, room)] == [1, 2]
