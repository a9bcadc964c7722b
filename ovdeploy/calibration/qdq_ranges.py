"""Measures the ranges of an ONNX graph's tensors, and the noise that quantizing them would add."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx

from ovdeploy import journal
from ovdeploy.runtime.onnx_session import OnnxSession, OnnxSettings
from ovdeploy.signature import Signature, Tensors, TensorSpec

# The lowest and the highest value of each tensor, by its name.
TensorLimits = Mapping[str, tuple[float, float]]


class RangeObserver:
    """Runs a float ONNX graph, and watches the named tensors inside it."""

    def __init__(self, model: onnx.ModelProto, signature: Signature, tensors: Iterable[str]) -> None:
        names = sorted(tensors)
        exposed = onnx.ModelProto()
        exposed.CopyFrom(model)
        del exposed.graph.output[:]
        exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        outputs = tuple(TensorSpec(name, (), "float32") for name in names)
        plain = OnnxSettings(graph_optimization="none")
        self._session = OnnxSession(exposed.SerializeToString(), Signature(signature.inputs, outputs), settings=plain)

    def ranges(self, feeds: Iterable[Tensors], count: int) -> tuple[TensorLimits, TensorLimits]:
        """Return two ranges for each tensor: the mean of the samples' extremes, and the extremes of all samples.

        A stray value hardly moves the first. The second clips nothing.
        """
        rows: dict[str, list[tuple[float, float]]] = {}
        for name, values in self._tensors(feeds, f"Calibrating on {count} samples", count):
            rows.setdefault(name, []).append((values.min(initial=0), values.max(initial=0)))
        sides = {name: np.nan_to_num(np.array(pairs, float).T, posinf=0, neginf=0) for name, pairs in rows.items()}
        usual = {name: (float(lows.mean()), float(highs.mean())) for name, (lows, highs) in sides.items()}
        return usual, {name: (float(lows.min()), float(highs.max())) for name, (lows, highs) in sides.items()}

    def noise(self, feeds: Sequence[Tensors], ranges: TensorLimits, axes: Mapping[str, int]) -> dict[str, float]:
        """Return the share of each tensor's signal that quantizing to `ranges` would lose, averaged over its channels.

        0 is harmless, and 1 means that every channel is lost. Only the tensors in `axes`, which gives their channel
        axes, are measured.
        """
        sums: dict[str, list[np.ndarray]] = {}
        for name, values in self._tensors(feeds, "Measuring each quantizer's noise", len(feeds)):
            if name not in axes or values.ndim < 2 or not values.size:
                continue
            low, high = ranges[name]
            step = max((high - low) / 255, 1e-30)
            rows = np.moveaxis(values, axes[name], 0)
            rows = rows.reshape(len(rows), -1)
            error = np.rint(rows.clip(low, high) / step) * step - rows
            sums.setdefault(name, []).append(np.square([rows, error]).sum(-1, np.float64))
        totals = {name: np.nan_to_num(np.sum(parts, 0)) for name, parts in sums.items()}
        return {name: _mean_share(noise, signal) for name, (signal, noise) in totals.items()}

    def _tensors(self, feeds: Iterable[Tensors], title: str, count: int) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the name and values of each watched tensor for each feed, and show the progress."""
        for feed in journal.track(feeds, title, count):
            yield from self._session(feed).items()


def _mean_share(noise: np.ndarray, signal: np.ndarray) -> float:
    """Return the mean ratio of noise to signal over the channels that have a signal, each capped at 1."""
    live = signal > 0
    return float(np.minimum(noise[live] / signal[live], 1).mean()) if live.any() else 0.0
