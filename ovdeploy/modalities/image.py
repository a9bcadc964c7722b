"""Encodes an image, given as a file, bytes, a Pillow image or pixels, as the model's tensor."""

from __future__ import annotations

import dataclasses
import io
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from ovdeploy.errors import InputError, gist, reject_lfs_pointer
from ovdeploy.modalities.base import Encoded, ItemEncoder, Modality, is_open_file, read_stream
from ovdeploy.modalities.orientation import upright
from ovdeploy.modalities.pillow_internals import first_webp_frame
from ovdeploy.modalities.transparency import on_page
from ovdeploy.results import added_field
from ovdeploy.signature import Array, Tensors, format_shape, to_array

if TYPE_CHECKING:
    from ovdeploy.modalities.deep_images import DeepImage

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")
COLORS = ("RGB", "BGR", "L")
# Ready tensors whose range is off by this factor did not come from the preprocessing.
_WRONG_SCALE = 20
# The side of the thumbnail by which near-copies are found.
_THUMBNAIL = 32
_LETTERBOX_GREY = 114
MAX_PIXELS = 120_000_000
# In the `info` of an image that was shrunk while it was decoded: its file's upright height and width, and the part
# of the image that those cover.
_SHRUNK_FROM = "ovdeploy shrunk from"


@dataclass(frozen=True)
class ImagePreprocessing(Modality):
    """The modality of a model that takes an image: it resizes, crops the centre, scales to 0–1 and normalises.

    Sizes are (height, width).
    """

    # One number is the shorter side, with the aspect ratio kept; two are the exact size.
    resize: int | tuple[int, int] | None = None
    longest_side: int | None = None
    crop: tuple[int, int] | None = None
    interpolation: str = "bilinear"
    color: str = "RGB"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    layout: str = "NCHW"
    # The graph normalises by itself, and takes uint8 pixels.
    embedded: bool = False
    # Libraries round differently. torchvision cuts the longer side down and rounds the crop's
    # offset; transformers rounds the offset down.
    rounding: str = "torchvision"
    kind: str = "image"
    # The values of black and white in images of more than eight bits.
    pixel_range: tuple[float, float] | None = added_field(None)
    # Fit the whole image into `resize`, at its "centre" or in its top left "corner", and fill the rest with grey.
    letterbox: str | None = added_field(None)
    # The JPEG decoder shrinks a large photo by 2, 4 or 8 as it reads, to no less than the resized size.
    fast_decode: bool = added_field(False)
    # Where the size follows the image's own, each side is resized to the nearest multiple of these.
    stride: tuple[int, int] | None = added_field(None)
    # Reach the next multiple with black at the right and the bottom, in place of resizing.
    pads: bool = added_field(False)

    suffixes = frozenset(
        {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
    )
    columns = (*Modality.columns, "imagepath", "imgpath", "image", "img", "imagename")

    def __post_init__(self) -> None:
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, self.channels) or not all(map(math.isfinite, values)):
                raise InputError(
                    f"{name} is {_numbers(values)}, but the model's images have {self.channels} "
                    "channel(s): give one finite number, or one for each channel."
                )
        if min(self.std) <= 0:
            raise InputError(f"std is {_numbers(self.std)}; every value must be above zero.")
        if self.interpolation not in INTERPOLATIONS or self.color not in COLORS:
            raise InputError(f"Unknown interpolation '{self.interpolation}' or colour '{self.color}'.")
        if self.letterbox and (
            self.letterbox not in ("centre", "corner") or self.crop or not isinstance(self.resize, tuple)
        ):
            raise InputError("--letterbox needs a size to fit images into, such as --resize 640, and no --crop.")
        if self.stride and min(self.stride) < 1:
            raise InputError(f"The stride is {_numbers(self.stride)}; every value must be at least 1.")
        if self.fast_decode and not self.resize:
            raise InputError("--fast-decode shrinks photos towards the size of --resize, and this model has none.")

    @property
    def image_steps(self) -> ImagePreprocessing:
        return self

    @property
    def channels(self) -> int:
        return 1 if self.color == "L" else 3

    @property
    def size(self) -> tuple[int, int] | None:
        """Return the height and width of every encoded image, or None if they depend on the image."""
        return self.crop or (self.resize if isinstance(self.resize, tuple) else None)

    @property
    def size_axes(self) -> slice:
        """Return where the height and the width are among the axes of a batch."""
        return slice(1, 3) if self.layout == "NHWC" else slice(2, 4)

    def shape_at(self, size: tuple[int, int]) -> tuple[int, ...]:
        """Return the shape of an encoded image of this height and width, without a batch axis."""
        return (*size, self.channels) if self.layout == "NHWC" else (self.channels, *size)

    def trimmed(self, geometry: Geometry, shapes: Sequence[Sequence[int]]) -> Geometry:
        """Return a letterbox's geometry for the smallest of these input shapes that holds the resized image.

        The shapes have no batch axis. If none holds the image, the geometry stays as it is.
        """
        sizes = ((shape[0], shape[1]) if self.layout == "NHWC" else (shape[1], shape[2]) for shape in shapes)
        holding = [size for size in sizes if size[0] >= geometry.resized[0] and size[1] >= geometry.resized[1]]
        if not (holding and self.letterbox):
            return geometry
        height, width = min(holding, key=math.prod)
        if self.letterbox == "corner":
            return dataclasses.replace(geometry, size=(height, width))
        rows, columns = geometry.resized
        top = -((height - rows) // 2)
        left = -((width - columns) // 2)
        return dataclasses.replace(geometry, top=top, left=left, size=(height, width))

    @property
    def padding(self) -> int:
        """Return the grey level that fills the parts of the input which the image does not cover."""
        return _LETTERBOX_GREY if self.letterbox else 0

    def geometry(self, height: int, width: int) -> Geometry:
        """Return how an image of this size is resized and cropped."""
        return geometry_for(self, height, width)

    def placed(self, band: Image.Image, geometry: Geometry) -> Image.Image:
        """Return an image, or one plane of it, resized and cropped or padded as `geometry` says."""
        return place(band, geometry, Image.Resampling[self.interpolation.upper()], self.padding)

    def __str__(self) -> str:
        steps = ["greyscale" if self.color == "L" else self.color]
        if self.fast_decode:
            steps.append("fast JPEG decoding")
        if self.pixel_range:
            steps.append(f"pixel range {_numbers(self.pixel_range)}")
        steps += self._size_steps()
        if self.stride and not self.size:
            steps.append(f"{'pad' if self.pads else 'resize'} to multiples of {self.stride[0]}×{self.stride[1]}")
        if not any(self.mean) and np.allclose(self.std, 1 / 255, rtol=1e-3):
            steps.append("values in 0–255")
        elif any(self.mean) or set(self.std) != {1.0}:
            steps.append(f"mean {_numbers(self.mean)}, std {_numbers(self.std)}")
        else:
            steps.append("values in 0–1")
        return "; ".join(steps) + (" (normalised in the graph)" if self.embedded else "")

    def _size_steps(self) -> list[str]:
        """Return the steps that change an image's size, in words."""
        steps = []
        if isinstance(self.resize, tuple):
            how, where = ("letterbox", f", {self.letterbox}") if self.letterbox else ("resize", "")
            steps.append(f"{how} to {self.resize[0]}×{self.resize[1]} ({self.interpolation}{where})")
        elif self.resize:
            limit = f", longer at most {self.longest_side}" if self.longest_side else ""
            steps.append(f"shorter side to {self.resize}{limit} ({self.interpolation})")
        if self.crop:
            steps.append(f"centre crop {self.crop[0]}×{self.crop[1]}")
        return steps

    def encode(self, item: Any, encoder: ItemEncoder, *, bgr: bool = False, **options: Any) -> Encoded:
        image = open_image(item, bgr=bgr, shrink_for=self if self.fast_decode else None)
        if not isinstance(image, Image.Image):
            image.check_range(self.pixel_range, _name_of(item))
            image.report_range(self.pixel_range, encoder.warned)
            image = image if self.pixel_range else image.eight_bit(None, _name_of(item))
        target = encoder.inputs[0]
        tensor, geometry = preprocess_image(image, self, target.other_shapes)
        tensor = tensor[None] if len(target.shape) == 4 else tensor
        return Encoded({target.name: tensor.astype(target.dtype, copy=False)}, geometry)

    def features(self, inputs: Tensors) -> Array:
        """Return a thumbnail of an encoded image as a vector, in which noise and a small shift make
        little difference.
        """
        (image,) = inputs.values()
        for axis in (-3, -2) if self.layout == "NHWC" else (-2, -1):
            if (size := image.shape[axis]) > _THUMBNAIL:
                starts = np.linspace(0, size, _THUMBNAIL, endpoint=False).astype(int)
                image = np.add.reduceat(image, starts, axis, np.float32) * (_THUMBNAIL / size)
        return image.ravel().astype(np.float32, copy=False)

    def item_in(self, value: Any) -> Any:
        if not self.holds_items(value):
            return super().item_in(value)
        pixels = to_array(value)
        channels_first = pixels.ndim == 3 and pixels.shape[0] in (1, 3) and pixels.shape[2] not in (1, 3, 4)
        return pixels.transpose(1, 2, 0) if channels_first else pixels

    def holds_items(self, array: Any) -> bool:
        return str(getattr(array, "dtype", "")).endswith(("uint8", "int16" if self.pixel_range else "uint16"))

    def is_one_item(self, value: Any) -> bool:
        shape = tuple(getattr(value, "shape", ()))
        if len(shape) == 3 and shape[1:] != (self.size if self.color == "L" else None):
            # Otherwise it is a stack of greyscale images.
            return shape[2] in (1, 3, 4) or (shape[0] == 3 and self.color != "L")
        return len(shape) == 2 or is_open_file(value) or super().is_one_item(value)

    def is_batch(self, shape: Sequence[int]) -> bool:
        # Three axes are one colour image, or a batch of greyscale ones.
        return len(shape) == 4 or (len(shape) == 3 and self.color == "L" and 1 not in shape and shape[2] != 3)

    def check_range(self, low: float, high: float) -> None:
        mean = np.array(self.mean)
        std = np.array(self.std)
        least = float((-mean / std).min())
        most = float(((1 - mean) / std).max())
        seen = (
            f"The tensors in the data run from {low:.3g} to {high:.3g}, and the bundle's preprocessing gives "
            f"{least + 0:.3g} to {most:.3g}"
        )
        if not 1 / _WRONG_SCALE < (high - low) / (most - least) < _WRONG_SCALE:
            raise InputError(
                f"{seen}: their scale does not fit. Give uint8 images or tensors as the model takes them; if the model "
                "does take these, export it with the --mean and --std that produce them."
            )
        if least < -0.5 and low >= 0 and high <= 1:
            raise InputError(
                f"{seen}: they lack its normalisation. Give uint8 images, or normalise the tensors; if the model does "
                "take values from 0 to 1, export it with --mean 0 --std 1."
            )


def _numbers(values: tuple[float, ...]) -> str:
    return ",".join(f"{value:.6g}" for value in values)


@dataclass(frozen=True)
class Geometry:
    """Records how an image was resized and cropped, so that answers can be mapped back to it. Sizes are (height,
    width).
    """

    original: tuple[int, int]
    resized: tuple[int, int]
    top: int
    left: int
    size: tuple[int, int]


def load_image(source: Any, pixel_range: tuple[float, float] | None = None) -> Image.Image:
    """Open an image as an upright one of 8 bits, in RGB or greyscale."""
    image = open_image(source)
    if isinstance(image, Image.Image):
        return image
    image.check_range(pixel_range, _name_of(source))
    return image.eight_bit(pixel_range, _name_of(source))


def image_to_show(source: Any) -> Image.Image:
    """Open an image for display, upright and in 8 bits. One of more bits is stretched over its own range of values."""
    image = open_image(source)
    return image if isinstance(image, Image.Image) else image.stretched()


def open_image(
    source: Any, *, bgr: bool = False, shrink_for: ImagePreprocessing | None = None
) -> Image.Image | DeepImage:
    """Open a file, bytes, a Pillow image or pixels as an upright image: a `DeepImage` if it has more than 8 bits.

    `bgr` says that an array's channels are in BGR order. With `shrink_for`, a large JPEG is decoded at a smaller size
    that still suffices for that preprocessing. Raise InputError if the source is no readable image.
    """
    if isinstance(source, ImageFile.ImageFile) and source.tile and not source.tell() and has_deep_colour(source):
        # Pillow has not read it yet, and would keep only 8 bits.
        source = read_stream(source.fp)
    if isinstance(source, Image.Image):
        return _deep().of_grey(source) if source.mode[0] in "IF" else _rgb_or_grey(upright(source))
    if isinstance(source, str | os.PathLike):
        return _decode(source, os.fspath(source), shrink_for)
    if isinstance(source, bytes | bytearray | memoryview):
        return _decode(io.BytesIO(source), "The data", shrink_for)
    if hasattr(source, "read"):
        return _decode(io.BytesIO(read_stream(source)), _name_of(source), shrink_for)
    pixels = to_array(source)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    is_image = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (3, 4))
    if pixels.dtype.name not in ("uint8", "uint16", "int16") or not is_image or not pixels.size:
        raise InputError(
            f"An image must be a file, bytes, a Pillow image or uint8 pixels of shape [height, width, 3]; "
            f"got {pixels.dtype} {format_shape(pixels.shape)}. Call the predictor itself with ready tensors."
        )
    if bgr and pixels.dtype == np.uint8 and pixels.shape[2:] == (3,):
        # Pillow swaps the channels as it copies them, several times as fast as NumPy.
        return Image.frombytes(
            "RGB", (pixels.shape[1], pixels.shape[0]), np.ascontiguousarray(pixels).data, "raw", "BGR"
        )
    if bgr and pixels.ndim == 3:
        pixels = np.dstack([pixels[..., 2::-1], pixels[..., 3:]])
    return _rgb_or_grey(Image.fromarray(pixels)) if pixels.dtype == np.uint8 else _deep().of_pixels(pixels)


def _name_of(source: Any) -> str:
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    return os.fspath(name) if isinstance(name, str | os.PathLike) else "The data"


def _deep() -> type[DeepImage]:
    """Return the class of images with more than 8 bits, importing it only when such an image is met."""
    from ovdeploy.modalities.deep_images import DeepImage

    return DeepImage


def _decode(file: Any, name: str, shrink_for: ImagePreprocessing | None) -> Image.Image | DeepImage:
    """Decode an image file, refusing one that is too large, unsafe or damaged."""
    try:
        with Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width}×{image.height} is over the limit of {MAX_PIXELS:,} pixels")
            # Pillow hands this format to Ghostscript, which would run the file as a program.
            if image.format == "EPS":
                raise ValueError("PostScript is not accepted")
            if image.mode[0] in "IF":
                return _deep().of_grey(image)
            if has_deep_colour(image):
                return _deep().of_colour(image, file)
            if shrink_for and image.format in ("JPEG", "MPO"):
                _shrink(image, shrink_for)
            turned = upright(first_webp_frame(image) if image.format == "WEBP" else image)
        # A large photo's first copy is freed before the next one is made.
        del image
        return _rgb_or_grey(turned)
    except FileNotFoundError as error:
        raise InputError(f"{name} does not exist.") from error
    except UnidentifiedImageError as error:
        if not isinstance(file, io.BytesIO):
            reject_lfs_pointer(file)
        raise InputError(f"{name} is not an image that Pillow can read.") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"{name} cannot be read as an image: {gist(error)}.") from error


