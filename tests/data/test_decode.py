import io
import struct
import tarfile
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from bittrue.data import decode as decoding
from bittrue.data.decode import DamagedImage, decode, read_bytes
from bittrue.data.loader import Loader
from bittrue.data.pack import pack
from bittrue.data.splits import open_for_evaluation
from bittrue.data.transforms import centre_crop, normalise
from bittrue.errors import InputError
from bittrue.preprocessing import Preprocessing


def saved(image: Image.Image, format: str, **options) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def turned(orientation: int) -> Image.Exif:
    exif = Image.Exif()
    exif[274] = orientation
    return exif


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(photo, format, orientation):
    data = saved(photo(), format, exif=turned(orientation))
    shown = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert shown.size == ((40, 48) if orientation > 4 else (48, 40))
    np.testing.assert_array_equal(decode(data), shown)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled(format):
    deep = Image.fromarray(np.array([[0, 257, 128 * 257, 65535]], np.uint16))
    assert decode(saved(deep, format))[0].tolist() == [[v] * 3 for v in (0, 1, 128, 255)]


def test_transparency_lies_on_white():
    rgba = Image.fromarray(np.array([[[9, 9, 9, 0], [0, 0, 0, 51], [1, 2, 3, 255]]], np.uint8))
    assert decode(saved(rgba, "PNG"))[0].tolist() == [[255] * 3, [204] * 3, [1, 2, 3]]
    for dtype, grey in ((np.uint8, 7), (np.uint16, 7 * 257)):
        keyed = saved(Image.fromarray(np.array([[3, grey]], dtype)), "PNG", transparency=3)
        assert decode(keyed)[0].tolist() == [[255] * 3, [7] * 3]


def test_cmyk_and_first_frame():
    red, blue = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    np.testing.assert_array_equal(decode(saved(red.convert("CMYK"), "JPEG", quality=100)), red)
    np.testing.assert_array_equal(decode(saved(red, "GIF", append_images=[blue])), red)


def test_stray_bytes_in_a_jpeg_do_no_harm(photo):
    data = saved(photo(), "JPEG")
    flawed = data.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1)
    np.testing.assert_array_equal(decode(flawed), decode(data))


def test_large_jpegs_are_decoded_small(photo):
    assert decode(saved(photo(size=(1001, 803)), "JPEG"), side=150).shape == (201, 251, 3)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_damage_is_noticed(photo, format):
    data = saved(photo(size=(200, 200)), format)
    for broken in (b"", b"<html>404</html>", data[: len(data) // 2]):
        with pytest.raises(DamagedImage):
            decode(broken)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(photo, side):
    data = saved(photo(), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(DamagedImage, match="limit"):
        decode(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def test_a_file_that_has_gone_is_damaged(tmp_path):
    with pytest.raises(DamagedImage, match="No such file"):
        read_bytes(tmp_path / "gone.jpg")


def test_heic(tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    image = Image.new("RGB", (64, 32), "white")
    image.paste("black", (0, 0, 32, 32))
    pillow_heif.from_pillow(image).save(tmp_path / "a.HEIC", exif=turned(6).tobytes())
    picture = open_for_evaluation(tmp_path).picture(0)
    assert picture.shape == (64, 32, 3)
    assert picture[:24].max() < 64 < 192 < picture[40:].min()


def test_heic_without_the_extra_names_it(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_formats", lambda: ("JPEG",))
    (tmp_path / "a.HEIC").touch()
    with pytest.raises(InputError, match=r"bittrue\[heic\]"):
        open_for_evaluation(tmp_path)


def test_folders_packs_shards_and_predict_see_the_same(tmp_path, photo, everything):
    files = {
        "cmyk.jpg": saved(photo().convert("CMYK"), "JPEG"),
        "deep.png": saved(Image.fromarray(np.array(photo().convert("L"), np.uint16) * 257), "PNG"),
        "dot.png": saved(photo(size=(1, 1)), "PNG"),
        "grey.jpg": saved(photo().convert("L"), "JPEG"),
        "palette.gif": saved(photo(), "GIF", transparency=0),
        "png.JPEG": saved(photo().convert("LA"), "PNG"),
        "strip.png": saved(photo(size=(30_000, 1)), "PNG"),
        "turned.jpg": saved(photo(), "JPEG", exif=turned(6), progressive=True),
    }
    folder = tmp_path / "photos"
    folder.mkdir()
    with tarfile.open(tmp_path / "photos.tar", "w") as tar:
        for name, data in files.items():
            (folder / name).write_bytes(data)
            tar.add(folder / name, name)
    preprocessing = Preprocessing(size=(72, 72))
    crops = np.stack([centre_crop(decode(data), preprocessing) for data in files.values()])
    expected = normalise(torch.from_numpy(crops), preprocessing)
    for source in (folder, tmp_path / "photos.tar", pack(folder, tmp_path / "p.pack").path):
        loader = Loader(open_for_evaluation(source), preprocessing, batch_size=3)
        assert torch.equal(everything(loader)[0], expected)
