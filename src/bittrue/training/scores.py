"""Counting right answers, each image once, over all processes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from bittrue.data.images import UNLABELLED
from bittrue.errors import InputError
from bittrue.training.cluster import Cluster
from bittrue.training.feeds import as_batch
from bittrue.training.objective import check_labels, label_loss
from bittrue.training.stopwatch import Stopwatch


@dataclass(frozen=True, kw_only=True)
class Score:
    """Shares are in percent. Without labels there is only `agreement`."""

    images: int
    top1: float | None = None
    top5: float | None = None
    loss: float | None = None
    agreement: float | None = None
    """How often the answer is the float model's."""
    answers: Tensor | None = field(default=None, repr=False, compare=False)
    """The class chosen for each image, one process's after another's."""

    @property
    def merit(self) -> tuple[float, float]:
        """Larger is better. The loss settles ties, which are common on a small set."""
        share = self.agreement if self.top1 is None else self.top1
        return share or 0.0, -(self.loss or 0.0)

    def figures(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if name != "answers" and value is not None
        }


class Tally:
    """Sums that stay on the device until they are read."""

    def __init__(self, device: torch.device) -> None:
        self.images = 0
        self.sums = torch.zeros(4, dtype=torch.float64, device=device)

    @torch.no_grad()
    def add(self, logits: Tensor, labels: Tensor, mean_loss: Tensor) -> Tensor:
        """Counts a batch and returns its answers."""
        answers = logits.argmax(1)
        top1 = answers == labels
        top5 = top1 | (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]).any(1)
        counts = torch.stack([labels != UNLABELLED, top1, top5]).sum(1)
        self.sums += torch.cat([counts, (mean_loss * len(labels))[None]])
        self.images += len(labels)
        return answers

    def absorb(self, other: "Tally") -> None:
        """Takes over the other's counts, and leaves it empty."""
        self.images, other.images = self.images + other.images, 0
        self.sums += other.sums
        other.sums.zero_()

    def totals(self, cluster: Cluster | None) -> dict[str, Any]:
        sums = [self.images, *self.sums.tolist()]
        images, labelled, top1, top5, loss = cluster.sum(sums) if cluster else sums
        shares = {"top1": 100 * top1 / labelled, "top5": 100 * top5 / labelled} if labelled else {}
        return {"images": int(images), "loss": loss / (images or 1), **shares}


class Scorer:
    """Scores logits batch by batch, against labels and against the float model's answers."""

    def __init__(self, reference: Tensor | None = None) -> None:
        self.reference = reference
        self.tally = Tally(torch.device("cpu"))
        self.answers = [torch.zeros(0, dtype=torch.long)]

    def add(self, logits: Tensor, batch: Any) -> None:
        logits, labels = logits.cpu(), as_batch(batch)[1].cpu()
        if not len(labels):
            return
        check_labels(labels, logits)
        self.answers.append(self.tally.add(logits, labels, label_loss(logits, labels)))

    def score(self, cluster: Cluster | None = None) -> Score:
        """The score over the processes of `cluster`, or of this one alone."""
        totals = self.tally.totals(cluster)
        if not totals["images"]:
            raise InputError("There are no images to score.")
        if "top1" not in totals:
            del totals["loss"]
        answers = torch.cat(self.answers)
        if cluster:
            answers = torch.cat(cluster.gather(answers))
        if self.reference is not None:
            totals["agreement"] = 100 * int((answers == self.reference).sum()) / len(answers)
        return Score(**totals, answers=answers)


@torch.no_grad()
def evaluate(
    model: Callable[[Tensor], Tensor],
    batches: Iterable[Any],
    cluster: Cluster,
    *,
    reference: Tensor | None = None,
    stopwatch: Stopwatch | None = None,
) -> Score:
    """Scores a module or an opened file on every process's `batches`, changing no state."""
    if isinstance(model, nn.Module):
        model.eval()
    scorer = Scorer(reference)
    for batch in stopwatch.time(batches) if stopwatch else batches:
        images = as_batch(batch)[0]
        if len(images):
            scorer.add(model(cluster.place_images(images)), batch)
    return scorer.score(cluster)
