"""Makes the engine that runs a bundle: tuned, compiled for its batch size, and cached."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.errors import InputError, gist
from ovdeploy.graph.nodes import folded
from ovdeploy.graph.precision import has_full_range_weights
from ovdeploy.graph.stages import StageGraph
from ovdeploy.graph.steps import in_steps
from ovdeploy.runtime import devices, lifecycle, onnx_layers
from ovdeploy.runtime.builds import Build, at_other_shape, compile_graph, on_first_device
from ovdeploy.runtime.compile_cache import CacheEntry
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.infer_requests import own_output_count
from ovdeploy.runtime.inputs import may_be_squeezed, squeezed_outputs
from ovdeploy.runtime.kernels import Layer, layer_precisions
from ovdeploy.runtime.onnx_session import OnnxSession
from ovdeploy.runtime.own_exits import are_all_exits, as_cascade, exit_stages
from ovdeploy.runtime.read_ahead import submitted
from ovdeploy.runtime.several_graphs import ModelEngine, joined_engines
from ovdeploy.runtime.towers import LazyTower
from ovdeploy.runtime.tuned import TuningFile
from ovdeploy.runtime.unread_outputs import without_costly_outputs
from ovdeploy.signature import Signature

_CAPABILITY = {"f32": "FP32", "f16": "FP16", "bf16": "BF16"}


class _NotAtThisBatch(InputError):
    """Raised when a graph has a free batch axis, yet cannot be compiled for the batch size that was asked for."""


@dataclass(frozen=True)
class Loader:
    """Compiles a bundle as a Predictor runs it.

    Attributes:
        bundle: The model.
        batch: The batch size to compile for, since fixed shapes run faster. None leaves the axis free.
        cache: The folder of compiled models, or None to cache nothing.
        use_tuning: Whether to use the settings that `benchmark --tune` found.
        checks_ranges: Whether to refuse inputs that take the model's integers out of range.
        avoids_saturation: Whether a model whose INT8 sums would saturate here is computed in float. Without
            that it is good only for timing.
        shape: Which of the signature's other shapes to compile for, or None for the graph's own.
        input_shapes: The shape to give each input, in OpenVINO's notation, or None for the graph's own.
        kept_outputs: The names of the only outputs that the caller reads, or None for all. If the others cost much,
            they are left out of the graph and of the engine's signature.
        held_graph: The bundle's only graph, if it was read earlier and its files are not to be read again.
        skips_layers: Whether a network with exits of its own skips the layers after the exit that an input takes.
        stage: The one stage of such a network to compile, in the place of its whole graph.
        is_prelude: For a causal graph, whether to compile the part that runs once for a sequence, and not a step.
    """

    bundle: Bundle
    batch: int | None = 1
    cache: Path | None = None
    use_tuning: bool = True
    checks_ranges: bool = True
    avoids_saturation: bool = True
    shape: tuple[int, ...] | None = None
    input_shapes: tuple[str, ...] | None = None
    kept_outputs: tuple[str, ...] | None = None
    held_graph: ov.Model | None = None
    skips_layers: bool = True
    stage: StageGraph | None = None
    is_prelude: bool = False

    def model_engine(self, settings: Settings) -> ModelEngine:
        """Compile each of the bundle's graphs, or take it from the cache, and return the engine that runs the model."""
        manifest = self.bundle.manifest
        may_skip = self.skips_layers and are_all_exits(manifest, self.kept_outputs)
        stages = exit_stages(self._saved_graph(), manifest) if may_skip else {}

        def engine_for(name: str) -> Engine:
            if stages:
                return dataclasses.replace(self, stage=stages[name], kept_outputs=None).engine(settings)
            return dataclasses.replace(self, bundle=self.bundle.part(name)).engine(settings)

        engine = joined_engines(as_cascade(manifest, stages) if stages else manifest, engine_for)
        return with_towers(engine, self.bundle, settings)

    def engine(self, settings: Settings) -> Engine:
        """Compile a bundle of one graph, or take it from the cache, and return its engine."""
        lifecycle.require_safe()
        signature = self._signature
        squeezed = frozenset[str]()
        if may_be_squeezed(signature):
            squeezed = squeezed_outputs(self._saved_graph(), signature)
        build = on_first_device(settings.device, functools.partial(self._on_device, settings))
        if self.kept_outputs and own_output_count(build.compiled) < len(signature.outputs):
            signature = signature.with_outputs(self.kept_outputs)
        # All at the start, so that no call has to wait for a compilation.
        others = {
            shape: dataclasses.replace(self, shape=shape)._on_device(settings, build.device)
            for shape in signature.other_shapes
        }
        prelude = (
            dataclasses.replace(self, is_prelude=True)._on_device(settings, build.device) if signature.stepped else None
        )
        return Engine(
            dataclasses.replace(build, squeezed=squeezed, other_shapes=others, prelude=prelude), signature, settings
        )

    def tuning_file(self, device: str, settings: Settings) -> TuningFile | None:
        """Return the cache file for the threads, streams and pinning that tuning finds for this model on `device`.

        The file may not exist yet. Return None if the model has no fingerprint (the hashes of its files) to name it by.
        """
        fingerprint = self.bundle.fingerprint
        batch = self.bundle.signature.fixed_batch or self.batch or 1
        return TuningFile.of(fingerprint, device, settings, batch) if fingerprint else None

    def graph(self) -> ov.Model:
        """Read and return the bundle's graph, ready to compile.

        If the bundle is a folder and only its batch axis is free, that axis is fixed at `self.batch`, unless that is
        None.
        """
        model = self._saved_graph()
        if self.kept_outputs:
            model = without_costly_outputs(model, self.bundle.signature, self.kept_outputs)
        if self._fixed_batch:
            specs = self._signature.inputs
            try:
                model.reshape({index: [self._fixed_batch, *spec.shape[1:]] for index, spec in enumerate(specs)})
            except RuntimeError as error:
                raise _NotAtThisBatch(f"{self.bundle} cannot run at batch {self.batch}: {gist(error)}.") from error
        if self.input_shapes:
            try:
                model.reshape(dict(enumerate(self.input_shapes)))
            except RuntimeError as error:
                shapes = ", ".join(self.input_shapes)
                raise InputError(f"{self.bundle} cannot be compiled for the shapes {shapes}: {gist(error)}.") from error
        return at_other_shape(model, self.shape) if self.shape else model

    def _saved_graph(self) -> ov.Model:
        """Return a new copy of the bundle's graph, or of the stage's."""
        if self.stage:
            return self.stage.graph.clone()
        return self.bundle.read_model() if self.held_graph is None else self.held_graph.clone()

    @property
    def _signature(self) -> Signature:
        return self.stage.signature if self.stage else self.bundle.signature

    @property
    def _fixed_batch(self) -> int | None:
        """The size at which to fix the batch axis, or None to leave the graph as it is.

        Only export has shown that a model's rows are independent, so a plain file is never changed.
        """
        signature = self._signature
        only_batch_is_free = signature.batched and all(
            spec.shape[0] is None and None not in spec.shape[1:] for spec in signature.inputs
        )
        return self.batch if self.bundle.is_folder and only_batch_is_free else None

    def _on_device(self, asked: Settings, device: str) -> Build:
        """Compile the model for `device`, or load it from the cache, and return the build.

        It uses the settings `asked`, with any stored tuning for that device. If the model cannot be compiled at a fixed
        batch size, it tries again with the batch axis left free.
        """
        needs_fixed_shapes = devices.kind_of(device) == "NPU"
        if needs_fixed_shapes and self.batch is None:
            return dataclasses.replace(self, batch=1)._on_device(asked, device)
        settings = self._with_available_precision(asked, device)
        tuning = self.tuning_file(device, asked) if self.use_tuning and not asked.is_adjusted else None
        settings = tuning.applied_to(settings) if tuning else settings
        free = dataclasses.replace(self, batch=None)
        try:
            build = dataclasses.replace(self._build(device, settings), tuned=settings.is_adjusted and bool(tuning))
        except InputError as error:
            # A GPU may refuse a GRU of fixed shape, and take the same one with a free batch axis.
            may_take_free = isinstance(error, _NotAtThisBatch) or devices.kind_of(device) == "GPU"
            if needs_fixed_shapes or not (self._fixed_batch and may_take_free):
                raise
            journal.log.info("Leaving the batch axis free: %s", error)
            return free._on_device(asked, device)
        if not self._fixed_batch:
            return build
        from_files = dataclasses.replace(free, held_graph=None)
        general = None if needs_fixed_shapes else functools.partial(from_files._if_unchanged, device, settings)
        return dataclasses.replace(build, batch=self._fixed_batch, for_any_batch=general)

    def _with_available_precision(self, settings: Settings, device: str) -> Settings:
        """Return `settings` with an inference precision that `device` supports, since OpenVINO would ignore any other.

        If the device lacks the precision that the bundle was evaluated at, warn and use f32. If it lacks f32 too, or
        the user asked for another precision that it lacks, raise InputError.
        """
        wanted = settings.inference_precision
        available = devices.capabilities(device)
        if wanted not in _CAPABILITY or _CAPABILITY[wanted] in available:
            return settings
        was_evaluated = wanted == self.bundle.manifest.inference_precision
        if was_evaluated and "FP32" in available:
            journal.warn(f"This {device} has no {wanted} arithmetic, so {self.bundle} runs at f32.")
            return dataclasses.replace(settings, inference_precision="f32")
        offered = " or ".join(name for name, capability in _CAPABILITY.items() if capability in available) or "auto"
        reason = f", at which {self.bundle} was evaluated" if was_evaluated else ""
        raise InputError(f"This {device} has no {wanted} arithmetic{reason}. Set the inference precision to {offered}.")

    def _build(self, device: str, settings: Settings) -> Build:
        """Load the compiled model from the cache, or else compile it and store it there."""
        in_float = self.avoids_saturation and would_saturate(self.bundle, device)
        if in_float:
            settings = _without_int8_kernels(settings)
        signature = self.bundle.signature
        settings = dataclasses.replace(
            settings, lengths_recur=_has_free_length(signature) or _has_one_free_side(signature)
        )
        entry = self._entry(device, settings)
        if entry and os.path.isfile(entry.path):  # noqa: PTH113
            # Hashing frees the interpreter, so the bundle is checked while the cached model loads.
            with ThreadPoolExecutor(1) as helper:
                verified = submitted(helper, self.bundle.verify if self.held_graph is None else lambda: None)
                build = entry.load()
            verified.result()
            if build:
                return build
        graph = self.graph()
        if self._signature.stepped:
            # Its flow chooses its tokens, so they need no checks.
            prelude, step = in_steps(graph, self._signature.stepped)
            graph = prelude if self.is_prelude else step
        elif self.checks_ranges:
            from ovdeploy.runtime.range_checks import wants_range_checks, with_range_checks

            if wants_range_checks(self.bundle):
                graph = with_range_checks(graph, self._signature)
        build = compile_graph(folded(graph) if in_float else graph, device, settings)
        # Named anew, as a plain file may have changed since it was first read.
        if entry := self._entry(device, settings):
            entry.store(build)
        return build

    def _entry(self, device: str, settings: Settings) -> CacheEntry | None:
        fingerprint = self.bundle.fingerprint
        if self.cache is None or fingerprint is None or "EXPORT_IMPORT" not in devices.capabilities(device):
            return None
        checks = self.checks_ranges and (self.bundle.is_folder, self.bundle.signature.embedding_rows)
        stage = self.stage and (self.stage.signature, self.bundle.manifest.exits)
        graph = (fingerprint, self._fixed_batch, checks, self.shape, self.input_shapes, self.kept_outputs, stage)
        return CacheEntry.of(self.cache, (*graph, self.is_prelude), device, settings)

    def _if_unchanged(self, device: str, settings: Settings) -> Build | None:
        """Compile the model for `device` and return the build, or return None if that fails with an InputError.

        That happens if the bundle's files were replaced after it was opened, or if the device refuses a free batch
        axis.
        """
        try:
            return self._build(device, settings)
        except InputError as error:
            journal.log.info("Other batch sizes run in parts: %s", error)
            return None


