"""Changes a graph, its manifest and ready tensors to a smaller image size."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np
import openvino as ov
from openvino import opset13
from PIL import Image

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.errors import InputError
from ovdeploy.graph.nodes import constant_values, stored_constant
from ovdeploy.graph.tokens import VisionTransformer, has_attention_blocks, key_of, shapes_at
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.signature import Array, Signature, Tensors
from ovdeploy.tasks.abilities import ListsObjects
from ovdeploy.tasks.answers import gives_pixels
from ovdeploy.tasks.base import Task

# Height and width.
Size = tuple[int, int]
# Networks halve their input about five times, and kernels waste their vectors on odd sizes.
_LARGEST_STEP = 32


def preprocessing_of(manifest: Manifest) -> tuple[ImagePreprocessing, Size]:
    """Return a model's image preprocessing and its size, or raise InputError with why it cannot be made smaller."""
    images = manifest.modality.image_steps
    inputs = manifest.signature.inputs
    if images is None or len(inputs) > 1 or len(inputs[0].shape) != 4:
        raise InputError("it does not take one image, with preprocessing that could follow")
    if images.size is None:
        raise InputError("its preprocessing gives no fixed size; export it with a smaller --resize")
    if gives_pixels(Task.of(manifest)):
        raise InputError("its outputs are pixels, and would become smaller too")
    return images, images.size


