"""A text recogniser whose answers are known: the blue level of each stripe of an image is a character."""

import numpy as np
from PIL import Image

HEIGHT, COLUMN = 16, 4
# Some of them mean something else in a speech model's vocabulary, or in a table.
CHARACTERS = ["a", "B", "7", "|", "-", ",", "中"]
# What each class's stripe normalises to. The padding is zero, and so is the blank.
LEVELS = dict(zip(["", *CHARACTERS, " "], [0, -0.9, -0.675, -0.45, -0.225, 0.225, 0.45, 0.675, 0.9], strict=True))


def line(text, height=HEIGHT, seed=0):
    """Each character is two columns wide, with a blank after it."""
    levels = [level for character in text for level in (LEVELS[character], LEVELS[character], 0)] or [0]
    blue = np.repeat(np.rint((np.array(levels) + 1) * 127.5), COLUMN * height // HEIGHT)
    pixels = np.random.default_rng(seed).integers(0, 256, (height, len(blue), 3), np.uint8)
    pixels[..., 2] = blue
    return Image.fromarray(pixels)


def texts(count):
    random = np.random.default_rng(0)
    words = ("".join(random.choice(CHARACTERS, random.integers(1, 20))) for _ in range(2 * count))
    return [f"{next(words)} {next(words)}" for _ in range(count)]


def write_onnx(path, classes=tuple(LEVELS), *, size=(HEIGHT, "width"), listed=None, time_major=False, stride=1):
    """It takes BGR. A small term from the whole image makes its scores show any padding."""
    import onnx
    from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info

    levels = np.float32([LEVELS[name] for name in classes])
    weights = np.zeros((len(levels), 3, HEIGHT, COLUMN), np.float32)
    weights[:, 0] = 200 * levels[:, None, None] / (HEIGHT * COLUMN)
    constants = {"weights": weights, "bias": -100 * levels**2, "two": np.int64([2]), "tilt": levels}
    constants |= {"split": np.int64([0, 0, 0, -1, stride]), "joined": np.int64([0, 0, 0, -1])}
    nodes = [
        make_node("Reshape", ["x", "split"], ["strips"]),
        make_node("Reshape", ["strips", "joined"], ["whole"]),
        make_node("Conv", ["whole" if stride > 1 else "x", "weights", "bias"], ["map"], strides=[HEIGHT, COLUMN]),
        make_node("Squeeze", ["map", "two"], ["rows"]),
        make_node("Transpose", ["rows"], ["columns"], perm=[0, 2, 1]),
        make_node("ReduceMean", ["x"], ["means"], axes=[2, 3]),
        make_node("ReduceMean", ["means"], ["mean"], axes=[1]),
        make_node("Squeeze", ["mean", "two"], ["each"]),
        make_node("Mul", ["each", "tilt"], ["context"]),
        make_node("Add", ["columns", "context"], ["logits"]),
        make_node("Transpose", ["logits"], ["y"], perm=[1, 0, 2])
        if time_major
        else make_node("Softmax", ["logits"], ["y"], axis=2),
    ]
    graph = make_graph(
        nodes,
        "reader",
        [make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", 3, *size])],
        [make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None, None, len(levels)])],
        [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = make_model(graph, opset_imports=[make_opsetid("", 13)], ir_version=8)
    if listed:
        onnx.helper.set_model_props(model, {"character": "\n".join(listed)})
    onnx.save(model, path)
    return path
