"""Lets runtimes other than OpenVINO be called like an Engine. ONNX Runtime is imported only once it is needed."""

from __future__ import annotations

import abc
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.hashes import file_hash
from ovdeploy.bundle.manifest import ONNX_FILE
from ovdeploy.errors import InputError, choose, gist
from ovdeploy.imports import import_extra
from ovdeploy.runtime.cpus import cpu_quota
from ovdeploy.runtime.devices import require_count
from ovdeploy.runtime.inputs import InputChecker, joined, split
from ovdeploy.signature import Array, Signature, Tensors

BACKENDS = ("openvino", "onnxruntime")
_LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
_SESSION_KEYS = ("session.", "optimization.", "mlas.", "ep.")
_PROVIDER = "ExecutionProvider"


class OtherRuntime(abc.ABC):
    """The base of a model that runs outside OpenVINO. It checks inputs and splits batches as an Engine does."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self._batch = signature.fixed_batch
        self._check = InputChecker(signature, any_batch=self._batch is not None, narrow_integers=False)

    @abc.abstractmethod
    def run(self, arrays: Sequence[Array]) -> Sequence[Array]:
        """Run the model on checked inputs and return its outputs, both in the signature's order."""

    def __call__(self, inputs: Any) -> Tensors:
        arrays = self._check(inputs)
        if self._batch is not None and len(arrays[0]) != self._batch:
            return joined(map(self.run, split(arrays, self._batch)), self.signature, len(arrays[0]))
        return {spec.name: output for spec, output in zip(self.signature.outputs, self.run(arrays), strict=True)}

    def map(self, stream: Iterable[Any]) -> Iterator[Tensors]:
        return map(self, stream)


@dataclass(frozen=True)
class OnnxSettings:
    """How ONNX Runtime is to run a model.

    Attributes:
        providers: The execution providers, best first.
        graph_optimization: "none", "basic", "extended" or "all".
        options: Entries of the session's configuration, and options of the first provider.
    """

    providers: tuple[str, ...] = (f"CPU{_PROVIDER}",)
    graph_optimization: str = "all"
    options: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def for_backend(cls, backend: str, providers: Any, graph_optimization: Any, options: Any) -> OnnxSettings | None:
        """Check a verb's ONNX Runtime options and return them as settings, or return None if `backend` is "openvino".

        Raise InputError for an unknown backend, provider or optimization level, or if any option is given with
        OpenVINO.
        """
        if choose("backend", backend, BACKENDS) == "openvino":
            flags = {"providers": providers, "graph-optimization": graph_optimization, "backend-option": options}
            given = [flag for flag, value in flags.items() if value]
            if given:
                raise InputError(f"--{given[0]} is an option of ONNX Runtime; add --backend onnxruntime.")
            return None
        present = [name.removesuffix(_PROVIDER) for name in onnxruntime().get_available_providers()]
        names = providers.split(",") if isinstance(providers, str) else providers
        short = (name.strip().lower().removesuffix(_PROVIDER.lower()) for name in names or ["CPU"])
        return cls(
            tuple(dict.fromkeys(choose("provider", name, present) + _PROVIDER for name in short)),
            choose("graph optimization", graph_optimization or "all", _LEVELS),
            {str(key): str(int(v) if isinstance(v, bool) else v) for key, v in (options or {}).items()},
        )

    def __post_init__(self) -> None:
        # The CPU provider has no options, and would pass over a mistyped one in silence.
        if self.device == "CPU" and self.provider_options:
            key = next(iter(self.provider_options))
            raise InputError(
                f"The CPU provider has no option '{key}'. A session's keys start with {', '.join(_SESSION_KEYS)}"
            )

    def refuse_device(self, device: str) -> None:
        """Refuse any --device but the CPU, since ONNX Runtime chooses its device by provider."""
        if device.strip().upper() != "CPU":
            raise InputError(f"--device {device} is OpenVINO's. Under ONNX Runtime, choose with --providers.")

    @property
    def device(self) -> str:
        return self.providers[0].removesuffix(_PROVIDER)

    @property
    def provider_options(self) -> dict[str, str]:
        return {key: value for key, value in self.options.items() if not key.startswith(_SESSION_KEYS)}


def onnxruntime() -> Any:
    """Import and return ONNX Runtime, or say how to install it."""
    return import_extra("onnxruntime", "onnxruntime", "ONNX Runtime")


def onnx_file(bundle: Bundle) -> Path | None:
    """Return the path of a model's ONNX form, or None if it has none."""
    graph = bundle.model_files()[0]
    if bundle.is_folder:
        return graph.with_name(ONNX_FILE) if ONNX_FILE in bundle.manifest.hashes else None
    return graph if graph.suffix.lower() == ".onnx" else None


