"""The records of a stage: in memory, in `metrics.jsonl` and in TensorBoard."""

import json
from pathlib import Path
from typing import Any

from bittrue.errors import InputError
from bittrue.files import atomic

VERSION = 1
METRICS_FILE = "metrics.jsonl"
PLACE = ("version", "stage", "kind", "epoch", "step")


def check_tensorboard() -> None:
    try:
        import tensorboard  # noqa: F401
    except ImportError as error:
        raise InputError(
            "TensorBoard is not installed: pip install 'bittrue[tensorboard]'"
        ) from error


class History:
    """With no folder, records stay in memory only."""

    def __init__(self, stage: str, folder: Path | None = None, tensorboard: bool = False) -> None:
        self.stage = stage
        self.records: list[dict[str, Any]] = []
        self.file = folder / METRICS_FILE if folder else None
        self.events = folder / "tensorboard" / stage if folder and tensorboard else None
        self._writer: Any = None

    def begin(self, kept: int, step: int) -> None:
        """Drops what this stage logged after its first `kept` records, as that is done again."""
        if self.file and self.file.exists():
            records = read_records(self.file)
            self.records = [record for record in records if record["stage"] == self.stage][:kept]
            others = [record for record in records if record["stage"] != self.stage]
            with atomic(self.file) as scratch:
                scratch.write_text("".join(map(_line, others + self.records)), encoding="utf-8")
        if self.events:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(str(self.events), purge_step=step + 1)

    def add(self, kind: str, epoch: int, step: int, figures: dict[str, Any]) -> None:
        record = dict(zip(PLACE, (VERSION, self.stage, kind, epoch, step), strict=True)) | figures
        self.records.append(record)
        if self.file:
            with self.file.open("a", encoding="utf-8") as file:
                file.write(_line(record))
        for name, value in figures.items() if self._writer else ():
            self._writer.add_scalar(f"{kind}/{name}", value, step)

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def read_records(file: Path) -> list[dict[str, Any]]:
    # What follows the last line break was cut off by a crash.
    lines = file.read_text(encoding="utf-8").split("\n")[:-1] if file.exists() else []
    return [json.loads(line) for line in lines]


def _line(record: dict[str, Any]) -> str:
    return json.dumps(record) + "\n"