def _shrink(image: Image.Image, spec: ImagePreprocessing) -> None:
    """Have the JPEG decoder shrink a photo as it reads, to no less than the size that `spec` resizes it to."""
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    order = 1 if orientation in (5, 6, 7, 8) else -1
    height, width = image.size[::order]
    rows, columns = geometry_for(spec, height, width).resized
    if drafted := image.draft(None, (rows, columns) if order == 1 else (columns, rows)):
        # The last row and column may stand for fewer pixels than the rest. That is ignored if EXIF rotates the photo.
        image.info[_SHRUNK_FROM] = (height, width), drafted[1] if orientation == 1 else None


def has_deep_colour(image: Any) -> bool:
    """Tell whether a file has colour channels of 16 bits, which Pillow's mode does not show."""
    if not image.mode.startswith("RGB"):
        return False
    if image.format == "PNG":
        return ";16" in str(image.tile)
    if image.format == "PPM":
        return bool(image.tile[0].codec_name == "ppm" and image.tile[0].args[-1] == 65535)
    return 16 in getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, ())


def _rgb_or_grey(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        return on_page(image)
    return image if image.mode in ("RGB", "L") else image.convert("RGB")


def geometry_for(spec: ImagePreprocessing, height: int, width: int) -> Geometry:
    """Return how the preprocessing resizes and crops an image of this size."""
    if spec.letterbox and spec.size:
        scale = min(spec.size[0] / height, spec.size[1] / width)
        is_centred = spec.letterbox == "centre"
        # Ultralytics rounds to the nearest pixel, and YOLOX down.
        rows, columns = (
            max(round(side * scale) if is_centred else int(side * scale + 1e-9), 1) for side in (height, width)
        )
        top = -((spec.size[0] - rows) // 2) if is_centred else 0
        left = -((spec.size[1] - columns) // 2) if is_centred else 0
        return Geometry(original=(height, width), resized=(rows, columns), top=top, left=left, size=spec.size)
    resized = _resized(spec, height, width)
    if spec.stride and not spec.size:
        whole = math.ceil if spec.pads else round
        rows, columns = (max(whole(side / step), 1) * step for side, step in zip(resized, spec.stride, strict=True))
        size = rows, columns
        return Geometry(original=(height, width), resized=resized if spec.pads else size, top=0, left=0, size=size)
    size = spec.crop or resized
    margins = [(whole - part) / 2 for whole, part in zip(resized, size, strict=True)]
    top, left = (round(m) if spec.rounding == "torchvision" and m > 0 else int(m) for m in margins)
    return Geometry(original=(height, width), resized=resized, top=top, left=left, size=size)


def _resized(spec: ImagePreprocessing, height: int, width: int) -> tuple[int, int]:
    """Return the height and width of an image after resizing, and before any crop."""
    if not isinstance(spec.resize, int):
        return spec.resize or (height, width)
    short, long = sorted((height, width))
    new_short = spec.resize
    new_long = int(spec.resize * long / short)
    if spec.longest_side and spec.resize * long / short > spec.longest_side:
        exact = spec.longest_side * short / long
        new_short = max(round(exact), 1)
        new_long = long if new_short == short else int(exact * long / short)
    if new_short * new_long > MAX_PIXELS:
        raise InputError(f"A {width}×{height} image would be over {MAX_PIXELS:,} pixels when resized.")
    return (new_short, new_long) if height <= width else (new_long, new_short)


def place(image: Image.Image, geometry: Geometry, resampling: Image.Resampling, fill: int = 0) -> Image.Image:
    """Resize and crop an image as `geometry` says. Where the crop is larger than the image, the rest is `fill`."""
    _, part = image.info.get(_SHRUNK_FROM, (None, None))
    image = image.resize(geometry.resized[::-1], resampling, part)
    if geometry.size == geometry.resized:
        return image
    canvas = Image.new(image.mode, geometry.size[::-1], (fill,) * 3 if image.mode == "RGB" else fill)
    canvas.paste(image, (-geometry.left, -geometry.top))
    return canvas


def preprocess_image(
    image: Image.Image | DeepImage, spec: ImagePreprocessing, other_shapes: Sequence[Sequence[int]] = ()
) -> tuple[Array, Geometry]:
    """Return an image's tensor, without a batch axis, and how the image was resized and cropped.

    A letterboxed image gets the smallest of `other_shapes` that holds it, if one does.
    """
    mode = "L" if spec.color == "L" else "RGB"
    if isinstance(image, Image.Image):
        bands = [image if image.mode == mode else image.convert(mode)]
    else:
        bands = image.bands(spec.pixel_range, spec.channels)
    original, _ = bands[0].info.get(_SHRUNK_FROM, (bands[0].size[::-1], None))
    geometry = spec.trimmed(spec.geometry(*original), other_shapes)
    placed = [spec.placed(band, geometry) for band in bands]
    if bands[0].mode == mode:
        channels = [_channel(placed[0], name) for name in mode]
    else:
        channels = [np.asarray(band).clip(0, 255) for band in placed] * (spec.channels // len(bands))
    channels = channels[::-1] if spec.color == "BGR" else channels
    if spec.embedded:
        pixels = np.dstack(channels)
        return (pixels if pixels.dtype == np.uint8 else np.rint(pixels).astype(np.uint8)), geometry
    planes = np.empty((spec.channels, *geometry.size), np.float32)
    means, stds = (values * (spec.channels // len(values)) for values in (spec.mean, spec.std))
    # In float32 and in torchvision's order, so that the tensor equals the one that the model was validated on.
    for plane, channel, mean, std in zip(planes, channels, means, stds, strict=True):
        plane[...] = channel
        plane /= np.float32(255)
        if mean:
            plane -= np.float32(mean)
        if std != 1:
            plane /= np.float32(std)
    return (planes.transpose(1, 2, 0) if spec.layout == "NHWC" else planes), geometry


def _channel(image: Image.Image, name: str) -> Array:
    """Return one channel of an 8-bit image, such as "R", with one copy where `split` would take two."""
    return np.frombuffer(image.tobytes("raw", name), np.uint8).reshape(image.height, image.width)
