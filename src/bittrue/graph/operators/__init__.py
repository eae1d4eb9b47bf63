"""The operators that bittrue knows. A new one is one class in one of these modules."""

from bittrue.graph.operators import arithmetic, foreign, moves, pointwise, weighted
from bittrue.graph.operators.base import OPERATORS

__all__ = ["OPERATORS", "arithmetic", "foreign", "moves", "pointwise", "weighted"]
