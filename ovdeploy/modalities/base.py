"""Defines a modality, which turns a user's item into tensors and items into a batch."""

from __future__ import annotations

import functools
import io
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np
from PIL import Image

from ovdeploy.errors import InputError, gist
from ovdeploy.results import with_tuples
from ovdeploy.signature import Array, Signature, Tensors, TensorSpec

if TYPE_CHECKING:
    from ovdeploy.modalities.image import ImagePreprocessing

MODALITIES: dict[str, type[Modality]] = {}


@dataclass(frozen=True)
class Encoded:
    """One item as the model's input tensors, with what is needed to decode the model's answer to it."""

    inputs: Tensors
    # What decoding needs to know of the item, such as where the input lies in the original image.
    context: Any = None
    # The further calls that the item takes, such as the later windows of a long text.
    more: tuple[Tensors, ...] = ()
    # How many tokens were past the model's limit, and are left out.
    truncated: int = 0


class Modality:
    """The base of the kinds of input, such as images or texts, each of which turns items into tensors.

    Each subclass is a frozen dataclass, whose fields a manifest stores as `preprocessing`. `kind` is one of them.
    """

    kind: str
    # The endings of the files that hold items. With none, an item is a string, and stands in a table's cell itself.
    suffixes: ClassVar[frozenset[str]] = frozenset()
    # What a table's column of items is usually called, and the columns of a pair of items.
    columns: ClassVar[tuple[str, ...]] = ("path", "filepath", "file", "filename")
    column_pairs: ClassVar[tuple[tuple[str, str], ...]] = ()
    # The files that it keeps in a bundle.
    files: ClassVar[tuple[str, ...]] = ()
    # Items are near-copies if their features are within this share of the usual distance between items.
    copy_distance: ClassVar[float] = 0.1
    # Whether its files may have masks or boxes, and so count as images in any folder of data.
    is_image_like: ClassVar[bool] = True
    # Whether items differ in length, so that they run sorted by it.
    is_sequence: ClassVar[bool] = False
    # Whether `predict` takes a table, or a text file, as a list of items.
    is_listed_in_tables: ClassVar[bool] = False
    # Whether it refuses an item that holds NaN or infinity, which a packaged graph must then do too.
    refuses_non_finite: ClassVar[bool] = False
    # Whether encoding computes anything. A row of numbers reaches the model as it is.
    changes_items: ClassVar[bool] = True

    @property
    def image_steps(self) -> ImagePreprocessing | None:
        """Return the steps that it applies to an image, or None if it prepares no images."""
        return None

    @property
    def is_settled(self) -> bool:
        """Tell whether its settings are complete. If not, the data gives the rest, such as column names."""
        return True

    @property
    def plural(self) -> str:
        """Return what several items are called in messages, such as "images"."""
        return f"{self.kind}s"

    @property
    def size(self) -> tuple[int, int] | None:
        """Return the height and width of every encoded item, or None if the items are not images of one size."""
        return None

    @classmethod
    def for_inputs(cls, inputs: Sequence[TensorSpec]) -> Self | None:
        """Guess this modality's preprocessing from a model's inputs, for a model that came without any.

        Return None if the inputs do not look like this modality's.
        """
        return None

    def encode(self, item: Any, encoder: ItemEncoder, **options: Any) -> Encoded:
        """Turn one item into the model's tensors, with a batch axis of one where the model has a batch."""
        raise NotImplementedError

    def collate(self, items: Sequence[Tensors]) -> Tensors:
        """Join encoded items into one batch, padding them where their sizes differ."""
        return {name: pad_and_stack([item[name] for item in items]) for name in items[0]}

    def features(self, inputs: Tensors) -> Array:
        """Return a vector for an encoded item, by which near-duplicates are found: theirs are nearly equal."""
        return np.concatenate([array.ravel() for array in inputs.values()], dtype=np.float32, casting="unsafe")

    def load_resources(self, encoder: ItemEncoder) -> Any:
        """Make what encoding needs and is costly to make, such as a tokenizer. It is kept as `encoder.resources`."""

    def import_decoders(self) -> None:
        """Import the optional packages that reading its files needs, so that a missing one is reported early."""

    def made_up_sample(self, encoder: ItemEncoder) -> tuple[str, Tensors] | None:
        """Return a description and the input tensors of a synthetic item, such as a clip of noise, to run the model on.

        Return None if random tensors will do as well.
        """
        return None

    def cells_of(self, inputs: Tensors) -> list[str]:
        """Return an encoded item's values as texts for a report, or none if they would mean nothing to a reader."""
        return []

    def files_for_others(self, encoder: ItemEncoder) -> Mapping[str, bytes]:
        """Return the files, by name, that a standalone package needs to preprocess items without ovdeploy.

        For text that is tokenizer.json, with the truncation and padding that `encode` applies written into it.
        """
        return encoder.files

    def prompt_named(self, name: str | None) -> str:
        """Return the text that goes before each item: the prompt of this name, or for None the model's default.

        This base version raises InputError, since only text models have prompts.
        """
        raise InputError(f"The model has no prompts, so none named {name!r}. Put your own before each text.")

    def item_in(self, value: Any) -> Any:
        """Return the raw item that a dataset's value holds, or None if the value is a ready tensor."""
        return value if is_raw(value) else None

    def holds_items(self, array: Any) -> bool:
        """Tell whether an array holds raw items, such as pixels, and not ready tensors."""
        return False

    def is_one_item(self, value: Any) -> bool:
        """Tell whether `value` is one item, and not a collection of them, although it may be iterable."""
        return is_raw(value)

    def items_of(self, values: Any) -> Any:
        """Return a collection of items as something to iterate over.

        Raise InputError for a dict or a data frame, since iterating over it would give its keys.
        """
        if isinstance(values, Mapping) or hasattr(values, "itertuples"):
            raise InputError(f"A {type(values).__name__} would give its keys. Pass its values, or one of its columns.")
        return values

    def is_batch(self, shape: Sequence[int]) -> bool:
        """Tell whether an array of raw items with this shape holds several items."""
        return False

    def check_range(self, low: float, high: float) -> None:
        """Raise InputError if this preprocessing cannot have made tensors with values from `low` to `high`.

        This base version accepts any range.
        """


