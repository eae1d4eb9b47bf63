"""Scoring a model after each epoch, and remembering the best one."""

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from bittrue.training.cluster import Cluster
from bittrue.training.display import Display
from bittrue.training.feeds import length_of
from bittrue.training.scores import Score, evaluate
from bittrue.training.seeds import reseed
from bittrue.training.stopwatch import Stopwatch


class Validation:
    """One fixed set of images. `reference` holds the float model's answers to them."""

    def __init__(self, batches: Iterable[Any], cluster: Cluster, display: Display) -> None:
        self.batches = batches
        self.cluster = cluster
        self.display = display
        self.reference: Tensor | None = None
        self.speed: dict[str, float] = {}

    def __call__(self, model: Any) -> Score:
        # Answers are compared by position, also where a user's loader shuffles.
        reseed(self.cluster.device, 0)
        stopwatch = Stopwatch()
        batches = self.display.track(self.batches, "scoring", length_of(self.batches))
        score = evaluate(
            model, batches, self.cluster, reference=self.reference, stopwatch=stopwatch
        )
        self.speed = stopwatch.figures(score.images)
        return score


class Best:
    """The best weights so far. Epoch 0 is the start."""

    def __init__(self, start_saw_images: bool = False) -> None:
        """A start that may have learned the validation images must win by more than chance."""
        self.start_saw_images = start_saw_images
        self.score: Score | None = None
        self.epoch = 0
        self.weights: dict[str, Tensor] = {}

    def offer(self, model: nn.Module, score: Score | None, epoch: int) -> bool:
        """Keeps the model if it is strictly better, or if there are no scores to go by."""
        if score and self.score and not score.merit > self._to_beat(self.score):
            return False
        self.score, self.epoch = score, epoch
        self.weights = {k: v.to("cpu", copy=True) for k, v in model.state_dict().items()}
        return True

    def _to_beat(self, best: Score) -> tuple[float, float]:
        share, tie_break = best.merit
        if self.epoch == 0 and self.start_saw_images:
            # Two standard errors of a difference between two such shares.
            share -= 2 * math.sqrt(2 * share * (100 - share) / best.images)
        return share, tie_break

    def state_dict(self) -> dict[str, Any]:
        score = self.score.figures() if self.score else None
        return {"score": score, "epoch": self.epoch, "weights": self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.score = Score(**state["score"]) if state["score"] else None
        self.epoch, self.weights = state["epoch"], state["weights"]
