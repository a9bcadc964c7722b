"""A smaller input: the graph, its preprocessing and ready tensors at another size."""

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
from ovdeploy.tasks.base import Task

# Height and width.
Size = tuple[int, int]
# Networks halve their input about five times, and kernels waste their vectors on odd sizes.
_LARGEST_STEP = 32


def preprocessing_of(manifest: Manifest) -> tuple[ImagePreprocessing, Size]:
    """Raises InputError with the reason why the input cannot be made smaller."""
    images = manifest.modality.image_steps
    inputs = manifest.signature.inputs
    if images is None or len(inputs) > 1 or len(inputs[0].shape) != 4:
        raise InputError("it does not take one image, with preprocessing that could follow")
    if images.size is None:
        raise InputError("its preprocessing gives no fixed size; export it with a smaller --resize")
    if Task.of(manifest).gives_pixels:
        raise InputError("its outputs are pixels, and would become smaller too")
    return images, images.size


def smaller_sides(model: ov.Model, manifest: Manifest) -> list[int]:
    """The lengths of the shorter side that are worth a try, from the longest down to half of the model's."""
    side, step = min(preprocessing_of(manifest)[1]), _step(model, manifest)
    return [smaller for smaller in range((side - 1) // step * step, 0, -step) if 2 * smaller >= side]


def size_for(side: int, model: ov.Model, manifest: Manifest) -> Size:
    """With the shorter side at `side`, and the proportions kept as nearly as the steps allow."""
    size, step = preprocessing_of(manifest)[1], _step(model, manifest)
    if side > min(size):
        raise InputError(f"its shorter side is {min(size)}, so {side} is not smaller")
    height, width = (side if n == min(size) else max(round(n * side / min(size) / step) * step, side) for n in size)
    return height, width


def resized_manifest(manifest: Manifest, size: Size, graph: ov.Model) -> Manifest:
    """Its preprocessing shows the model the same part of each image as before."""
    images, old = preprocessing_of(manifest)
    scales = size[0] / old[0], size[1] / old[1]
    resize = images.resize or old
    if images.resize is None and images.crop:
        raise InputError("its preprocessing only crops, so a smaller input would see less of the image")
    images = dataclasses.replace(
        images,
        resize=round(resize * max(scales))
        if isinstance(resize, int)
        else (round(resize[0] * scales[0]), round(resize[1] * scales[1])),
        longest_side=images.longest_side and round(images.longest_side * max(scales)),
        crop=images.crop and size,
    )
    (spec,), new = manifest.signature.inputs, Signature.of(graph)
    example = list(spec.example_shape or ())
    example[_axes(manifest)] = size if example else ()
    outputs = zip(manifest.signature.outputs, new.outputs, strict=True)
    signature = dataclasses.replace(
        manifest.signature,
        inputs=(dataclasses.replace(spec, shape=new.inputs[0].shape, example_shape=tuple(example) or None),),
        outputs=tuple(
            dataclasses.replace(
                one, shape=tuple(a and b for a, b in zip(one.shape, other.shape or one.shape, strict=True))
            )
            for one, other in outputs
        ),
    )
    return dataclasses.replace(manifest, preprocessing=images, signature=signature)


def resized_graph(model: ov.Model, manifest: Manifest, size: Size) -> ov.Model:
    """A copy for images of this size. Raises InputError if the graph holds only for its own."""
    old, axes = preprocessing_of(manifest)[1], _axes(manifest)
    shape, resized = list(model.input(0).get_partial_shape()), model.clone()
    if all(side.is_dynamic for side in shape[axes]):
        return resized
    if transformer := _transformer(resized):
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
    kept = 1 if Task.of(manifest).lists_objects else None
    for key in (key_of(result.output(0)) for result in model.get_results()):
        if before.get(key, ())[:kept] != after.get(key, ())[:kept]:
            raise InputError("its outputs are per token or pixel, and would change their shape")
    return resized


def resampled_inputs(inputs: Tensors, manifest: Manifest) -> Tensors:
    """Ready tensors at the size that this manifest's preprocessing gives."""
    (images, size), ((name, pixels),) = preprocessing_of(manifest), inputs.items()
    planes = _resampled(pixels.transpose(0, 3, 1, 2) if images.layout == "NHWC" else pixels, size, images.interpolation)
    planes = planes.transpose(0, 2, 3, 1) if images.layout == "NHWC" else planes
    planes = np.rint(planes).clip(0, 255) if pixels.dtype == np.uint8 else planes
    return {name: np.ascontiguousarray(planes, pixels.dtype)}


def _axes(manifest: Manifest) -> slice:
    return slice(1, 3) if preprocessing_of(manifest)[0].layout == "NHWC" else slice(2, 4)


def _transformer(model: ov.Model) -> VisionTransformer | None:
    """None too for a network that only has some attention in it, whose graph may well take another size as it is."""
    try:
        return VisionTransformer(model) if has_attention_blocks(model) else None
    except InputError:
        return None


def _step(model: ov.Model, manifest: Manifest) -> int:
    size = preprocessing_of(manifest)[1]
    if (transformer := _transformer(model)) and (grid := _grid(transformer)):
        return size[0] // grid[0]
    return min(1 << max((min(size) // 8).bit_length() - 1, 0), _LARGEST_STEP)


def _grid(transformer: VisionTransformer) -> Size | None:
    """The rows and columns of patches."""
    maps = (
        transformer.shape_of(node.output(0)) for node in transformer.stem() if node.get_type_name() == "Convolution"
    )
    patches = transformer.count - transformer.special
    return next(((shape[2], shape[3]) for shape in maps if len(shape) == 4 and shape[2] * shape[3] == patches), None)


def _fit_patches(transformer: VisionTransformer, old: Size, size: Size) -> None:
    """Interpolate the position embeddings, and write the new number of tokens into the reshapes."""
    if (grid := _grid(transformer)) is None:
        return
    if size[0] * grid[0] % old[0] or size[1] * grid[1] % old[1]:
        raise InputError(f"{size[0]}×{size[1]} is not a whole number of its {old[0] // grid[0]}-pixel patches")
    new = size[0] * grid[0] // old[0], size[1] * grid[1] // old[1]
    patches, fewer, width = grid[0] * grid[1], new[0] * new[1], transformer.shape_of(transformer.entry)[2]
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
    """Exports write global pooling as a window of the size that they saw."""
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
    rows, columns = (_weights(old, new, interpolation) for old, new in zip(planes.shape[-2:], size, strict=True))
    return np.asarray(rows @ planes.astype(np.float32) @ columns.T)


@functools.cache
def _weights(old: int, new: int, interpolation: str) -> Array:
    """Pillow's filter along one axis, as a matrix."""
    identity = Image.fromarray(np.eye(old, dtype=np.float32))
    return np.asarray(identity.resize((old, new), Image.Resampling[interpolation.upper()]))
