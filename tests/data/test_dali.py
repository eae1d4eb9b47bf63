import sys

import pytest
import torch
from PIL import Image

from bittrue.data.loader import Loader
from bittrue.data.memory import synthetic
from bittrue.data.settings import DataSettings
from bittrue.data.splits import open_for_evaluation
from bittrue.errors import InputError
from bittrue.preprocessing import Preprocessing

GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["dali-cpu", pytest.param("dali-gpu", marks=GPU)])
@pytest.mark.parametrize(("train", "side"), [(False, 72), (True, 72), (True, 32)])
def test_dali_sees_what_the_native_path_sees(
    tmp_path, make_classes, photo, everything, backend, train, side
):
    pytest.importorskip("nvidia.dali")
    make_classes(tmp_path, size=(320, 240), cat=100, dog=100)
    exif = Image.Exif()
    exif[274] = 6
    photo().save(tmp_path / "cat/000.jpg", exif=exif)
    photo().convert("CMYK").save(tmp_path / "cat/001.jpg")
    photo().convert("RGBA").save(tmp_path / "cat/002.jpg", "PNG")
    photo(size=(320, 240)).convert("L").save(tmp_path / "cat/003.jpg")
    data = (tmp_path / "dog/000.jpg").read_bytes()
    (tmp_path / "dog/000.jpg").write_bytes(data[: len(data) // 2])
    (tmp_path / "dog/001.jpg").write_bytes(data.replace(b"\xff\xc4\0\x1f\0", b"\xff\xc4\0\x1f\x0f"))

    def run(backend):
        loader = Loader(
            open_for_evaluation(tmp_path),
            Preprocessing(size=(side, side), mean=(0,) * 3, std=(1 / 255,) * 3),
            batch_size=8,
            train=train,
            settings=DataSettings(data_backend=backend),
            device="cuda" if backend == "dali-gpu" else "cpu",
        )
        images, labels = everything(loader)
        return images.cpu(), labels.tolist(), list(loader.damaged)

    (expected, *facts), (actual, *dali_facts) = run("native"), run(backend)
    assert dali_facts == facts
    assert facts[1] == ["dog/000.jpg", "dog/001.jpg"]
    # The filters round differently. A wrong crop, flip or turn is off by tens of grey levels.
    error = (actual - expected).abs().mean((1, 2, 3))
    assert 0 < error.max() < 1.5


def test_what_dali_cannot_do_is_refused(tmp_path, make_classes, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    files = open_for_evaluation(make_classes(tmp_path, cat=1))
    for images, backend, message in (
        (files, "dali-cpu", r"bittrue\[dali\]"),
        (files, "dali-gpu", "needs a CUDA device"),
        (synthetic(2, 2), "dali-cpu", "decoded already"),
    ):
        with pytest.raises(InputError, match=message):
            settings = DataSettings(data_backend=backend)
            Loader(images, Preprocessing(), batch_size=1, settings=settings)
