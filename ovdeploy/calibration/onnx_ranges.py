"""Watches the tensors of a float ONNX graph: their ranges, and what rounding to those would destroy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx

from ovdeploy import journal
from ovdeploy.runtime.onnx_session import OnnxSession, OnnxSettings
from ovdeploy.signature import Signature, Tensors, TensorSpec

Ranges = Mapping[str, tuple[float, float]]


class RangeObserver:
    def __init__(self, model: onnx.ModelProto, signature: Signature, tensors: Iterable[str]) -> None:
        names, exposed = sorted(tensors), onnx.ModelProto()
        exposed.CopyFrom(model)
        del exposed.graph.output[:]
        exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        outputs = tuple(TensorSpec(name, (), "float32") for name in names)
        plain = OnnxSettings(graph_optimization="none")
        self._session = OnnxSession(exposed.SerializeToString(), Signature(signature.inputs, outputs), settings=plain)

    def ranges(self, feeds: Iterable[Tensors], count: int) -> tuple[Ranges, Ranges]:
        """The mean of each sample's extremes, which a stray value hardly moves, and the extremes of them all."""
        rows: dict[str, list[tuple[float, float]]] = {}
        for name, values in self._tensors(feeds, f"Calibrating on {count} samples", count):
            rows.setdefault(name, []).append((values.min(initial=0), values.max(initial=0)))
        sides = {name: np.nan_to_num(np.array(pairs, float).T, posinf=0, neginf=0) for name, pairs in rows.items()}
        usual = {name: (float(lows.mean()), float(highs.mean())) for name, (lows, highs) in sides.items()}
        return usual, {name: (float(lows.min()), float(highs.max())) for name, (lows, highs) in sides.items()}

    def noise(self, feeds: Sequence[Tensors], ranges: Ranges, axes: Mapping[str, int]) -> dict[str, float]:
        """Noise over signal, channel by channel: from 0, harmless, to 1, where every channel is lost."""
        sums: dict[str, list[np.ndarray]] = {}
        for name, values in self._tensors(feeds, "Measuring each quantizer's noise", len(feeds)):
            if name not in axes or values.ndim < 2 or not values.size:
                continue
            low, high = ranges[name]
            step, rows = max((high - low) / 255, 1e-30), np.moveaxis(values, axes[name], 0)
            rows = rows.reshape(len(rows), -1)
            error = np.rint(rows.clip(low, high) / step) * step - rows
            sums.setdefault(name, []).append(np.square([rows, error]).sum(-1, np.float64))
        shares = {}
        for name, parts in sums.items():
            signal, noise = np.nan_to_num(np.sum(parts, 0))
            live = signal > 0
            shares[name] = float(np.minimum(noise[live] / signal[live], 1).mean()) if live.any() else 0.0
        return shares

    def _tensors(self, feeds: Iterable[Tensors], title: str, count: int) -> Iterator[tuple[str, np.ndarray]]:
        for feed in journal.track(feeds, title, count):
            yield from self._session(feed).items()
