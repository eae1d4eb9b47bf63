import random

import pytest
from safetensors.numpy import load_file

from bittrue.data.pack import pack
from bittrue.data.splits import open_data, open_for_evaluation
from bittrue.errors import InputError


@pytest.fixture
def photos(tmp_path, make_classes):
    make_classes(tmp_path / "photos/train", cat=5, dog=5)
    make_classes(tmp_path / "photos/test", dog=2)
    return tmp_path / "photos"


def test_a_pack_reads_like_its_folder(photos, tmp_path, labelled):
    steps = []
    summary = pack(photos, tmp_path / "p.pack", size=20, progress=lambda *step: steps.append(step))
    assert (summary.images, steps[-1]) == (12, (12, 12))
    packed, folder = open_data(summary.path, seed=3), open_data(photos, seed=3)
    for split in ("train", "val", "test"):
        assert labelled(getattr(packed, split)) == labelled(getattr(folder, split))
    assert packed.test.picture(1).shape == (20, 24, 3)
    assert load_file(summary.path)["pixels"].size == 12 * 20 * 24 * 3


def test_a_pack_never_overwrites_or_stays_half_written(photos, tmp_path):
    (tmp_path / "taken").write_text("mine")
    with pytest.raises(InputError, match="exists already"):
        pack(photos, tmp_path / "taken")
    (photos / "test/dog/001.jpg").write_bytes(b"")
    with pytest.raises(InputError, match="damaged"):
        pack(photos, tmp_path / "p.pack")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["photos", "taken"]


def test_damaged_images_are_left_out(tmp_path, make_classes):
    photos = make_classes(tmp_path / "photos", cat=100)
    (photos / "cat/004.jpg").write_bytes(b"")
    summary = pack(photos, tmp_path / "p.pack")
    assert summary.damaged == {"cat/004.jpg": "the file is empty"}
    assert len(open_for_evaluation(summary.path)) == summary.images == 99


def test_a_newer_pack_says_so(photos, tmp_path):
    path = pack(photos, tmp_path / "p.pack").path
    path.write_bytes(path.read_bytes().replace(b'"bittrue_pack": "1"', b'"bittrue_pack": "2"'))
    with pytest.raises(InputError, match="version '2'"):
        open_data(path)


def test_a_corrupt_pack_is_refused_or_keeps_its_labels(photos, tmp_path, labelled):
    path = pack(photos, tmp_path / "p.pack", size=4).path
    data, expected = path.read_bytes(), labelled(open_data(path).train)
    chance, refused = random.Random(0), 0
    for trial in range(400):
        broken = bytearray(data)
        place = chance.randrange(-1300, 260) % len(data)  # Pixels, index and header.
        if trial % 4:
            broken[place] = chance.choice([*b"019-", chance.randrange(256)])
        else:
            del broken[place:]
        (path := tmp_path / f"{trial}.pack").write_bytes(broken)
        try:
            images = open_data(path).train
        except InputError:
            refused += 1
        else:
            assert labelled(images) == expected
            assert all(images.picture(index).shape == (4, 4, 3) for index in range(len(images)))
    assert 200 < refused < 400
