import numpy as np
import pytest
import timm.data
import torch
from PIL import Image

from bittrue.data import transforms
from bittrue.data.order import Shuffle
from bittrue.preprocessing import Preprocessing


@pytest.mark.parametrize("shape", [(500, 375), (227, 227), (101, 333)])
@pytest.mark.parametrize(("crop_pct", "interpolation"), [(0.95, "bicubic"), (0.875, "bilinear")])
def test_evaluation_matches_timm(photo, shape, crop_pct, interpolation):
    image = photo(size=(60, 50)).resize(shape, Image.Resampling.NEAREST)
    theirs = timm.data.create_transform(
        224, crop_pct=crop_pct, interpolation=interpolation, normalize=False
    )(image)
    preprocessing = Preprocessing(crop_pct=crop_pct, interpolation=interpolation)
    ours = transforms.centre_crop(np.asarray(image), preprocessing)
    # torch's filter has 16-bit coefficients and Pillow's 22-bit ones, in each of two passes.
    assert np.abs(ours.astype(int) - theirs.permute(1, 2, 0).numpy()).max() <= 2


def test_normalise_orders_channels_and_makes_grey(photo):
    image = photo(size=(6, 4))
    batch = torch.tensor(np.asarray(image))[None]
    bgr = Preprocessing(size=(4, 6), mean=(0.1, 0.2, 0.3), std=(1, 2, 4), channel_order="bgr")
    expected = (batch.flip(3) / 255 - torch.tensor(bgr.mean)) / torch.tensor(bgr.std)
    torch.testing.assert_close(transforms.normalise(batch, bgr), expected.permute(0, 3, 1, 2))
    grey = Preprocessing(size=(4, 6), mean=(0,), std=(1 / 255,))
    np.testing.assert_array_equal(transforms.normalise(batch, grey)[0], [image.convert("L")])


@pytest.mark.parametrize("shape", [(375, 500), (1, 1), (2, 900)])
def test_random_boxes_lie_inside(shape):
    for draws in Shuffle(1, 0, 0).draws(np.arange(300), transforms.CROP_DRAWS):
        box = transforms.random_box(shape, draws)
        assert 0 <= box.top < box.top + box.height <= shape[0]
        assert 0 <= box.left < box.left + box.width <= shape[1]


def test_pad_and_crop_reaches_every_shift():
    batch = np.zeros((2000, 32, 32, 3), np.uint8)
    batch[:, 16, 16] = 255
    shifted = transforms.pad_and_crop(batch, Shuffle(1, 0, 0).draws(np.arange(2000), 2))
    places = {(row, column) for _, row, column in np.argwhere(shifted[..., 0]).tolist()}
    assert places == {(row, column) for row in range(12, 21) for column in range(12, 21)}
