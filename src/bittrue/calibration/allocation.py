"""The bits that do the least damage within a budget, as an integer program."""

import glob
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from bittrue.calibration.budget import Budget
from bittrue.calibration.costs import cost, total_cost
from bittrue.calibration.sensitivity import Sensitivity, input_widths, weight_widths
from bittrue.deploy.quiet import silenced
from bittrue.errors import InputError, RunError
from bittrue.graph.model import QuantizedModel
from bittrue.graph.scheme import Bits
from bittrue.graph.widths import assign_bits

# The solver's tolerances are absolute, so it counts costs in millionths of the budget.
COST_UNITS = 1e6


def spelled(weights: int | None, activations: int | None) -> str:
    """As `--bits` takes it."""
    return f"w{weights}" + (f"a{activations}" if activations else "") if weights else "float"


def as_patterns(bits: Mapping[str, str]) -> dict[str, str]:
    """For `Scheme.layer_bits`, where a name also covers those inside it, unless they follow."""
    return {glob.escape(name): bits[name] for name in sorted(bits, key=lambda n: n.count("."))}


def pinned(q: QuantizedModel) -> set[str]:
    """The layers that the scheme's patterns name: `bits` makes no difference to them."""
    one, other = (_assigned(q, bits) for bits in ("float", "w16a16"))
    return {name for name in one if one[name] == other[name]}


def _assigned(q: QuantizedModel, bits: str) -> dict[str, Bits]:
    return assign_bits(list(q.layers), replace(q.scheme, bits=bits))


class Allocation:
    """The choices that `q`'s target leaves each layer. It refuses a budget that none can meet."""

    def __init__(self, q: QuantizedModel, budget: str | float) -> None:
        self.q, self.budget, self.base = q, Budget.parse(budget), Bits.parse(q.scheme.bits)
        if self.base.weights is None or self.base.levels:
            raise InputError(f"A budget needs bits such as w8a8 or w8, not {q.scheme.bits}.")
        self.sets_inputs = (
            self.budget.unit == "bit operations" and self.base.activations in input_widths(q.target)
        )
        self.pinned, given = pinned(q), _assigned(q, q.scheme.bits)
        self.choices = {
            layer: [bits] if layer.name in self.pinned else self._free_choices(bits)
            for layer in q.weighted_layers()
            for bits in [given[layer.name]]
        }
        unit, amount = self.budget.unit, self.budget.amount
        self.limit = self._uniform_limit() if amount is None else amount
        least = sum(min(cost(k, bits, unit) for bits in v) for k, v in self.choices.items())
        if least > self.limit:
            raise InputError(
                f"The budget {budget} is {self.limit:,.0f} {unit}, and this model needs at "
                f"least {least:,.0f} on {q.target.name}."
            )

    @property
    def uniform(self) -> str:
        """The widest uniform bits that fit, or else the narrowest that there are."""
        inputs = input_widths(self.q.target) if self.sets_inputs else []
        ladder = [
            spelled(n, min((a for a in inputs if a >= n), default=self.base.activations))
            for n in weight_widths(self.q.target)
        ]
        return [ladder[0], *(bits for bits in ladder if self._cost(bits) <= self.limit)][-1]

    def solve(self, layers: Sequence[Sensitivity]) -> dict[str, str]:
        """Patterns for the layers that the scheme's own leave free."""
        by_name = {each.name: each for each in layers}
        options = [(layer, bits) for layer, choices in self.choices.items() for bits in choices]
        damages = np.array([by_name[layer.name].damage(bits) for layer, bits in options])
        costs = np.array([cost(layer, bits, self.budget.unit) for layer, bits in options])
        one_each = np.array([[layer is each for layer, _ in options] for each in self.choices])
        with silenced(1):  # HiGHS prints traces of its own.
            result = milp(
                damages / (np.median(damages) or 1),
                constraints=[
                    LinearConstraint(one_each, 1, 1),
                    LinearConstraint(costs * COST_UNITS / self.limit, ub=COST_UNITS),
                ],
                integrality=np.ones(len(options)),
                bounds=Bounds(0, 1),
            )
        if not result.success:
            raise RunError(f"No bits were found for the budget: {result.message}")
        chosen = (options[index] for index in np.flatnonzero(result.x > 0.5))
        free = {layer.name: bits for layer, bits in chosen if layer.name not in self.pinned}
        return as_patterns({k: spelled(v.weights, v.activations) for k, v in free.items()})

    def _free_choices(self, given: Bits) -> list[Bits]:
        target = self.q.target
        inputs: Sequence[int | None] = (
            input_widths(target) if self.sets_inputs else [given.activations]
        )
        return [Bits(w, a) for w in weight_widths(target) for a in inputs]

    def _cost(self, bits: str) -> float:
        return total_cost(self.q, _assigned(self.q, bits), self.budget.unit)

    def _uniform_limit(self) -> float:
        whole, part = divmod(self.budget.weight_bits, 1)
        activations = self.budget.activation_bits or self.base.activations
        low, high = (self._cost(spelled(int(whole) + more, activations)) for more in (0, part > 0))
        return low + part * (high - low)
