"""What a model sees of each image: decoded, cropped and augmented, still as uint8."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from bittrue.data import transforms
from bittrue.data.decode import detail
from bittrue.data.images import ImageSet
from bittrue.data.settings import DataSettings
from bittrue.data.transforms import Picture
from bittrue.errors import InputError
from bittrue.preprocessing import SMALL_SIDE, Preprocessing

DRAWS = transforms.CROP_DRAWS + 1
"""Random numbers for each training image. The last decides the flip."""
SKIPPED = -1


@dataclass(frozen=True)
class Order:
    """Images to be loaded, and the memory that receives them."""

    indices: NDArray[np.int64]
    """A damaged image's entry becomes its stand-in's, or `SKIPPED`."""
    draws: NDArray[np.float64]
    pixels: Picture

    def __getitem__(self, part: slice) -> Self:
        return type(self)(self.indices[part], self.draws[part], self.pixels[part])


class Views:
    def __init__(
        self, images: ImageSet, preprocessing: Preprocessing, train: bool, settings: DataSettings
    ) -> None:
        self.images, self.preprocessing, self.train = images, preprocessing, train
        self.flips = train and settings.flip
        self.random_crops = train and max(preprocessing.size) > SMALL_SIDE
        self._side = detail(preprocessing)
        # Each image has an equal share of the cache, so a large set leaves it empty.
        self._share = settings.cache_mb * 2**20 // max(len(images), 1)
        self._cache: dict[int, Picture] = {}

    def fill(self, order: Order) -> None:
        """Carries out an order, in place."""
        self.load(order)
        if self.train and not self.random_crops:
            order.pixels[:] = transforms.pad_and_crop(order.pixels, order.draws)
            flipped = self.flipped(order.draws)
            order.pixels[flipped] = transforms.mirror(order.pixels[flipped])

    def load(self, order: Order) -> None:
        """The work that is done image by image."""
        for slot, index in enumerate(order.indices.tolist()):
            picture = self._picture(index)
            if picture is None:
                order.indices[slot], picture = self._stand_in(index)
            if picture is not None:
                order.pixels[slot] = self._crop(picture, order.draws[slot])

    def flipped(self, draws: NDArray[np.float64]) -> NDArray[np.bool_]:
        return (draws[..., -1] < 0.5) & self.flips

    def _crop(self, picture: Picture, draws: NDArray[np.float64]) -> Picture:
        if not self.random_crops:
            return picture
        box = transforms.random_box(picture.shape, draws.tolist())
        size, interpolation = self.preprocessing.size, self.preprocessing.interpolation
        picture = transforms.resize(box.cut(picture), size, interpolation)
        return transforms.mirror(picture) if self.flipped(draws) else picture

    def _picture(self, index: int) -> Picture | None:
        """All the work that is the same in every epoch."""
        picture = self._cache.get(index)
        if picture is None and (picture := self.images.picture(index, self._side)) is not None:
            if not self.random_crops:
                picture = transforms.centre_crop(picture, self.preprocessing)
            if picture.nbytes <= self._share:
                self._cache[index] = picture
        return picture

    def _stand_in(self, index: int) -> tuple[int, Picture | None]:
        """Training takes the next sound image, so that every rank keeps full batches."""
        if not self.train:
            return SKIPPED, None
        for step in range(1, len(self.images)):
            other = (index + step) % len(self.images)
            if (picture := self._picture(other)) is not None:
                return other, picture
        raise InputError(f"Every training image is damaged: {list(self.images.damaged)[:5]}.")