def register(modality: type[Modality]) -> None:
    """Make a modality known by its `kind`, so that bundles which use it can be opened."""
    MODALITIES[modality.kind] = modality


def image_steps_of(modality: Modality | None) -> ImagePreprocessing | None:
    """Return the steps that a model applies to an image, or None if it prepares no images or has no preprocessing."""
    return modality.image_steps if modality else None


def modality_from_json(stored: Mapping[str, Any]) -> Modality:
    """Return the modality whose fields a manifest stores as `preprocessing`."""
    if stored["kind"] not in MODALITIES:
        raise InputError(f"its inputs are of an unknown kind, '{stored['kind']}'; upgrade ovdeploy, or register it")
    return MODALITIES[stored["kind"]](**with_tuples(stored))


def is_raw(value: Any) -> bool:
    """Tell whether `value` is a file, a text or an image, and not an array."""
    if is_open_file(value):
        # A text file is rather a list of its lines.
        return not isinstance(value, io.TextIOBase)
    return isinstance(value, Image.Image | str | bytes | bytearray | memoryview | os.PathLike)


def is_open_file(value: Any) -> bool:
    """Tell whether `value` acts as an open file, such as an upload: it has both a `read` and a `tell` method."""
    return hasattr(value, "read") and hasattr(value, "tell")