def smaller_sides(model: ov.Model, manifest: Manifest) -> list[int]:
    """Return the smaller lengths to try for the input image's shorter side, in falling order down to half of it."""
    side = min(preprocessing_of(manifest)[1])
    step = step_between_sizes(model, manifest)
    return [smaller for smaller in range((side - 1) // step * step, 0, -step) if 2 * smaller >= side]


def size_for(side: int, model: ov.Model, manifest: Manifest) -> Size:
    """Return the input's height and width when its shorter side is `side`, keeping about the same aspect ratio.

    Raise InputError if `side` is longer than the model's present shorter side.
    """
    size = preprocessing_of(manifest)[1]
    step = step_between_sizes(model, manifest)
    if side > min(size):
        raise InputError(f"its shorter side is {min(size)}, so {side} is not smaller")

    def scaled(length: int) -> int:
        return side if length == min(size) else max(round(length * side / min(size) / step) * step, side)

    return scaled(size[0]), scaled(size[1])


def resized_manifest(manifest: Manifest, size: Size, graph: ov.Model) -> Manifest:
    """Return the manifest for the resized `graph`, whose preprocessing shows the same part of each image as before."""
    images = _resized_preprocessing(manifest, size)
    return dataclasses.replace(manifest, preprocessing=images, signature=_resized_signature(manifest, size, graph))


def _resized_preprocessing(manifest: Manifest, size: Size) -> ImagePreprocessing:
    """Return the manifest's preprocessing with each of its lengths scaled, so that it ends at `size`."""
    images, old = preprocessing_of(manifest)
    if images.resize is None and images.crop:
        raise InputError("its preprocessing only crops, so a smaller input would see less of the image")
    down = size[0] / old[0]
    across = size[1] / old[1]
    resize = images.resize or old
    if isinstance(resize, int):
        resize = round(resize * max(down, across))
    else:
        resize = round(resize[0] * down), round(resize[1] * across)
    longest_side = images.longest_side and round(images.longest_side * max(down, across))
    return dataclasses.replace(images, resize=resize, longest_side=longest_side, crop=images.crop and size)


def _resized_signature(manifest: Manifest, size: Size, graph: ov.Model) -> Signature:
    """Return the manifest's signature with the shapes of the resized graph. An output's free axes stay free."""
    resized = Signature.of(graph)
    (image,) = manifest.signature.inputs
    example = list(image.example_shape or ())
    if example:
        example[_axes(manifest)] = size
    image = dataclasses.replace(image, shape=resized.inputs[0].shape, example_shape=tuple(example) or None)
    outputs = []
    for old, new in zip(manifest.signature.outputs, resized.outputs, strict=True):
        lengths = zip(old.shape, new.shape or old.shape, strict=True)
        outputs.append(dataclasses.replace(old, shape=tuple(before and after for before, after in lengths)))
    return dataclasses.replace(manifest.signature, inputs=(image,), outputs=tuple(outputs))


def resized_graph(model: ov.Model, manifest: Manifest, size: Size) -> ov.Model:
    """Return a copy of the graph that takes images of `size`. Raise InputError if it cannot take that size."""
    old = preprocessing_of(manifest)[1]
    axes = _axes(manifest)
    shape = list(model.input(0).get_partial_shape())
    resized = model.clone()
    if all(side.is_dynamic for side in shape[axes]):
        return resized
    transformer = _transformer(resized)
    if transformer:
        _fit_patches(transformer, old, size)
    _pool_globally(resized)
    shape[axes] = map(ov.Dimension, size)
    try:
        if transformer:
            # `reshape` would first check the old size against the new counts.
            resized.get_parameters()[0].set_partial_shape(ov.PartialShape(shape))
            resized.validate_nodes_and_infer_types()
        resized.reshape({0: ov.PartialShape(shape)})
        # A reshape to a fixed width would silently move the difference into a free batch.
        before, after = (shapes_at(graph, 2) for graph in (model, resized))
    except (RuntimeError, InputError) as error:
        journal.log.info("The graph takes no other size: %s", error)
        raise InputError(f"its graph holds only for {old[0]}×{old[1]} images; export it at a smaller size") from error
    # A detector finds fewer objects in a smaller image, so only its batch must stay.
    kept = 1 if isinstance(Task.of(manifest), ListsObjects) else None
    for key in (key_of(result.output(0)) for result in model.get_results()):
        if before.get(key, ())[:kept] != after.get(key, ())[:kept]:
            raise InputError("its outputs are per token or pixel, and would change their shape")
    return resized


def resampled_inputs(inputs: Tensors, manifest: Manifest) -> Tensors:
    """Return ready input tensors, scaled to the size that this manifest's preprocessing gives."""
    images, size = preprocessing_of(manifest)
    ((name, pixels),) = inputs.items()
    planes = _resampled(pixels.transpose(0, 3, 1, 2) if images.layout == "NHWC" else pixels, size, images.interpolation)
    if images.layout == "NHWC":
        planes = planes.transpose(0, 2, 3, 1)
    if pixels.dtype == np.uint8:
        planes = np.rint(planes).clip(0, 255)
    return {name: np.ascontiguousarray(planes, pixels.dtype)}


def _axes(manifest: Manifest) -> slice:
    """Return where the height and the width are among the input's axes."""
    return preprocessing_of(manifest)[0].size_axes


def _transformer(model: ov.Model) -> VisionTransformer | None:
    """Return the model as a vision transformer, or None if it is not one.

    A network that only has some attention in it gives None too, since its graph may well take another size as it is.
    """
    try:
        return VisionTransformer(model) if has_attention_blocks(model) else None
    except InputError:
        return None


def step_between_sizes(model: ov.Model, manifest: Manifest) -> int:
    """Return the pixels between two sizes that are tried: one patch, or a power of two near an eighth of a side."""
    size = preprocessing_of(manifest)[1]
    transformer = _transformer(model)
    grid = _grid(transformer) if transformer else None
    if grid:
        return size[0] // grid[0]
    return min(1 << max((min(size) // 8).bit_length() - 1, 0), _LARGEST_STEP)


def _grid(transformer: VisionTransformer) -> Size | None:
    """Return the rows and columns of a transformer's patches, or None if no convolution shows them."""
    maps = (
        transformer.shape_of(node.output(0)) for node in transformer.stem() if node.get_type_name() == "Convolution"
    )
    patches = transformer.count - transformer.special
    return next(((shape[2], shape[3]) for shape in maps if len(shape) == 4 and shape[2] * shape[3] == patches), None)


def _fit_patches(transformer: VisionTransformer, old: Size, size: Size) -> None:
    """Adapt a vision transformer's graph, in place, from images of size `old` to images of `size`.

    It interpolates the position embeddings, and writes the new number of tokens into the reshapes.
    """
    grid = _grid(transformer)
    if grid is None:
        return
    if size[0] * grid[0] % old[0] or size[1] * grid[1] % old[1]:
        raise InputError(f"{size[0]}×{size[1]} is not a whole number of its {old[0] // grid[0]}-pixel patches")
    new = size[0] * grid[0] // old[0], size[1] * grid[1] // old[1]
    patches = grid[0] * grid[1]
    fewer = new[0] * new[1]
    width = transformer.shape_of(transformer.entry)[2]
    for node in transformer.stem():
        shape = transformer.shape_of(node.output(0))
        if (
            node.get_type_name() == "Reshape"
            and len(shape) == 3
            and transformer.shape_of(node.input_value(0))[2:] == grid
        ):
            transformer.set_shape(node, (*shape[:2], fewer))
        for port in node.inputs() if node.get_type_name() == "Add" else ():
            source = port.get_source_output()
            is_table = transformer.shape_of(source)[-2:] in ((patches, width), (transformer.count, width))
            if is_table and stored_constant(source.get_node()):
                table = constant_values(source.get_node()).reshape(-1, width)
                planes = _resampled(table[-patches:].T.reshape(width, *grid), new, "bicubic")
                table = np.concatenate([table[:-patches], planes.reshape(width, fewer).T])
                port.replace_source_output(opset13.constant(np.ascontiguousarray(table[None])).output(0))
    transformer.set_counts(lambda _: transformer.special + fewer, in_head=True)


def _pool_globally(model: ov.Model) -> None:
    """Replace each pooling window that covers its whole input by a reduction, which suits any size."""
    for node in model.get_ops():
        reduce = {"AvgPool": opset13.reduce_mean, "MaxPool": opset13.reduce_max}.get(node.get_type_name())
        if reduce is None or any(node.get_attributes()["pads_begin"]):
            continue
        sides = list(node.get_input_partial_shape(0))[2:]
        if sides == list(map(ov.Dimension, node.get_attributes()["kernel"])):
            pooled = reduce(node.input_value(0), np.arange(2, 2 + len(sides)), keep_dims=True)
            pooled.set_friendly_name(node.get_friendly_name())
            node.output(0).replace(pooled.output(0))


def _resampled(planes: Array, size: Size, interpolation: str) -> Array:
    """Return the array with its last two axes scaled to `size`, as Pillow would scale an image."""
    rows, columns = (_weights(old, new, interpolation) for old, new in zip(planes.shape[-2:], size, strict=True))
    return np.asarray(rows @ planes.astype(np.float32) @ columns.T)


@functools.cache
def _weights(old: int, new: int, interpolation: str) -> Array:
    """Return the matrix that scales one axis from length `old` to length `new` with Pillow's filter."""
    identity = Image.fromarray(np.eye(old, dtype=np.float32))
    return np.asarray(identity.resize((old, new), Image.Resampling[interpolation.upper()]))
