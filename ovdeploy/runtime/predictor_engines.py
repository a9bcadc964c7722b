"""Keeps the one compiled model behind a Predictor's answers and its raw outputs."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Sequence

from ovdeploy.runtime import lifecycle
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.lengths import FewLengths, engines_at_lengths
from ovdeploy.runtime.loading import Loader
from ovdeploy.runtime.read_ahead import ThreadQuota
from ovdeploy.runtime.several_graphs import ModelEngine
from ovdeploy.runtime.unread_outputs import outputs_to_keep


class PredictorEngines:
    """Compiles a model once, and offers it as one engine for answers and one for every output.

    Where outputs that no answer needs cost much, such as an auxiliary head, it is compiled without them. The first
    caller that wants every output then waits for the whole model, which takes the other's place.

    Attributes:
        answering: The engine that gives only the outputs which the task decodes.
        by_length: Further such engines, each for one text of one of `lengths`.
        for_items: Runs encoded items on whichever of those is fastest for them.
    """

    def __init__(self, loader: Loader, settings: Settings, lengths: Sequence[int] | None = None) -> None:
        self._kept = outputs_to_keep(loader.bundle.manifest)
        self._quota = ThreadQuota(settings.threads)
        self._compiling = threading.Lock()
        self._loader = loader
        for_answers = dataclasses.replace(loader, kept_outputs=self._kept)
        engine = for_answers.model_engine(settings)
        self._settings = settings.settled_on(engine.device)
        self.by_length = engines_at_lengths(for_answers, self._settings, lengths)
        for fixed in self.by_length.values():
            fixed.quota = self._quota
        self._use(engine)
        self._whole = engine if engine.signature == loader.bundle.signature else None
        if self._whole is None:
            # The files may be gone or replaced by the time that it is needed.
            self._loader = dataclasses.replace(loader, held_graph=loader.bundle.read_model())

    @property
    def is_whole(self) -> bool:
        """Whether the model is compiled with every output."""
        return self._whole is not None

    def whole(self) -> ModelEngine:
        """Return the engine that gives every output, compiling it if that has not been done."""
        if self._whole is None:
            # After a fork the lock may be held by a thread that is gone.
            lifecycle.require_safe()
            with self._compiling:
                if self._whole is None:
                    self._whole = self._use(self._loader.model_engine(self._settings))
                    self._loader = dataclasses.replace(self._loader, held_graph=None)
        return self._whole

    @functools.cached_property
    def for_tensors(self) -> FewLengths:
        """What runs a caller's own tensors on whichever engine is fastest for them, and gives every output."""
        whole = self.whole()
        fixed = {length: own for length, own in self.by_length.items() if own.signature == whole.signature}
        return FewLengths(whole, self._loader.bundle.manifest, fixed)

    def _use(self, engine: ModelEngine) -> ModelEngine:
        """Give answers with this engine from now on, and return it."""
        engine.quota = self._quota
        self.answering: ModelEngine = engine.only(self._kept) if self._kept and isinstance(engine, Engine) else engine
        self.for_items = FewLengths(self.answering, self._loader.bundle.manifest, self.by_length)
        return engine
