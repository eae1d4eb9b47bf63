"""What an exported file says about itself, so that it can be used without its checkpoint."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from bittrue.errors import InputError
from bittrue.graph.model import QuantizedModel
from bittrue.options import from_keywords
from bittrue.preprocessing import Preprocessing
from bittrue.targets.target import Target

VERSION = 1
OUTPUT = "logits"


@dataclass(frozen=True)
class Metadata:
    target: Target
    bits: str
    classes: list[str] | None = None
    preprocessing: Preprocessing | None = None

    @staticmethod
    def of(q: QuantizedModel) -> "Metadata":
        return Metadata(q.target, q.scheme.bits, q.classes, q.preprocessing)

    def entries(self) -> dict[str, str]:
        entries = {
            "bittrue": {"version": VERSION, "target": asdict(self.target), "bits": self.bits},
            "classes": self.classes,
            "preprocessing": self.preprocessing and asdict(self.preprocessing),
        }
        return {key: json.dumps(value) for key, value in entries.items() if value}

    @staticmethod
    def read(entries: Mapping[str, str]) -> "Metadata":
        ours = json.loads(entries["bittrue"])
        if ours["version"] > VERSION:
            raise InputError("The file was written by a newer bittrue. Upgrade to read it.")
        classes, preprocessing = (
            json.loads(entries.get(key, "null")) for key in ("classes", "preprocessing")
        )
        preprocessing = preprocessing and Preprocessing(**preprocessing)
        return Metadata(from_keywords(Target, ours["target"]), ours["bits"], classes, preprocessing)
