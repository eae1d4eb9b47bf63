import io
import tarfile

import pytest

from bittrue.data.splits import open_data, open_for_evaluation
from bittrue.errors import InputError


@pytest.fixture
def shard(tmp_path, photo):
    def shard(name: str, labels: list[str], ending: str = "cls", mode: str = "w"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        with tarfile.open(tmp_path / name, mode) as tar:
            for number, label in enumerate(labels):
                photo(number).save(jpeg := io.BytesIO(), "JPEG")
                members = {f"{number}.jpg": jpeg.getvalue(), f"{number}.{ending}": label.encode()}
                for member, data in (members | {f"._{number}.jpg": b"junk"}).items():
                    info = tarfile.TarInfo(f"./{member}")
                    info.size = len(data)
                    tar.addfile(info, io.BytesIO(data))
        return tmp_path / name

    return shard


@pytest.mark.parametrize("separator", ["-", "/"])
def test_a_folder_of_shards(tmp_path, shard, separator):
    shard(f"train{separator}00.tar", ["0", "2"])
    shard(f"train{separator}01.tar", ["1\n"])
    shard(f"validation{separator}00.tar", ['{"label": 2}'], "json")
    data = open_data(tmp_path)
    assert (list(data.train.labels), list(data.val.labels)) == ([0, 2, 1], [2])
    (tmp_path / "classes.txt").write_text("rose\ndaisy\ntulip\n")
    assert open_data(tmp_path).val.classes == ["rose", "daisy", "tulip"]


def test_patterns(tmp_path, shard):
    for number in range(3):
        shard(f"part-0{number}.tar", ["a", "b"])
    assert len(open_for_evaluation(tmp_path / "part-{00..01}.tar")) == 4
    assert len(open_for_evaluation(tmp_path / "part-*.tar")) == 6
    with pytest.raises(InputError, match=r"no shard.*part-03"):
        open_for_evaluation(tmp_path / "part-{00..03}.tar")


def test_broken_shards_are_refused(shard):
    path = shard("a.tar", ["0", "1"])
    data = path.read_bytes()
    for length in range(0, len(data.rstrip(b"\0")), 256):
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match="not a whole"):
            open_data(path)
    with pytest.raises(InputError, match="uncompressed"):
        open_data(shard("b.tar.gz", ["0"], mode="w:gz"))
    with pytest.raises(InputError, match=r"1\.jpg' has no label"):
        open_data(shard("c.tar", ["0", ""]))