def checked_onnx_file(bundle: Bundle) -> Path:
    """Return the path of a model's ONNX form. Refuse one that is missing, damaged or lacks the preprocessing."""
    if bundle.manifest.towers:
        raise InputError(f"An ONNX file holds one graph, and {bundle} has two towers. Run it under OpenVINO.")
    file = onnx_file(bundle)
    if file is None:
        raise InputError(
            f"{bundle} has no ONNX form. A float bundle from 'ovdeploy export' usually does, and so does what "
            "'ovdeploy quantize --format onnx' makes."
        )
    if getattr(bundle.manifest.preprocessing, "embedded", False):
        raise InputError(f"{bundle} has its preprocessing in the IR alone. Export it without --embed-preprocessing.")
    for name in (name for name in bundle.manifest.hashes if name.startswith(ONNX_FILE)):
        part = file.with_name(name)
        if not part.is_file() or file_hash(part) != bundle.manifest.hashes[name]:
            raise InputError(f"{part} is not the file that this bundle was made with. Copy or export it again.")
    return file


class OnnxSession(OtherRuntime):
    """Runs an ONNX file, or its content, under ONNX Runtime."""

    def __init__(
        self,
        file: Path | bytes,
        signature: Signature,
        *,
        threads: int | None = None,
        settings: OnnxSettings | None = None,
    ) -> None:
        super().__init__(signature)
        require_count("threads", threads)
        self._file = file
        self._threads = threads
        self._settings = settings or OnnxSettings()
        self.device = self._settings.device
        self._session = self._open()
        # Exporters drop the inputs that a model does not use.
        used = {port.name for port in self._session.get_inputs()}
        self._positions = {spec.name: index for index, spec in enumerate(signature.inputs) if spec.name in used}

    @classmethod
    def of(cls, bundle: Bundle, *, threads: int | None = None, settings: OnnxSettings | None = None) -> OnnxSession:
        """Return a session that runs the bundle's ONNX file. Raise InputError if that file is missing or damaged.

        For INT8 weights that use all eight bits, it asks ONNX Runtime for kernels whose sums cannot saturate.
        """
        settings = settings or OnnxSettings()
        if bundle.has_full_range_weights:
            # Only on an x86 CPU without VNNI, this picks slower kernels whose sums do not saturate.
            settings = replace(settings, options={"session.x64quantprecision": "1", **settings.options})
        return cls(checked_onnx_file(bundle), bundle.signature, threads=threads, settings=settings)

    def run(self, arrays: Sequence[Array]) -> Sequence[Array]:
        return self._run(self._session, arrays)

    def profile(self, feed: Tensors, runs: int = 8) -> list[tuple[str, str, float]]:
        """Run the model on `feed`, and return the name, operator and median seconds of each node of the optimised
        graph.
        """
        with tempfile.TemporaryDirectory(prefix="ovdeploy-") as folder:
            session = self._open(profile_to=Path(folder, "profile"))
            for _ in range(runs):
                self._run(session, self._check(feed))
            events = json.loads(Path(session.end_profiling()).read_bytes(), strict=False)
        seconds = defaultdict(list)
        for event in (event for event in events if event["name"].endswith("_kernel_time")):
            seconds[event["name"].removesuffix("_kernel_time"), event["args"]["op_name"]].append(event["dur"] / 1e6)
        return [(name, operator, median(times)) for (name, operator), times in seconds.items()]

    def _open(self, profile_to: Path | None = None) -> Any:
        runtime = onnxruntime()
        settings = self._settings
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = self._threads or cpu_quota() or 0
        level = f"ORT_{_LEVELS[settings.graph_optimization]}"
        options.graph_optimization_level = getattr(runtime.GraphOptimizationLevel, level)
        if profile_to:
            options.enable_profiling = True
            options.profile_file_prefix = str(profile_to)
        # Its threads would otherwise go on spinning after a call, at the cost of whatever runs next.
        entries = {"session.force_spinning_stop": "1", **settings.options}
        providers = [(settings.providers[0], settings.provider_options), *settings.providers[1:]]
        try:
            for key in entries.keys() - settings.provider_options.keys():
                options.add_session_config_entry(key, entries[key])
            session = runtime.InferenceSession(self._file, options, providers=providers)
        # Its errors derive from Exception alone.
        except Exception as error:
            name = self._file if isinstance(self._file, Path) else "the quantized graph"
            raise InputError(f"ONNX Runtime cannot open {name}: {gist(error)}.") from error
        # It takes the CPU in place of a provider that fails to start, or to run.
        session.disable_fallback()
        missing = [name for name in settings.providers if name not in session.get_providers()]
        if missing:
            raise InputError(
                f"ONNX Runtime could not start {missing[0]}. Check its libraries, or name other --providers."
            )
        return session

    def _run(self, session: Any, arrays: Sequence[Array]) -> Sequence[Array]:
        try:
            outputs: list[Array] = session.run(None, {name: arrays[at] for name, at in self._positions.items()})
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot run the model: {gist(error)}.") from error
        return outputs