@dataclass(frozen=True)
class LoadedModel:
    """A bundle that was read from disk and compiled, ready to have its accuracy measured.

    It runs under OpenVINO or ONNX Runtime, whichever it was made for, so that what is measured is what ships.

    Attributes:
        bundle: The model's files.
        engine: What runs it.
        layers: Its weighted layers, with the precision that each runs in.
    """

    bundle: Bundle
    engine: ModelEngine | OnnxSession
    layers: list[Layer]

    @classmethod
    def load(cls, bundle: Bundle, settings: Settings) -> LoadedModel:
        """Compile a bundle at its manifest's inference precision, and return it with the precision that each layer runs
        in.
        """
        if bundle.backend == "onnxruntime":
            session = OnnxSession.of(bundle)
            return cls(bundle, session, onnx_layers.layers_under(session, bundle))
        manifest = bundle.manifest
        settings = dataclasses.replace(settings, inference_precision=manifest.inference_precision)
        layers: list[Layer] = []

        def engine_for(name: str) -> Engine:
            part = bundle.part(name)
            graph = part.read_model()
            engine = Engine(graph, part.signature, settings)
            prefix = manifest.node_prefix(name)
            # A causal graph runs as two compiled models, and this one has the kernels of both.
            shown = compile_graph(graph, engine.device, settings) if part.signature.stepped else engine
            layers.extend(layer_precisions(graph, shown.compiled, manifest.modules, prefix))
            return exact_engine(graph, part.signature, settings) or engine

        engine = joined_engines(manifest, engine_for)
        # Their layers count with the model's. A tower in float waits until it is used.
        compressed = {tower.name: engine_for(tower.name) for tower in manifest.towers if tower.precision}
        return cls(bundle, with_towers(engine, bundle, settings, compressed), layers)