def read_stream(file: Any) -> bytes:
    """Return all the bytes of an open file, which stays open and keeps its position if it can seek."""
    try:
        if isinstance(file, io.TextIOBase):
            raise ValueError("it is in text mode; open it with 'rb'")
        if not (hasattr(file, "seekable") and file.seekable()):
            return bytes(file.read())
        # From the start, since a buffer that has just been written stands at its end.
        position = file.tell()
        file.seek(0)
        content = bytes(file.read())
        file.seek(position)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"The open file cannot be read: {gist(error)}. Pass its bytes, or its path.") from error
    return content


def window_starts(length: int, size: int, overlap: int) -> list[int]:
    """Return the starts of evenly spaced windows of `size` that cover `length`, each sharing at least `overlap` with
    the next.
    """
    count = max(-(-(length - overlap) // (size - overlap)), 1) if length > size else 1
    return [number * (length - size) // max(count - 1, 1) for number in range(count)]


def stitched(rows: Array, starts: Sequence[int]) -> Array:
    """Join the outputs of overlapping windows into one sequence, cutting each overlap in its middle.

    `rows` has a row for each window, and `starts` gives each window's first position in the sequence.
    """
    if len(rows) == 1:
        return np.asarray(rows[0])
    size = rows.shape[1]
    cuts = [0, *((start + size + later) // 2 for start, later in itertools.pairwise(starts)), starts[-1] + size]
    spans = zip(rows, starts, itertools.pairwise(cuts), strict=True)
    return np.concatenate([row[first - start : last - start] for row, start, (first, last) in spans])


def pad_and_stack(arrays: Sequence[Array], fill: float = 0, *, before: bool = False) -> Array:
    """Concatenate arrays along their first axis, the batch, after padding their other axes with `fill` to equal sizes.

    The padding goes at the end of each axis, or with `before` at its start.
    """
    largest = np.max([array.shape for array in arrays], 0)

    def filled(array: Array) -> Array:
        gaps = [0, *(largest - array.shape)[1:]]
        return np.pad(array, [(gap, 0) if before else (0, gap) for gap in gaps], constant_values=fill)

    is_even = all(array.shape == arrays[0].shape for array in arrays)
    return np.concatenate(arrays if is_even else list(map(filled, arrays))) if arrays[0].ndim else arrays[0].copy()


class ModelFacts(Protocol):
    """What a modality needs to know of a model. A bundle's manifest has these."""

    @property
    def signature(self) -> Signature: ...

    @property
    def preprocessing(self) -> Modality | None: ...

    @property
    def reads_in_windows(self) -> bool: ...

    @property
    def takes_pairs(self) -> bool: ...


class ItemEncoder:
    """A callable that turns one item, such as an image file or a text, into a model's input tensors.

    It applies the manifest's preprocessing. `predict`, evaluation and training all use it.
    """

    def __init__(self, model: ModelFacts, files: Mapping[str, bytes] | None = None) -> None:
        self.model = model
        self.inputs = model.signature.inputs
        self.files = files or {}
        # What the modality has told the user, so that it does not repeat that for every item.
        self.warned: set[str] = set()

    def __call__(self, item: Any, **options: Any) -> Encoded:
        return self.modality.encode(item, self, **options)

    @property
    def modality(self) -> Modality:
        """Return the model's preprocessing, or refuse a model that has none and takes only tensors."""
        if self.model.preprocessing is None:
            remedy = "export it as a bundle, with --mean, --std and --resize unless its metadata or --decoder has them"
            if len(self.inputs) > 1 and any(len(spec.shape) == 4 for spec in self.inputs):
                remedy = (
                    "export a wrapper that takes only the image. The export of a detector's ONNX or IR file makes "
                    "one itself, if the other inputs are the image's size or scale"
                )
            raise InputError(
                "This model has no image or text preprocessing; it takes tensors "
                f"({', '.join(map(str, self.inputs))}). Call a Predictor with those, or {remedy}."
            )
        return self.model.preprocessing

    @functools.cached_property
    def resources(self) -> Any:
        """Return what the modality needs for encoding, such as its tokenizer, made at the first use."""
        return self.modality.load_resources(self)
