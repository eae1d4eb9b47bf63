import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset
from torchvision import datasets, transforms

from bittrue.data.memory import from_dataset, synthetic
from bittrue.data.splits import open_data, open_for_evaluation
from bittrue.errors import InputError


@pytest.mark.parametrize(
    "transform", [None, np.asarray, transforms.PILToTensor(), transforms.ToTensor()]
)
def test_a_dataset_gives_the_same_pictures_as_its_folder(tmp_path, make_classes, transform):
    folder = open_for_evaluation(make_classes(tmp_path, cat=2, dog=1))
    images = from_dataset(datasets.ImageFolder(tmp_path, transform))
    assert (images.classes, list(images.labels)) == (["cat", "dog"], [0, 0, 1])
    np.testing.assert_array_equal(images.picture(2), folder.picture(2))


def test_datasets_without_targets():
    images = from_dataset(TensorDataset(torch.ones(2, 1, 4, 4), torch.tensor([2, 0])))
    assert (images.classes, list(images.labels)) == (["0", "1", "2"], [2, 0])
    assert (images.picture(0) == 255).all()
    with pytest.raises(InputError, match="normalisation"):
        from_dataset(TensorDataset(-torch.ones(2, 3, 4, 4), torch.tensor([0, 1])))


def test_synthetic_images_are_finite_in_number_and_fixed():
    images = synthetic(3, 7)
    assert list(images.labels) == [0, 1, 2, 0, 1, 2, 0]
    np.testing.assert_array_equal(images.picture(5), synthetic(3, 7).picture(5))
    assert not np.array_equal(images.picture(0), images.picture(3))
    assert len(open_data("synthetic").val.classes) == 1000