def with_towers(
    engine: ModelEngine, bundle: Bundle, settings: Settings, compiled: Mapping[str, Engine] | None = None
) -> ModelEngine:
    """Give a bundle's engine the bundle's further towers, and return it.

    Each is compiled at its first use, unless it is among those that are `compiled` already.
    """

    def lazy(name: str) -> LazyTower:
        part = bundle.part(name)
        ready = (compiled or {}).get(name)
        identity = part.fingerprint, part.manifest.inference_precision, settings.device
        return LazyTower(lambda: ready or LoadedModel.load(part, settings).engine, identity)

    if isinstance(engine, Engine):
        engine.towers = {tower.name: lazy(tower.name) for tower in bundle.manifest.towers}
    return engine


def exact_engine(graph: ov.Model, signature: Signature, settings: Settings) -> Engine | None:
    """Return an engine that runs the INT8 `graph` with float kernels, if this CPU's INT8 kernels would get it wrong.

    That is so where the weights use all eight bits and the CPU's INT8 sums saturate (x86 without VNNI). Otherwise
    return None.
    """
    if settings.device != "CPU" or not (has_full_range_weights(graph) and devices.saturates("CPU")):
        return None
    # Folded, because the plugin's streams would race to scale the integer weights.
    return Engine(folded(graph), signature, _without_int8_kernels(settings))


