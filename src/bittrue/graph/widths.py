"""Which bits each layer gets, and the formats that these mean on a target."""

from dataclasses import replace
from fnmatch import fnmatchcase

from bittrue.errors import InputError, unknown
from bittrue.graph.layer import Layer
from bittrue.graph.operators import OPERATORS
from bittrue.graph.scheme import Bits, Scheme
from bittrue.graph.weighted import Weighted
from bittrue.numerics.formats import Format
from bittrue.targets.target import Target


def check_operators(target: Target) -> None:
    for name in (*target.quantized_operators, *target.symmetric_operators):
        if name not in OPERATORS:
            error = unknown("operator", name, OPERATORS)
            raise InputError(f"The target {target.name} is not valid. {error}")


def check_bits(text: str, target: Target) -> None:
    bits = Bits.parse(text)
    if bits.weights and not bits.activations and not target.weights.alone:
        raise InputError(
            f"The target {target.name} cannot run {text}: quantized weights need quantized "
            f"activations there, as in {text}{'-' * bool(bits.levels)}a8."
        )
    wanted = (
        ("weights", bits.weights and weight_width(bits.weights, target), target.weights.bits),
        ("activations", bits.activations, target.activations.bits),
    )
    for what, width, allowed in wanted:
        if width is not None and width not in allowed:
            raise InputError(
                f"The target {target.name} cannot run {text}: its {what} have "
                f"{', '.join(map(str, allowed))} bits."
            )


def weight_width(bits: int, target: Target) -> int:
    """Some runtimes need a spare bit in each byte to keep their sums from saturating."""
    return 7 if bits == 8 and 8 not in target.weights.bits else bits


def assign_bits(layers: list[Layer], scheme: Scheme) -> dict[str, Bits]:
    base = Bits.parse(scheme.bits)
    assigned = {layer.name: base for layer in layers}
    weighted = [layer.name for layer in layers if isinstance(layer, Weighted)]
    for name in weighted[:1] + weighted[-1:]:
        if base.weights and base.activations:
            assigned[name] = Bits(max(base.weights, 8), max(base.activations, 8))
        elif base.weights and base.weights < 8:
            assigned[name] = Bits(None, None)
    for pattern, text in scheme.layer_bits.items():
        # A module's name stands for everything inside it.
        matches = [n for n in assigned if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
        if not matches:
            raise unknown("layer pattern", pattern, assigned)
        assigned |= dict.fromkeys(matches, Bits.parse(text))
    return assigned


def weight_format(bits: Bits, target: Target) -> Format:
    assert bits.weights is not None
    if bits.levels:
        return Format.of_levels(bits.levels)
    rules, width = target.weights, weight_width(bits.weights, target)
    half = 2 ** (width - 1)
    narrow = rules.narrow == "always" or (rules.narrow == "from_8_bits" and width >= 8)
    return Format(
        bits=width,
        low=-half + narrow,
        high=half - 1,
        zero_point=0 if rules.symmetric else None,
        rounding=rules.rounding,
        power_of_two=target.power_of_two,
    )


def activation_format(
    bits: int, non_negative: bool, target: Target, without_zero_point: bool = False
) -> Format:
    if bits == 1 and not non_negative:
        return Format.of_levels("binary")
    if bits == 1:
        return Format(bits=1, low=0, high=1, signed=False)
    rules, half = target.activations, 2 ** (bits - 1)
    if without_zero_point:
        rules = replace(rules, symmetric=True, signed=rules.signed or not non_negative)
    low = -half if rules.signed else 0
    high = low + 2 * half - 1
    middle, low = low + half, low + rules.narrow
    zero_point: int | None
    if rules.symmetric and rules.signed:
        low, zero_point = (0 if non_negative else low), 0
    elif non_negative:
        zero_point = low
    else:
        zero_point = middle if rules.symmetric else None
    return Format(
        bits=bits,
        low=low,
        high=high,
        zero_point=zero_point,
        signed=rules.signed,
        rounding=rules.rounding,
        power_of_two=target.power_of_two,
    )
