"""From a picture (uint8 RGB; height, width, channel) to a model's input."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from bittrue.preprocessing import Interpolation, Preprocessing

Picture = NDArray[np.uint8]

CROP_ATTEMPTS = 10
CROP_DRAWS = 2 + 2 * CROP_ATTEMPTS
"""The random numbers that `random_box` uses."""
MAX_ASPECT = 8


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def cut(self, picture: Picture) -> Picture:
        return picture[self.top : self.top + self.height, self.left : self.left + self.width]


def resize(picture: Picture, size: tuple[int, int], interpolation: Interpolation) -> Picture:
    """Antialiased like Pillow's, but faster. Always returns new, contiguous memory."""
    picture = np.array(picture, order="C")
    if picture.shape[:2] == size:
        return picture
    # NumPy makes the views, because each torch call lets go of the GIL and queues for it again.
    batch = torch.from_numpy(picture.reshape(1, *picture.shape).transpose(0, 3, 1, 2))
    if interpolation == "nearest":
        batch = F.interpolate(batch, size, mode="nearest-exact")
    else:
        batch = F.interpolate(batch, size, mode=interpolation, antialias=True)
    return np.ascontiguousarray(batch.numpy()[0].transpose(1, 2, 0))


def centred(shape: Sequence[int], height: int, width: int) -> Box:
    height, width = min(height, shape[0]), min(width, shape[1])
    return Box(round((shape[0] - height) / 2), round((shape[1] - width) / 2), height, width)


def covering_size(shape: Sequence[int], preprocessing: Preprocessing) -> tuple[int, int]:
    """The size to which evaluation resizes a picture, rounded as timm and torchvision do."""
    # The small term keeps 224 / (224 / 232) from landing below 232.
    height, width = (int(side / preprocessing.crop_pct + 1e-6) for side in preprocessing.size)
    return max(height, width * shape[0] // shape[1]), max(width, height * shape[1] // shape[0])


def centre_crop(picture: Picture, preprocessing: Preprocessing) -> Picture:
    """The evaluation view: resize, keeping the shape, then cut out the middle."""
    # A thin strip would otherwise be enlarged to gigabytes, nearly all of it to be cut off.
    longest = MAX_ASPECT * min(picture.shape[:2]) * max(preprocessing.size)
    longest //= min(preprocessing.size)
    picture = centred(picture.shape, longest, longest).cut(picture)
    size = covering_size(picture.shape, preprocessing)
    picture = resize(picture, size, preprocessing.interpolation)
    return centred(size, *preprocessing.size).cut(picture).copy()


def random_box(shape: Sequence[int], draws: Sequence[float]) -> Box:
    """Inception's crop: 8 to 100% of the area, with sides in a ratio of 3:4 to 4:3."""
    rows, columns = shape[:2]
    for attempt in range(2, CROP_DRAWS, 2):
        area = rows * columns * (0.08 + 0.92 * draws[attempt])
        aspect = (4 / 3) ** (2 * draws[attempt + 1] - 1)
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= rows and 0 < width <= columns:
            top, left = draws[0] * (rows - height + 1), draws[1] * (columns - width + 1)
            return Box(int(top), int(left), height, width)
    return centred(shape, round(columns * 4 / 3), round(rows * 4 / 3))


def pad_and_crop(batch: Picture, draws: NDArray[np.float64]) -> Picture:
    """Shifts each picture of a batch by up to an eighth of its side, over black."""
    count, height, width, _ = batch.shape
    pad = min(height, width) // 8
    padded = np.zeros((count, height + 2 * pad, width + 2 * pad, 3), np.uint8)
    padded[:, pad : pad + height, pad : pad + width] = batch
    windows = np.lib.stride_tricks.sliding_window_view(padded, (1, height, width, 3))
    top, left = (draws[:, :2] * (2 * pad + 1)).astype(np.intp).T
    return windows[np.arange(count), top, left, 0, 0]


def mirror(pictures: Picture) -> Picture:
    # NumPy's reversed copy is ten times slower.
    return torch.from_numpy(pictures).flip(-2).numpy()


def normalise(batch: Tensor, preprocessing: Preprocessing, out: Tensor | None = None) -> Tensor:
    """uint8 RGB NHWC to float32 NCHW, in channels-last memory on the same device."""
    if len(preprocessing.mean) == 1:
        red, green, blue = batch.int().unbind(3)  # Pillow's luma, to the bit
        batch = ((red * 19595 + green * 38470 + blue * 7471 + 32768) >> 16)[..., None]
    elif preprocessing.channel_order == "bgr":
        batch = batch.flip(3)
    scale, shift = _row_constants(preprocessing, batch.device)
    floats = batch.float() if out is None else out.copy_(batch)
    floats.view(-1, len(scale)).mul_(scale).add_(shift)
    return floats.permute(0, 3, 1, 2)


@cache
def _row_constants(preprocessing: Preprocessing, device: torch.device) -> tuple[Tensor, Tensor]:
    """Scale and shift for a whole row of pixels: an inner loop of three would not vectorise."""
    mean, std = (np.tile(c, preprocessing.size[1]) for c in (preprocessing.mean, preprocessing.std))
    scale, shift = torch.tensor(np.stack([1 / (255 * std), -mean / std])).float().to(device)
    return scale, shift