def _has_free_length(signature: Signature) -> bool:
    """Return whether a model takes any number of tokens, as ids or, in a later graph of several, as their vectors."""
    return any(
        spec.shape[1:2] == (None,) and spec.shape[2:].count(None) == 0 and (len(spec.shape) == 3 or "int" in spec.dtype)
        for spec in signature.inputs
    )


def _has_one_free_side(signature: Signature) -> bool:
    """Return whether a model takes images of which one side is fixed, as those of lines of text are."""
    return any(len(spec.shape) == 4 and spec.shape[1:].count(None) == 1 for spec in signature.inputs)


def _without_int8_kernels(settings: Settings) -> Settings:
    return dataclasses.replace(settings, extra={"LP_TRANSFORMS_MODE": False, **settings.extra})


def would_saturate(bundle: Bundle, device: str) -> bool:
    """Return whether the bundle's sums are too large for the device's INT8 kernels."""
    may_saturate = bundle.manifest.precision == "int8" and bundle.manifest.full_range_weights is not False
    return may_saturate and device == "CPU" and devices.saturates(device) and bundle.has_full_range_weights


def warn_if_saturating(bundle: Bundle, device: str) -> None:
    """Warn that the bundle runs without INT8 kernels on this device, if its sums would otherwise saturate."""
    if would_saturate(bundle, device):
        journal.warn_aloud(
            f"{bundle} has full-range INT8 weights, whose sums would saturate on this CPU, which has no VNNI. So it "
            "runs without the usual INT8 kernels, which keeps its answers and costs speed. Quantize the float model "
            "again without --target-device, for 7-bit weights."
        )
