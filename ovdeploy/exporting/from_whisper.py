"""Exports a Whisper model from transformers as a bundle of two graphs, and checks them against it."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.manifest import TRANSCRIBING, GraphSpec, Manifest
from ovdeploy.bundle.publishing import save_graphs
from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.checkpoints.whisper_settings import WHISPER, preprocessing_of, processor_of, rules_of
from ovdeploy.errors import InputError, ParityError
from ovdeploy.evaluation.parity import compare_outputs
from ovdeploy.exporting.attempts import Attempt
from ovdeploy.exporting.describing import check_samples
from ovdeploy.exporting.job import Conversion, Exported, Job
from ovdeploy.exporting.options import ConversionOptions
from ovdeploy.exporting.whisper_graphs import whisper_graphs
from ovdeploy.modalities.recording import LANGUAGE, TIMESTAMPS, WAVEFORM
from ovdeploy.parity import OutputParity, Parity
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.spectrogram import Spectrogram
from ovdeploy.runtime.token_decoders import LOGITS, POSITIONS, READ_TOKENS
from ovdeploy.runtime.transcribing import DECODER, ENCODED, ENCODER, FEATURES
from ovdeploy.settings.export import ConversionSettings
from ovdeploy.signature import Array, Signature, TensorSpec
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.speech import Speech
from ovdeploy.tasks.transcription import Transcription
from ovdeploy.tasks.transcription_rules import (
    HEARD_LANGUAGE,
    PROBABILITIES,
    SEGMENT_ENDS,
    SEGMENT_TIMES,
    TOKENS,
    TranscriptionRules,
)

_ROUTE = "built"
_OWN_OPTIONS = ("task", "language", "weights_dtype")
# Each check runs the encoder on a whole window, twice.
_CHECKED_SAMPLES = 2
_CHECKED_TOKENS = 12
_EXAMPLE_SECONDS = 5


def is_whisper(model: TorchModel, job: Job) -> bool:
    """Return whether the model is a Whisper that is to transcribe, and not to give the outputs of one forward pass."""
    return type(model.module).__name__ == WHISPER and job.example is None and job.options.get("task") != Task.name


def export_whisper(model: TorchModel, job: Job) -> Exported:
    """Build a Whisper model's graphs in a new work folder, and check their outputs against the model's.

    Raise ParityError if they differ, as where its config changes the architecture.
    """
    started = time.perf_counter()
    _refuse_other_options(job)
    module: Any = model.module
    processor = processor_of(module)
    rules = rules_of(module, processor)
    with journal.progress("Building the encoder and the decoder"):
        graphs, modules = whisper_graphs(module)
    signatures = {name: Signature.of(graph).unbatched() for name, graph in graphs.items()}
    signatures[DECODER] = dataclasses.replace(signatures[DECODER], stepped=(READ_TOKENS, POSITIONS))
    manifest = Manifest(
        _signature(rules),
        task=Transcription.name,
        task_known=True,
        preprocessing=preprocessing_of(module, rules, job.options.get("language")),
        graphs=tuple(GraphSpec(name, signature) for name, signature in signatures.items()),
        flow=TRANSCRIBING,
        transcription=rules,
    )
    saving = job.save_options(manifest, "fp32")
    folder = job.new_folder()
    save_graphs(graphs, folder, fp16=saving.fp16)
    del graphs

    encoder = Encoder(manifest)
    samples, _ = check_samples(job.data, encoder, job.options)
    cases = [manifest.modality.made_up_sample(encoder), *((one.name, one.inputs) for one in samples[:_CHECKED_SAMPLES])]
    with journal.progress("Checking the graphs"), journal.quiet():
        engines = {
            name: Engine(Bundle(folder / f"{name}.xml").read_model(), signature, Settings())
            for name, signature in manifest.signatures.items()
        }
        check = _Check(module, processor.feature_extractor, rules, engines, saving.tolerance)
        parity = Parity.of([check(name, inputs[WAVEFORM][0]) for name, inputs in filter(None, cases)])
    if not parity.passed:
        raise ParityError(
            f"The graphs differ from this Whisper model, so nothing was written: {parity.worst}. ovdeploy builds "
            "OpenAI's architecture, and this one must have been changed. Export it with optimum-intel.",
            parity,
        )
    saved = dataclasses.replace(manifest, precision="fp16" if saving.fp16 else "fp32", full_range_weights=False)
    attempt = Attempt(_ROUTE, round(time.perf_counter() - started, 2), free_batch=False)
    return Exported(Conversion(folder, saved, parity, modules, (attempt,)), manifest, {})


def _refuse_other_options(job: Job) -> None:
    """Raise InputError if the job has an option that cannot apply to a Whisper model."""
    if job.onnx_only:
        raise InputError("A Whisper model is two graphs and a loop, which one ONNX file cannot hold. Use --format ir.")
    if job.options.get("task") not in (None, Transcription.name, Speech.name):
        raise InputError(f"A Whisper model's task is '{Transcription.name}'. Leave out --task.")
    for name, value in job.options.items():
        is_given = value is not None and value is not getattr(ConversionSettings, name, False)
        if is_given and name in ConversionOptions.__annotations__ and name not in _OWN_OPTIONS:
            raise InputError(f"--{name.replace('_', '-')} does not apply to a Whisper model. Leave it out.")


def _signature(rules: TranscriptionRules) -> Signature:
    """Return what the whole model takes and gives. A call is one recording, so nothing has a batch axis."""
    inputs = (
        TensorSpec(WAVEFORM, (1, None), "float32", example_shape=(1, _EXAMPLE_SECONDS * rules.sample_rate)),
        TensorSpec(LANGUAGE, (1,), "int32", value_range=(0, 0)),
        TensorSpec(TIMESTAMPS, (1,), "int32", value_range=(0, 0)),
    )
    outputs = (
        TensorSpec(TOKENS, (None,), "int32"),
        TensorSpec(PROBABILITIES, (None,), "float32"),
        TensorSpec(SEGMENT_ENDS, (None,), "int32"),
        TensorSpec(SEGMENT_TIMES, (None, 2), "float32"),
        TensorSpec(HEARD_LANGUAGE, (1,), "int32"),
    )
    return Signature(inputs, outputs)


@dataclasses.dataclass(frozen=True)
class _Check:
    """Compares the spectrogram, the encoder and the decoder, which runs a token at a time, with transformers' own."""

    module: Any
    extractor: Any
    rules: TranscriptionRules
    engines: Mapping[str, Engine]
    tolerance: float

    def __call__(self, case: str, wave: Array) -> list[OutputParity]:
        rules = self.rules
        length = rules.window * rules.hop
        wave = wave[:length]
        count = min(_CHECKED_TOKENS, rules.positions)
        tokens = np.append(rules.start, np.random.default_rng(0).integers(rules.end, size=count - 1))[None]
        features = self.extractor(wave, sampling_rate=rules.sample_rate, max_length=length, return_tensors="pt")
        with torch.no_grad():
            result = self.module(features.input_features, decoder_input_ids=torch.from_numpy(tokens))
        expected = {FEATURES: features.input_features, ENCODED: result.encoder_last_hidden_state, LOGITS: result.logits}

        actual = {FEATURES: Spectrogram(rules)(wave)[None]}
        actual |= self.engines[ENCODER](actual)
        actual |= self.engines[DECODER](
            {READ_TOKENS: tokens, POSITIONS: np.arange(count)[None], ENCODED: actual[ENCODED]}
        )
        return compare_outputs({name: one.numpy() for name, one in expected.items()}, actual, case, self.tolerance)
