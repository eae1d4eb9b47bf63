"""Where and when the loop saves."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

from torch import nn

from bittrue.training.cluster import Cluster
from bittrue.training.settings import Saving
from bittrue.training.state import load_state, save_state

# Gets the model, the number of the epoch if one has just ended, and whether it is the best yet.
ModelWriter = Callable[[Any, int | None, bool], None]


@dataclass
class Checkpoints:
    state_file: Path
    write_model: ModelWriter | None = None
    minutes: float = Saving.checkpoint_minutes
    _saved_at: float = field(default_factory=monotonic)

    @property
    def is_due(self) -> bool:
        return monotonic() - self._saved_at >= 60 * self.minutes

    def load(self, cluster: Cluster) -> dict[str, Any] | None:
        return load_state(self.state_file) if cluster.sees(self.state_file) else None

    def save(
        self, state: dict[str, Any], model: nn.Module, epoch: int | None, is_best: bool
    ) -> None:
        if self.write_model and not self.state_file.exists():
            save_state(state, self.state_file)  # Models without a state must mean that it was lost.
        # The state goes last: a crash in between only means that the models are written again.
        if self.write_model:
            self.write_model(model, epoch, is_best)
        save_state(state, self.state_file)
        self._saved_at = monotonic()
