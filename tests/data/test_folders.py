import shutil

import numpy as np
import pytest

from bittrue.data.settings import DataSettings
from bittrue.data.splits import open_data, open_for_evaluation
from bittrue.errors import InputError


def test_junk_makes_no_difference(tmp_path, make_classes, labelled):
    expected = labelled(open_for_evaluation(make_classes(tmp_path, cat=2, dog=2)))
    junk = ".DS_Store cat/._000.jpg __MACOSX/cat/000.jpg dog/Thumbs.db LICENSE.txt notes/a.txt"
    for name in [*junk.split(), ".ipynb_checkpoints/a.jpg", "cat/.ipynb_checkpoints/a.jpg"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    images = open_for_evaluation(tmp_path)
    assert (labelled(images), images.classes) == (expected, ["cat", "dog"])


def test_nesting_links_and_odd_names(tmp_path, make_classes, photo, labelled):
    root = make_classes(tmp_path / "photos", cat=1)
    (root / "cat/summer 2020").mkdir()
    photo().save(root / "cat/summer 2020/été.JPG")
    (root / "cat/up").symlink_to(root)
    (root / "cafe\u0301").symlink_to(make_classes(tmp_path / "elsewhere", x=1) / "x")
    images = open_for_evaluation(root)
    assert labelled(images) == {
        "cafe\u0301/000.jpg": "café",
        "cat/000.jpg": "cat",
        "cat/summer 2020/été.JPG": "cat",
    }
    assert all(images.picture(index) is not None for index in range(3))


@pytest.mark.parametrize("name", ["val", "Valid", "VALIDATION"])
def test_labels_follow_names(tmp_path, make_classes, name):
    make_classes(tmp_path / "Train", ant=2, bee=2, cat=2)
    make_classes(tmp_path / name, cat=1)
    make_classes(tmp_path / "test", bee=3)
    data = open_data(tmp_path, seed=0)
    assert (len(data.train), list(data.val.labels), list(data.test.labels)) == (6, [2], [1] * 3)
    assert open_for_evaluation(tmp_path).classes == ["cat"]
    make_classes(tmp_path / name, cats=1)
    with pytest.raises(InputError, match=r"'cats'.*such as 'cat'"):
        open_data(tmp_path, seed=0)


def test_validation_never_comes_from_test(tmp_path, make_classes):
    make_classes(tmp_path / "train", ant=30, bee=10, cat=1)
    make_classes(tmp_path / "test", ant=2)

    def names(images):
        return {images.name(index) for index in range(len(images))}

    data = open_data(tmp_path, seed=0)
    assert np.bincount(data.val.labels).tolist() == [3, 1]
    assert len(names(data.train) | names(data.val)) == len(data.train) + len(data.val) == 41
    assert names(data.val) == names(open_data(tmp_path, seed=0).val)
    assert names(data.val) != names(open_data(tmp_path, seed=1).val)
    assert open_data(tmp_path, settings=DataSettings(val_fraction=0)).val is None
    shutil.rmtree(tmp_path / "train")
    assert names(open_for_evaluation(tmp_path)) == names(data.test)
    assert len(open_for_evaluation(tmp_path / "test")) == 2


@pytest.mark.parametrize("classes", [["bus", "train"], ["invalid", "valid"]])
def test_a_class_may_be_named_like_a_split(tmp_path, make_classes, classes):
    assert open_data(make_classes(tmp_path, **dict.fromkeys(classes, 2))).train.classes == classes


def test_loose_images_have_no_labels(tmp_path, make_classes):
    make_classes(tmp_path / "train", ant=2, bee=2)
    make_classes(tmp_path, test=3)
    images = open_for_evaluation(tmp_path / "test")
    assert (images.classes, list(images.with_classes(["a"]).labels)) == ([], [-1] * 3)
    assert open_data(tmp_path).test is None
    assert open_for_evaluation(tmp_path).classes == ["ant", "bee"]


def test_mistakes_get_a_message(tmp_path, make_classes):
    (tmp_path / "cat").mkdir()
    (tmp_path / "notes.txt").write_text("hello")
    for source, message in (("", "no images"), ("gone", "no folder"), ("notes.txt", "not a")):
        with pytest.raises(InputError, match=message):
            open_data(tmp_path / source)
    make_classes(tmp_path / "train", ant=1)
    make_classes(tmp_path, samples=1)
    with pytest.raises(InputError, match="a split, or a class"):
        open_data(tmp_path)
