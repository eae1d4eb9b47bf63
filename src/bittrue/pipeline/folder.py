"""The files of a run."""

import json
import re
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from bittrue.errors import InputError, RunError
from bittrue.files import atomic
from bittrue.graph.checkpoint import save
from bittrue.graph.model import QuantizedModel
from bittrue.pipeline.config import CONFIG_FILE, Config
from bittrue.training.history import METRICS_FILE, read_records
from bittrue.training.settings import Saving

SUMMARY_FILE = "summary.json"


def require_free(out: str | None) -> None:
    path = Path(out).expanduser() if out else None
    if path and path.exists() and (not path.is_dir() or any(path.iterdir())):
        resume = f", or continue it with --resume {out}" if (path / CONFIG_FILE).exists() else ""
        raise InputError(f"{out} exists and is not empty. Choose another --out{resume}.")


def require_resumable(config: Config, main_stage: str) -> None:
    """Refuses a run that could only start over, and so overwrite what it has achieved."""
    folder = RunFolder(Path(str(config.run.out)), config.saving, is_writer=False)
    path = folder.path
    last, best, in_float = (path / f"{name}.safetensors" for name in ("last", "best", "float"))
    is_finished = (path / SUMMARY_FILE).exists()
    trained = {each["stage"] for each in read_records(path / METRICS_FILE) if each["kind"] != "val"}
    if config.training.epochs and (is_finished or last.exists() or best.exists()):
        trained.add(main_stage)
    if not all(folder.state_file(stage).exists() for stage in trained):
        problem = f"{path} has trained, but its state is not in resume/, so it can't be resumed."
    elif is_finished and not trained:
        problem = f"{path} is finished and has no training to resume."
    else:
        return
    model = next((file for file in (last, best, in_float) if file.exists()), None)
    start = f"--from {model}" if model else f"with --recipe {path / CONFIG_FILE}"
    raise InputError(f"{problem} Start a new run {start}.")


def claim(config: Config) -> Path:
    """Makes the folder of a new run, and writes its settings there."""
    require_free(config.run.out)
    path = folder_for(config, "mixed" if config.precision.budget else config.quantization.bits)
    with atomic(path / CONFIG_FILE) as scratch:
        scratch.write_text(config.to_yaml(), encoding="utf-8")
    return path


def folder_for(config: Config, kind: str) -> Path:
    """The one that the user named, or else a new one, called after the data and `kind`."""
    if config.run.out:
        return Path(config.run.out).expanduser()
    data = re.sub(r"[^\w-]+", "-", Path(str(config.run.data)).absolute().stem)
    return new_folder(f"{data}-{kind}")


def new_folder(name: str) -> Path:
    """Makes runs/NAME, or else runs/NAME-2 and so on."""
    Path("runs").mkdir(exist_ok=True)
    for number in count(1):
        path = Path("runs", name if number == 1 else f"{name}-{number}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path


@dataclass(frozen=True)
class RunFolder:
    path: Path
    saving: Saving
    is_writer: bool
    """Whether this process is the one that writes."""

    @property
    def calibrated(self) -> Path:
        return self.path / "calibrated.safetensors"

    def state_file(self, stage: str) -> Path:
        return self.path / "resume" / f"{stage}.safetensors"

    def save(self, q: QuantizedModel, name: str) -> None:
        if not self.is_writer or self.saving.no_checkpoints:
            return
        path = self.path / f"{name}.safetensors"
        try:
            save(q, path)
        except (OSError, SafetensorError) as error:
            raise RunError(
                f"Can't write {path}: {error}. Earlier checkpoints are intact."
            ) from error

    def save_progress(self, q: QuantizedModel, epoch: int | None, is_best: bool) -> None:
        """Writes the last model, and whichever others the rules keep."""
        self.save(q, "last")
        if is_best:
            self.save(q, "best")
        if epoch is None:
            return
        if self.saving.keep_last or self._is_milestone(epoch):
            self.save(q, f"epoch-{epoch}")
        expired = epoch - self.saving.keep_last
        if self.saving.keep_last and not self._is_milestone(expired):
            (self.path / f"epoch-{expired}.safetensors").unlink(missing_ok=True)

    def _is_milestone(self, epoch: int) -> bool:
        return bool(self.saving.keep_every) and epoch % self.saving.keep_every == 0

    def write_summary(self, summary: dict[str, Any]) -> None:
        with atomic(self.path / SUMMARY_FILE) as scratch:
            scratch.write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")

    def sweep(self) -> None:
        """Removes the half-written files that a killed process left."""
        for folder in (self.path, self.path / "resume") if self.is_writer else ():
            for leftover in folder.glob(".*.partial"):
                leftover.unlink()

    def release(self) -> None:
        """Frees a folder that has only settings in it, so that a corrected command can use it."""
        if self.is_writer and [file.name for file in self.path.iterdir()] == [CONFIG_FILE]:
            (self.path / CONFIG_FILE).unlink()
