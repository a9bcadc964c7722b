"""Reuses the outputs that a model gave on the same inputs in an earlier run.

Only outputs are kept, and not scores, so labels and metrics are always applied afresh. They are kept for whole batches,
since a sample's outputs may differ in their last bits with the batch that it is in.
"""

from __future__ import annotations

import itertools
import os
import time
import weakref
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ovdeploy import reuse
from ovdeploy.bundle.folder import Bundle
from ovdeploy.runtime.devices import hardware_of
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.sequences import Runner
from ovdeploy.runtime.several_graphs import FlowEngine, ModelEngine, engines_in
from ovdeploy.signature import Signature, Tensors

# One entry holds the outputs of so many calls, or of fewer if their inputs would take more than so many bytes.
_CALLS_IN_AN_ENTRY = 64
_MOST_INPUT_BYTES = 64 << 20
# Larger outputs, such as masks and images, are about as quick to compute as to keep, and would crowd out the rest.
_MOST_BYTES_OF_A_CALL = 1 << 20
_MOST_BYTES_OF_A_STREAM = 256 << 20


@dataclass
class _Known:
    """What identifies an engine's arithmetic, and the time that reusing its outputs has saved in this run."""

    key: bytes
    seconds_saved: float = 0.0


_known = weakref.WeakKeyDictionary[Runner, _Known]()


def keep_outputs(engine: ModelEngine, content: object) -> None:
    """Let scoring keep and reuse the outputs of `engine`. `content` holds the facts that identify its graphs."""
    builds = [
        (hardware_of(part.device), _properties(part), part.build.batch, part.signature)
        for part in engines_in(engine).values()
    ]
    limit = os.environ.get("OV_CPU_MAX_ISA")
    _known[engine] = _Known(reuse.content_key("outputs", reuse.code_of("runtime"), content, builds, limit))


def keep_outputs_of_bundle(engine: Runner, bundle: Bundle) -> None:
    """Let scoring keep and reuse the outputs of `engine`, which runs `bundle`, if its files have a fingerprint."""
    if bundle.fingerprint and isinstance(engine, Engine | FlowEngine):
        # The manifest says how several graphs run together.
        keep_outputs(engine, (bundle.fingerprint, bundle.manifest.without_history().to_text()))


def seconds_saved(engine: Runner) -> float:
    """Return how long the outputs that this run has reused for `engine` once took to compute."""
    return _known[engine].seconds_saved if engine in _known else 0.0


def with_kept_outputs(model: Runner) -> Runner:
    """Return a runner that reuses the outputs of `model`, if they may be kept; otherwise return `model` itself."""
    return _Reusing(model, model.signature, _known[model]) if model in _known and reuse.size_limit() else model


def _properties(engine: Engine) -> dict[str, str]:
    """Return the settings that a graph was really compiled with, such as its precision and its threads."""
    compiled = engine.compiled
    names = set(compiled.get_property("SUPPORTED_PROPERTIES")) - {"SUPPORTED_PROPERTIES", "NETWORK_NAME"}
    return {name: str(compiled.get_property(name)) for name in names}


@dataclass(eq=False)
class _Reusing:
    """Runs a model on a stream of inputs, except on the parts of it whose outputs were kept."""

    model: Runner
    signature: Signature
    known: _Known

    def map(self, stream: Iterable[Tensors]) -> Iterator[Tensors]:
        """Yield the outputs for each set of inputs, in order."""
        feeds = iter(stream)
        total = 0
        while total < _MOST_BYTES_OF_A_STREAM and (part := _next_part(feeds)):
            key = reuse.content_key(self.known.key, part)
            kept = reuse.load(key)
            if kept is None:
                kept = yield from self._computed(part, feeds)
                if kept is None:
                    return
                reuse.keep(key, kept)
            else:
                self.known.seconds_saved += float(kept["seconds"])
                for call in range(len(part)):
                    yield {spec.name: kept[f"{call} {place}"] for place, spec in enumerate(self.signature.outputs)}
            total += _size(kept)
        yield from self.model.map(feeds)

    def _computed(self, part: list[Tensors], rest: Iterator[Tensors]) -> Generator[Tensors, None, reuse.Arrays | None]:
        """Run the model on `part`, yield its outputs, and return them as the arrays to keep.

        If they turn out too large to keep, go on through the `rest` of the stream without a pause, and return None.
        """
        started = time.monotonic()
        kept: reuse.Arrays = {}
        running = self.model.map(part)
        for call, outputs in enumerate(running):
            if _size(outputs) > _MOST_BYTES_OF_A_CALL or any(array.dtype.hasobject for array in outputs.values()):
                yield from itertools.chain([outputs], running, self.model.map(rest))
                return None
            for place, spec in enumerate(self.signature.outputs):
                kept[f"{call} {place}"] = outputs[spec.name].copy()
            yield outputs
        return kept | {"seconds": np.array(time.monotonic() - started)}


def _next_part(feeds: Iterator[Tensors]) -> list[Tensors]:
    """Read and return the inputs whose outputs go into one entry."""
    part = []
    size = 0
    for feed in itertools.islice(feeds, _CALLS_IN_AN_ENTRY):
        part.append(feed)
        size += _size(feed)
        if size >= _MOST_INPUT_BYTES:
            break
    return part


def _size(tensors: Tensors) -> int:
    return sum(array.nbytes for array in tensors.values())
