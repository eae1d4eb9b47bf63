import subprocess
import sys

import pytest
import torch

from bittrue.data.loader import Loader
from bittrue.data.memory import synthetic
from bittrue.data.settings import DataSettings
from bittrue.data.splits import open_data, open_for_evaluation
from bittrue.errors import InputError
from bittrue.preprocessing import Preprocessing

SMALL = Preprocessing(size=(16, 16), crop_pct=1)
LARGE = Preprocessing(size=(72, 72))
both_sizes = pytest.mark.parametrize("preprocessing", [SMALL, LARGE], ids=["small", "large"])


@pytest.fixture(scope="module")
def images(tmp_path_factory, make_classes):
    return open_for_evaluation(make_classes(tmp_path_factory.mktemp("photos"), cat=13, dog=11))


def training(images, preprocessing=SMALL, epoch=(1,), **options) -> Loader:
    loader = Loader(images, preprocessing, train=True, **{"batch_size": 4} | options)
    loader.set_epoch(*epoch)
    return loader


@both_sizes
def test_batches_have_the_promised_form(images, preprocessing):
    loader = training(images, preprocessing, batch_size=5)
    batches = list(loader)
    assert len(batches) == len(loader) == 4
    for batch, labels in batches:
        assert batch.shape == (5, 3, *preprocessing.size)
        assert batch.is_contiguous(memory_format=torch.channels_last)
        assert (batch.dtype, labels.dtype) == (torch.float32, torch.int64)


@both_sizes
def test_training_depends_on_seed_and_epoch_alone(images, preprocessing, everything):
    def run(**options):
        return everything(training(images, preprocessing, **options))[0]

    expected = run()
    assert torch.equal(run(batch_size=3), expected)
    assert torch.equal(run(epoch=(1, 7, 19)), expected[7:19])
    for settings in (DataSettings(workers=0), DataSettings(workers=3, cache_mb=0)):
        assert torch.equal(run(settings=settings), expected)
    for rank in range(3):
        part = expected.unflatten(0, (4, 3, 2))[:, rank].flatten(0, 1)
        assert torch.equal(run(batch_size=2, rank=rank, world_size=3), part)
    assert not torch.equal(run(seed=1), expected)
    assert not torch.equal(run(epoch=(2,)), expected)


@both_sizes
def test_the_cache_and_resuming_spare_decoding(images, preprocessing, everything, monkeypatch):
    rows, read = [], images.store.read
    monkeypatch.setattr(images.store, "read", lambda row, side: rows.append(row) or read(row, side))
    loader = training(images, preprocessing, epoch=(1, 16))
    first = everything(loader)[0]
    assert torch.equal(everything(loader)[0], first)
    assert len(rows) == 8


def test_a_long_epoch_goes_on_through_new_permutations(images):
    loader = training(images, LARGE, epoch=(0, 0, 48), batch_size=16)
    indices, batches = zip(*((loader.indices.tolist(), x) for x, _ in loader), strict=True)
    indices = [index for batch in indices for index in batch]
    assert sorted(indices[:24]) == sorted(indices[24:]) == list(range(24))
    assert indices[:24] != indices[24:]
    assert len(torch.cat(batches).unique(dim=0)) > 24


@both_sizes
def test_no_flip(images, preprocessing, everything):
    flipped = everything(training(images, preprocessing))[0]
    plain = everything(training(images, preprocessing, settings=DataSettings(flip=False)))[0]
    mirrored = (flipped == plain.flip(3)).flatten(1).all(1)
    assert 4 < mirrored.sum() < 20
    assert torch.equal(flipped[~mirrored], plain[~mirrored])


@pytest.mark.parametrize(("count", "world_size"), [(11, 1), (11, 2), (11, 3), (1, 2)])
def test_evaluation_gives_each_image_once(images, count, world_size):
    few, seen = images.subset(count, seed=0), []
    for rank in range(world_size):
        loader = Loader(few, SMALL, batch_size=2, rank=rank, world_size=world_size)
        batches = [(loader.indices.tolist(), labels.tolist()) for _, labels in loader]
        assert len(batches) == len(loader)
        seen += [pair for batch in batches for pair in zip(*batch, strict=True)]
    assert sorted(seen) == list(enumerate(few.labels))


def test_global_state_is_left_alone(images):
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    list(training(images, LARGE))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads


def test_damaged_images_are_named_and_ranks_stay_in_step(tmp_path, make_classes, caplog):
    make_classes(tmp_path, cat=100, dog=100)
    (tmp_path / "cat/099.jpg").write_bytes(b"")
    (tmp_path / "dog/007.jpg").write_bytes((tmp_path / "dog/007.jpg").read_bytes()[:700])
    images = open_for_evaluation(tmp_path)
    loader = Loader(images, SMALL, batch_size=1)
    assert sum(len(labels) for _, labels in loader) == 198
    assert list(loader.damaged) == ["cat/099.jpg", "dog/007.jpg"]
    assert "'cat/099.jpg': the file is empty" in caplog.text
    labels = [y for r in (0, 1) for _, y in training(images, batch_size=10, rank=r, world_size=2)]
    assert [len(batch) for batch in labels] == [10] * 20
    assert torch.cat(labels).sum() == 101  # The last cat's stand-in is a dog, and says so.

    (tmp_path / "dog/008.jpg").write_text("not a photo")
    with pytest.raises(InputError, match=r"More than 1% of 200.*dog/008"):
        list(Loader(open_for_evaluation(tmp_path), SMALL, batch_size=8))


def test_one_damaged_image_does_not_sink_a_held_out_part(tmp_path, make_classes, everything):
    val = open_data(make_classes(tmp_path, cat=60, dog=60), seed=0).val
    (tmp_path / val.name(0)).write_bytes(b"")
    assert len(everything(Loader(val, SMALL, batch_size=8))[1]) == len(val) - 1 == 11


def test_other_devices_receive_bytes():
    batch, labels = next(iter(Loader(synthetic(3, 6), LARGE, batch_size=4, device="meta")))
    assert (batch.device.type, labels.device.type) == ("meta", "meta")
    assert batch.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_gives_the_same_batches(images, everything):
    on_gpu = everything(training(images, LARGE, device="cuda"))
    for actual, expected in zip(on_gpu, everything(training(images, LARGE)), strict=True):
        assert actual.is_cuda
        assert torch.equal(actual.cpu(), expected)


@pytest.mark.heavy
def test_an_abandoned_epoch_lets_the_process_end():
    script = (
        "from bittrue.data.loader import *; from bittrue.data.memory import synthetic\n"
        "batches = iter(Loader(synthetic(), Preprocessing(), batch_size=64)); next(batches)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, b"")


def test_settings_import_without_torch():
    script = "import sys, bittrue.data.settings, bittrue.models.settings; print(list(sys.modules))"
    assert b"'torch'" not in subprocess.check_output([sys.executable, "-c", script])
