"""From an image file to the RGB picture that a viewer shows."""

import io
import math
import os
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from bittrue.data.transforms import Picture
from bittrue.errors import InputError
from bittrue.preprocessing import Preprocessing

MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 2**30
BACKGROUND = (255, 255, 255)

HEIC_ENDINGS = (".heic", ".heif")
ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".gif", ".bmp", ".jp2"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", *HEIC_ENDINGS),
)
# Named, because Pillow would hand some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000", "HEIF")


class DamagedImage(Exception):
    """An image that cannot be read. Its text is the reason."""


def detail(preprocessing: Preprocessing) -> int:
    """The shorter side beyond which a photo holds more than this model can see."""
    return round(2 * max(preprocessing.size) / preprocessing.crop_pct)


def require_decoder(name: str) -> None:
    """Stops at a HEIC photo that would otherwise be skipped as damaged."""
    if name.lower().endswith(HEIC_ENDINGS) and "HEIF" not in _formats():
        raise InputError(f"{name!r} is a HEIC photo. To read it: pip install 'bittrue[heic]'")


def read_bytes(path: str | Path, offset: int = 0, size: int | None = None) -> bytes:
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (a Path costs as much as a small read)
            size = os.fstat(file.fileno()).st_size if size is None else size
            if size > MAX_FILE_BYTES:
                raise DamagedImage(f"the file is over the limit of {MAX_FILE_BYTES:,} bytes")
            file.seek(offset)
            return file.read(size)
    except OSError as error:
        raise DamagedImage(error.strerror) from None


def decode(data: bytes, side: int | None = None) -> Picture:
    """A JPEG may come back at a half, a quarter or an eighth, if its sides still reach `side`."""
    try:
        image = open_image(data)
        if is_plain_jpeg(image):
            factor = next((f for f in (8, 4, 2) if side and min(image.size) >= f * side), 1)
            width, height = (math.ceil(length / factor) for length in image.size)
            # It refuses harmless flaws too, such as stray bytes; Pillow then decides.
            with suppress(ValueError):
                picture = simplejpeg.decode_jpeg(data, min_height=height, min_width=width)
                return _upright(picture, orientation(image))
        return to_picture(image)
    except UnidentifiedImageError:
        raise DamagedImage("not an image" if data else "the file is empty") from None
    except Exception as error:  # Decoders answer bad bytes with a dozen kinds of exception.
        raise DamagedImage(str(error).rstrip(".\n") or type(error).__name__) from None


def open_image(data: bytes) -> Image.Image:
    """Reads the header only."""
    image = Image.open(io.BytesIO(data), formats=_formats())
    if image.width * image.height > MAX_PIXELS:
        raise DamagedImage(
            f"{image.width} x {image.height} pixels is over the limit of {MAX_PIXELS:,}"
        )
    return image


def is_plain_jpeg(image: Image.Image) -> bool:
    return image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L")


def orientation(image: Image.Image) -> object:
    """The EXIF orientation; 1 is upright. A broken EXIF block does not spoil a photo."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:
        return 1


def to_picture(image: Image.Image) -> Picture:
    """Any Pillow image as upright 8-bit RGB, with transparency on `BACKGROUND`."""
    image.load()  # TIFF turns itself upright here, and drops its tag.
    turn = orientation(image)
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, BACKGROUND)
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return _upright(np.asarray(image.convert("RGB")), turn)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scales deep grey, which Pillow's own conversion clips."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    grey = np.nan_to_num(values.astype(np.float32) * (255 / white)).round().clip(0, 255)
    result = Image.fromarray(grey.astype(np.uint8))
    if "transparency" in image.info:
        result.putalpha(Image.fromarray(values != image.info["transparency"]))
    return result


def _upright(picture: Picture, turn: object) -> Picture:
    if turn in (5, 6, 7, 8):
        picture = picture.transpose(1, 0, 2)
    if turn in (2, 3, 6, 7):
        picture = picture[:, ::-1]
    if turn in (3, 4, 7, 8):
        picture = picture[::-1]
    return np.ascontiguousarray(picture)


@cache
def _formats() -> tuple[str, ...]:
    if find_spec("pillow_heif"):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    return tuple(name for name in FORMATS if name in Image.OPEN)
