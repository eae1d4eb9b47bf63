"""What the stages of a run share: loaders, scoring and the loop, set up for this process."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import nn

from bittrue.data.images import ImageSet
from bittrue.data.loader import Loader
from bittrue.pipeline.config import Config
from bittrue.pipeline.folder import RunFolder
from bittrue.pipeline.start import Start, is_synthetic
from bittrue.training.checkpoints import Checkpoints, ModelWriter
from bittrue.training.cluster import Cluster
from bittrue.training.display import Display
from bittrue.training.feeds import Batch, Feed, loader_feed
from bittrue.training.history import History
from bittrue.training.loop import Outcome, Trainer
from bittrue.training.methods import Method
from bittrue.training.scores import Score
from bittrue.training.settings import Recipe, portion
from bittrue.training.validation import Validation

# Loading is called the bottleneck when training spends more than this share waiting for it.
WAITING_SHARE = 0.25
T = TypeVar("T")


class Job:
    def __init__(self, config: Config, start: Start, cluster: Cluster, folder: RunFolder) -> None:
        self.config, self.start, self.cluster, self.folder = config, start, cluster, folder
        self.display = Display(quiet=not cluster.is_main)
        self.notes: list[str] = []
        self.outcomes: dict[str, Outcome] = {}
        self._feed: Feed | None = None

        splits = vars(start.splits)
        self.split = next(name for name in ("test", "val", "train") if splits[name])
        """The split that the summary's scores are of."""
        self.scored_images = self._fixed_subset(splits[self.split])
        self.scored_order: list[np.ndarray] = []
        """Which of them were in each batch that `all_scored_batches` has yielded."""
        self.scoring = Validation(self.loader(self.scored_images), cluster, self.display)
        self.validation: Validation | None = None
        """Chooses the best epoch. It is `scoring` itself unless there is a test split."""
        if start.splits.val and not config.training.training_only:
            self.validation = self.scoring
            if self.split != "val":
                batches = self.loader(self._fixed_subset(start.splits.val))
                self.validation = Validation(batches, cluster, self.display)
        if self.split == "train":
            self.note("There are no validation images, so scores are of training images.")

    def note(self, text: str) -> None:
        """Tells the user now, and again in the summary."""
        self.notes.append(text)
        self.display.say(text)

    def loader(self, images: ImageSet, **overrides: Any) -> Loader:
        """This process's share of `images`, as evaluation sees them unless overridden."""
        arguments: dict[str, Any] = {
            "batch_size": self.config.training.batch_size,
            "seed": self.config.training.seed,
            "settings": self.config.loading,
            "device": self.cluster.device,
            "rank": self.cluster.rank,
            "world_size": self.cluster.world_size,
        }
        return Loader(images, self.start.preprocessing, **(arguments | overrides))

    def sample(self, count: int, label: str, whole: bool = False) -> Iterable[Batch]:
        """A fixed choice of training images, unaugmented: this process's share, unless `whole`."""
        splits = self.start.splits
        images = splits.train or splits.val or self.scored_images
        share = {"rank": 0, "world_size": 1} if whole else {}
        loader = self.loader(images.subset(count, self.config.training.seed), **share)
        return self.display.track(loader, label, len(loader))

    def all_scored_batches(self, label: str) -> Iterable[Batch]:
        """Every process's share of the scored images, in the order of `Score.answers`."""
        others = range(1, self.cluster.world_size)
        loaders: list[Any] = [self.scoring.batches]
        loaders += [self.loader(self.scored_images, rank=rank) for rank in others]

        def batches() -> Iterator[Batch]:
            for loader in loaders:
                for batch in loader:
                    self.scored_order.append(loader.indices)
                    yield batch

        return self.display.track(batches(), label, sum(map(len, loaders)))

    def agreed(self, value: T) -> T:
        """The main process's value: processors round differently, and all must decide alike."""
        return self.cluster.gather(value)[0]

    @property
    def has_accuracy(self) -> bool:
        """Made-up images and untrained weights have none to lose."""
        return not is_synthetic(self.config) and (self.start.trained or "float" in self.outcomes)

    @property
    def feed(self) -> Feed:
        """The training batches. All stages read the same ones, and so share a cache."""
        train = self.start.splits.train
        assert train is not None
        self._feed = self._feed or loader_feed(
            lambda size: self.loader(train, batch_size=size, train=True),
            len(train),
            self.config.training,
            self.cluster,
        )
        return self._feed

    def train(
        self,
        stage: str,
        model: nn.Module,
        recipe: Recipe,
        *,
        start: Score | None = None,
        methods: Sequence[Method] = (),
        write_model: ModelWriter | None = None,
    ) -> Outcome:
        saving, logging, train = self.config.saving, self.config.logging, self.start.splits.train
        checkpoints = Checkpoints(
            self.folder.state_file(stage), write_model, saving.checkpoint_minutes
        )
        self.outcomes[stage] = outcome = Trainer(
            model=model,
            feed=self.feed,
            validation=self.validation,
            recipe=recipe,
            cluster=self.cluster,
            display=self.display,
            history=History(
                stage, self.folder.path if self.cluster.is_main else None, logging.tensorboard
            ),
            methods=methods,
            checkpoints=None if saving.no_checkpoints else checkpoints,
            print_freq=logging.print_freq,
            start_saw_validation=self._start_saw_validation(),
            data_fingerprint=train.fingerprint() if train else None,
        ).run(start)
        self._note_slow_loading(stage, outcome)
        return outcome

    def _start_saw_validation(self) -> bool:
        """Given weights were likely trained on all of train/, the held-out part included.

        Where that part is also the final score, the higher score is kept all the same.
        """
        start, val = self.start, self.start.splits.val
        given = start.trained and not start.new_head
        return bool(given and val and val.held_out and self.split == "test")

    def damaged(self) -> dict[str, str]:
        """The unreadable images that this process has met."""
        sets = (images for images in vars(self.start.splits).values() if images)
        return {name: reason for images in sets for name, reason in images.damaged.items()}

    def _fixed_subset(self, images: ImageSet) -> ImageSet:
        recipe = self.config.training
        return images.subset(portion(recipe.epoch_size_val, len(images)), recipe.seed)

    def _note_slow_loading(self, stage: str, outcome: Outcome) -> None:
        epochs = [record for record in outcome.records if record["kind"] == "train"]
        waiting = sum(record["data_wait_s"] for record in epochs)
        total = waiting + sum(record["compute_s"] for record in epochs)
        if waiting > max(WAITING_SHARE * total, 1.0):
            self.note(
                f"Loading was the bottleneck: {stage} training waited for images "
                f"{waiting / total:.0%} of the time. Try `bittrue pack`, or more --workers."
            )
