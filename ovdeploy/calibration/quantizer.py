"""One NNCF calibration."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.signature import Signature, Tensors
from ovdeploy.data.batching import stack
from ovdeploy.data.dataset import Indexed
from ovdeploy.errors import InputError, OvdeployError, gist


@dataclass(frozen=True)
class Recipe:
    """The choices behind one calibration."""

    transformer: bool = False
    ignored: frozenset[str] = frozenset()


class _Feeds:
    """The calibration batches. NNCF reads them several times, and asks for their count."""

    def __init__(self, data: Indexed, signature: Signature) -> None:
        self._data, self._size = data, signature.fixed_batch or 1
        self._groups = [range(start, min(start + self._size, len(data))) for start in range(0, len(data), self._size)]

    def __len__(self) -> int:
        return len(self._groups)

    def __iter__(self) -> Iterator[Tensors]:
        for group in self._groups:
            yield stack([self._data[position] for position in group], self._size)


def calibrate(model: ov.Model, signature: Signature, data: Indexed, recipe: Recipe) -> ov.Model:
    """A quantized copy whose weights are still floats, so that any layer can go back to float."""
    with journal.task(f"Calibrating on {len(data)} samples"):
        feeds = _Feeds(data, signature)
        with journal.quiet():
            import nncf
        try:
            with journal.quiet():
                return nncf.quantize(
                    model.clone(),
                    nncf.Dataset(feeds),
                    subset_size=len(feeds),
                    model_type=nncf.ModelType.TRANSFORMER if recipe.transformer else None,
                    ignored_scope=nncf.IgnoredScope(names=sorted(recipe.ignored), validate=False),
                    advanced_parameters=nncf.AdvancedQuantizationParameters(
                        batchwise_statistics=False, backend_params={"compress_weights": False}
                    ),
                )
        except (OvdeployError, OSError):
            raise
        except Exception as error:
            journal.log.info("NNCF failed", exc_info=True)
            raise InputError(
                f"NNCF cannot quantize this model: {gist(error)}. Leave the layer at fault out with --ignore."
            ) from error
