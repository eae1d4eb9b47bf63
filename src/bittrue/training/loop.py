"""The one training loop, for float and quantized models alike."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from threading import Event
from typing import Any

import torch
from torch import nn

from bittrue.errors import InputError, RunError
from bittrue.training.averaging import Averaging
from bittrue.training.checkpoints import Checkpoints
from bittrue.training.cluster import Cluster
from bittrue.training.display import Display, describe
from bittrue.training.feeds import Batch, Feed
from bittrue.training.history import History
from bittrue.training.methods import Method, Timeline, rate_factor_of
from bittrue.training.norms import (
    REESTIMATION_IMAGES,
    freeze_norms,
    norms_for_pass,
    reestimate_norms,
)
from bittrue.training.objective import supervise
from bittrue.training.optimizers import Updater
from bittrue.training.schedules import rate_factor
from bittrue.training.scores import Score, Tally
from bittrue.training.seeds import reseed
from bittrue.training.settings import Logging, Recipe
from bittrue.training.signals import Interrupted, stop_requests
from bittrue.training.stopwatch import Stopwatch
from bittrue.training.validation import Best, Validation


@dataclass(frozen=True, kw_only=True)
class Outcome:
    best: Score | None
    """The score of the weights that the model now holds. None without validation."""
    best_epoch: int
    """0 if nothing beat the start."""
    finished: bool
    """False if `run_epochs` paused the schedule."""
    resumed_at_step: int | None
    records: list[dict[str, Any]] = field(repr=False)


@dataclass(kw_only=True)
class Trainer:
    model: nn.Module
    feed: Feed
    validation: Validation | None
    recipe: Recipe
    """Filled in by `with_defaults`."""
    cluster: Cluster
    display: Display
    history: History
    methods: Sequence[Method] = ()
    checkpoints: Checkpoints | None = None
    print_freq: int = Logging.print_freq
    start_saw_validation: bool = False
    data_fingerprint: str | None = None
    """Saved with the state, which then resumes only on the same training data."""

    def __post_init__(self) -> None:
        self.replica = self.cluster.replicate(self.cluster.place(self.model))
        loss_scale = self.cluster.hardware.loss_scale
        self.updater = Updater(self.model, self.recipe, self.cluster.dtype, loss_scale)
        self.candidate = self.model  # What is validated and kept.
        if self.recipe.ema:
            averaging = Averaging(self.model, self.recipe.ema)
            self.candidate, self.methods = averaging.model, [*self.methods, averaging]
        self.best = Best(self.start_saw_validation)
        self.epochs = self.recipe.epochs or 0
        self.epoch = self.recipe.start_epoch  # Counts those that are done, as does `step`.
        self.step = self.epoch * self.feed.steps
        self._has_stepped = False

    def run(self, start: Score | None = None) -> Outcome:
        """Trains, and leaves the best weights in the model. `start` is its score now, if known."""
        state = self.checkpoints.load(self.cluster) if self.checkpoints else None
        if state:
            self.load_state_dict(state)
            self.display.say(f"Resuming {self.history.stage} at step {self.step}.")
        resumed_at_step = self.step if state else None
        self.history.begin(state["records"] if state else 0, self.step)
        last = min(self.epochs, self.epoch + (self.recipe.run_epochs or self.epochs))
        catching = stop_requests(enabled=self.checkpoints is not None)
        with catching as stop, closing(self.history), closing(self.display), self._methods(state):
            if not state:
                self._keep_start(start)
            while self.epoch < last:
                self._train_epoch(stop)
                self._end_epoch()
            self._pause_if_asked(stop, may_save=False)
        self.model.load_state_dict(self.best.weights)
        self.model.eval()
        return Outcome(
            best=self.best.score,
            best_epoch=self.best.epoch,
            finished=self.epoch >= self.epochs,
            resumed_at_step=resumed_at_step,
            records=self.history.records,
        )

    @contextmanager
    def _methods(self, state: dict[str, Any] | None) -> Iterator[None]:
        """The span in which the methods act on the model."""
        timeline = Timeline(
            epochs=self.epochs, steps_per_epoch=self.feed.steps, start_epoch=self.recipe.start_epoch
        )
        if state and len(state["methods"]) != len(self.methods):
            raise InputError("The state was saved with other training methods than these.")
        try:
            for index, method in enumerate(self.methods):
                method.begin(timeline, self.step)
                if state:
                    method.load_state_dict(state["methods"][index])
            yield
        finally:
            for method in self.methods:
                method.end()

    def _keep_start(self, score: Score | None) -> None:
        score = (score or self.validation(self.model)) if self.validation else None
        if score:
            self.history.add("val", self.epoch, self.step, score.figures())
        self.best.offer(self.model, score, 0)
        self._save(is_best=True)

    def _train_epoch(self, stop: Event) -> None:
        feed, label = self.feed, self._label(self.epoch + 1)
        first = (self.step - self.epoch * feed.steps) * feed.accumulate
        if first >= feed.batches:
            return
        self.replica.train()
        if self.recipe.freeze_norms:
            freeze_norms(self.model)
        stopwatch, logged = Stopwatch(), 0
        source = stopwatch.time(feed.read(self.epoch, first, feed.batches))
        batches = self.display.track(source, label, feed.batches, first)
        recent, whole = Tally(self.cluster.device), Tally(self.cluster.device)
        for position in range(first, feed.batches, feed.accumulate):
            count = min(feed.accumulate, feed.batches - position)
            self._train_step(islice(batches, count), count, recent)
            if self.step % self.print_freq == 0 or position + count == feed.batches:
                figures = self._log("step", recent, stopwatch, logged)
                self.display.status(f"{label} step {self.step}", figures)
                whole.absorb(recent)
                logged = len(stopwatch.waits)
            self._pause_if_asked(stop)
        next(batches, None)  # Lets the loader and the bar finish.
        self._log("train", whole, stopwatch, 0)

    def _train_step(self, batches: Iterator[Batch], count: int, tally: Tally) -> None:
        cluster, losses = self.cluster, []
        for index, (images, labels) in enumerate(batches):
            reseed(cluster.device, self.recipe.seed, self.step, index, cluster.rank)
            # Reading labels from a GPU waits for it, which only the first step may do.
            to_check = labels if labels.is_cpu or not self._has_stepped else None
            images, labels = (
                cluster.place_images(images),
                labels.to(cluster.device, non_blocking=True),
            )
            with cluster.accumulating(self.replica, index < count - 1):
                with cluster.autocast(), norms_for_pass(self.model, self._is_leftover(images)):
                    loss, images, logits = supervise(
                        self.replica, images, labels, self.recipe, to_check
                    )
                    for method in self.methods:
                        loss = method(loss, images, logits)
                self.updater.backward(loss / count)
            tally.add(logits, labels, loss)
            losses.append(loss.detach())
        self._update(losses[0] if count == 1 else torch.stack(losses).mean())

    def _is_leftover(self, images: torch.Tensor) -> bool:
        """A single image among larger batches. Synchronised norms add other processes' to it."""
        among_larger = self.feed.batch_images > self.cluster.world_size
        is_shared = self.cluster.hardware.sync_bn and self.cluster.world_size > 1
        return len(images) == 1 and among_larger and not is_shared

    def _update(self, loss: torch.Tensor) -> None:
        self.updater.unscale()
        for method in self.methods:
            method.before_step(loss)
        scheduled = rate_factor(self.recipe, self.step, self.feed.steps)
        self.updater.step(scheduled * rate_factor_of(self.methods))
        self.step += 1
        self._has_stepped = True
        for method in self.methods:
            method.after_step(self.step)

    def _end_epoch(self) -> None:
        self._require_finite_weights()
        self.epoch += 1
        figures = {k: v for each in self.methods for k, v in each.after_epoch(self.epoch).items()}
        self._settle_norms()
        score = self.validation(self.candidate) if self.validation else None
        is_best = self.best.offer(self.candidate, score, self.epoch)
        if self.validation and score:
            figures |= score.figures()
            verdict = "  (best)" if is_best else ""
            self.display.say(f"{self._label(self.epoch)} val  {describe(figures)}{verdict}")
            figures |= self.validation.speed
        if figures:
            self.history.add("val", self.epoch, self.step, figures)
        self._save(self.epoch, is_best)

    def _settle_norms(self) -> None:
        """Gives every process the same statistics, measured afresh where data allows."""
        norms = list(getattr(self.candidate, "live_norms", list)())
        has_enough = self.feed.batches * self.feed.batch_images >= REESTIMATION_IMAGES
        if norms and has_enough and not self.recipe.freeze_norms:
            reseed(self.cluster.device, self.recipe.seed, self.step)
            head = self.feed.head(self.epoch, REESTIMATION_IMAGES)
            batches = (batch for batch in head if not self._is_leftover(batch[0]))
            reestimate_norms(self.candidate, norms, batches, self.cluster)
        self.cluster.share(self.candidate.buffers())

    def _log(self, kind: str, tally: Tally, stopwatch: Stopwatch, first: int) -> dict[str, Any]:
        figures = tally.totals(self.cluster)
        if not math.isfinite(figures["loss"]):
            raise self._diverged("loss")
        figures |= {"lr": self.updater.rate, **stopwatch.figures(figures["images"], first)}
        self.history.add(kind, self.epoch + 1, self.step, figures)
        return figures

    def _label(self, epoch: int) -> str:
        return f"{self.history.stage} {epoch}/{self.epochs}"

    def _pause_if_asked(self, stop: Event, may_save: bool = True) -> None:
        """Saves by the clock or on a signal, at the same step on every process."""
        if not self.checkpoints:
            return
        is_due = self.cluster.is_main and self.checkpoints.is_due
        stopping, due = self.cluster.sum([stop.is_set(), is_due])
        if may_save and (stopping or due):
            self._require_finite_weights()
            self._save()
        if stopping:
            raise Interrupted(f"Stopped at step {self.step}, with the state saved.")

    def _save(self, epoch: int | None = None, is_best: bool = False) -> None:
        if self.checkpoints and self.cluster.is_main:
            self.checkpoints.save(self.state_dict(), self.candidate, epoch, is_best)

    def _require_finite_weights(self) -> None:
        if not torch.stack([p.isfinite().all() for p in self.model.parameters()]).all():
            raise self._diverged("weights")

    def _diverged(self, what: str) -> RunError:
        intact = " The last good checkpoint is intact." if self.checkpoints else ""
        return RunError(
            f"Training diverged: non-finite {what} by step {self.step}. Try a lower lr, a longer "
            f"warmup or clip_grad.{intact}"
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "step": self.step,
            "steps_per_epoch": self.feed.steps,
            "data": self.data_fingerprint,
            "records": len(self.history.records),
            "model": self.model.state_dict(),
            "updater": self.updater.state_dict(),
            "methods": [method.state_dict() for method in self.methods],
            "best": self.best.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["data"] not in (None, self.data_fingerprint):
            raise InputError(
                "The training images or their labels have changed since the state was saved. "
                "Put them back, or start a new run --from this one's last checkpoint."
            )
        if state["steps_per_epoch"] != self.feed.steps:
            raise InputError(
                f"An epoch had {state['steps_per_epoch']} steps and now has {self.feed.steps}: "
                "the training data or the total batch has changed since the state was saved."
            )
        self.epoch, self.step = state["epoch"], state["step"]
        self.model.load_state_dict(state["model"])
        self.updater.load_state_dict(state["updater"])
        self.best.load_state_dict(state["best"])
