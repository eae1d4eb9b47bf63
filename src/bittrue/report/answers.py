"""Which classes and which photos the deployed model answers otherwise than the float one."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bittrue.data.images import ImageSet
from bittrue.data.transforms import Picture

MOST_CLASSES, MOST_PHOTOS = 20, 24
THUMBNAIL = 128


@dataclass(frozen=True)
class Answers:
    images: ImageSet
    """In the order of the answers."""
    names: Sequence[str]
    """What to call each of the model's outputs."""
    in_float: NDArray[np.int64]
    deployed: NDArray[np.int64]

    @property
    def truth(self) -> NDArray[np.int64]:
        """The labels or, where there are none, the float model's answers."""
        return self.images.labels if self.images.classes else self.in_float

    def changes(self) -> dict[str, Any]:
        was_right, is_right = self.in_float == self.truth, self.deployed == self.truth
        gain = is_right.astype(int) - was_right
        changed = np.flatnonzero(self.in_float != self.deployed)
        return {
            "changed": len(changed),
            "lost": int((gain < 0).sum()),
            "gained": int((gain > 0).sum()),
            **self._classes(was_right, is_right),
            "photos": self._photos(changed, gain),
        }

    def _classes(self, was_right: NDArray[np.bool_], is_right: NDArray[np.bool_]) -> dict[str, Any]:
        totals, before, after = (
            np.bincount(self.truth, weights).astype(int) for weights in (None, was_right, is_right)
        )
        moved = np.flatnonzero(before != after).tolist()
        furthest = sorted(moved, key=lambda k: -abs(after[k] - before[k]))[:MOST_CLASSES]
        rows = [
            {
                "name": self.names[k],
                "images": int(totals[k]),
                "float": int(before[k]),
                "deployed": int(after[k]),
            }
            for k in sorted(furthest, key=lambda k: after[k] - before[k])
        ]
        return {"classes": rows, "classes_changed": len(moved)}

    def _photos(self, changed: NDArray[np.intp], gain: NDArray[np.int64]) -> list[dict[str, Any]]:
        # Spread evenly, so that they show losses and gains in their true proportion.
        ordered = sorted(changed.tolist(), key=lambda index: gain[index])
        spread = np.linspace(0, len(ordered), min(len(ordered), MOST_PHOTOS), endpoint=False)
        return [
            {
                "file": self.images.name(index),
                "label": self.names[self.truth[index]] if self.images.classes else None,
                "float": self.names[self.in_float[index]],
                "deployed": self.names[self.deployed[index]],
                "gain": int(gain[index]),
                "jpeg": _thumbnail(picture),
            }
            for index in (ordered[int(position)] for position in spread)
            if (picture := self.images.picture(index, THUMBNAIL)) is not None
        ]


def _thumbnail(picture: Picture) -> str:
    image, file = Image.fromarray(picture), BytesIO()
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(file, "JPEG", quality=85 if max(image.size) == THUMBNAIL else 98)
    return base64.b64encode(file.getvalue()).decode()
