"""Reads how a Whisper model hears and writes, from its feature extractor, tokenizer and generation config."""

from __future__ import annotations

import re
from typing import Any

from ovdeploy import journal
from ovdeploy.errors import InputError, gist
from ovdeploy.imports import import_extra
from ovdeploy.modalities.recording import RecordingPreprocessing
from ovdeploy.tasks.transcription_rules import TranscriptionRules

WHISPER = "WhisperForConditionalGeneration"
# OpenAI's thresholds for silence. Its models' configs leave them out.
_SILENCE_PROBABILITY = 0.6
_LEAST_LOG_PROBABILITY = -1.0
# Settings with which transformers would write other tokens than the likeliest, and the values that turn them off.
_NOT_GREEDY = {
    "num_beams": 1,
    "do_sample": False,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "condition_on_prev_tokens": False,
}


def processor_of(module: Any) -> Any:
    """Return the feature extractor and tokenizer that were saved with a model. Raise InputError without them."""
    transformers = import_extra("transformers", "transformers", "A Hugging Face model")
    try:
        if not module.name_or_path:
            raise ValueError("it was not loaded from a folder or the hub")
        with journal.quiet():
            processor = transformers.WhisperProcessor.from_pretrained(module.name_or_path, trust_remote_code=False)
        # From a folder without a vocabulary, transformers makes a tokenizer that knows no word.
        if len(processor.tokenizer) <= len(processor.tokenizer.added_tokens_decoder):
            raise ValueError("there is no vocabulary")
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"This Whisper model comes without a usable processor: {gist(error)}. Save the model and its "
            "WhisperProcessor in one folder with save_pretrained, and name that folder."
        ) from error
    return processor


def rules_of(module: Any, processor: Any) -> TranscriptionRules:
    """Return a model's rules. The tokenizer names the special tokens that an old generation config leaves out."""
    generation = module.generation_config
    extractor = processor.feature_extractor
    ids = processor.tokenizer.get_vocab()
    if unfollowed := [name for name, off in _NOT_GREEDY.items() if _setting(generation, name, off) != off]:
        journal.warn(f"A bundle always takes the likeliest token, so the model's {', '.join(unfollowed)} is not used.")
    no_timestamps = _setting(generation, "no_timestamps_token_id", ids.get("<|notimestamps|>"))
    if no_timestamps is None:
        raise InputError(
            "This Whisper model has no <|notimestamps|> token. Save it with the processor of its base model."
        )
    languages = _language_tokens(module, ids)
    task = _task_token(generation, ids) if languages else None
    eos = generation.eos_token_id
    end = int(eos[0] if isinstance(eos, list) else eos)
    pieces = {index: piece for piece, index in ids.items()}
    size = module.config.vocab_size
    positions = module.config.max_target_positions
    return TranscriptionRules(
        sample_rate=extractor.sampling_rate,
        mel_bins=extractor.feature_size,
        fft_size=extractor.n_fft,
        hop=extractor.hop_length,
        window=module.config.max_source_positions * module.model.encoder.conv2.stride[0],
        start=generation.decoder_start_token_id,
        end=end,
        no_timestamps=no_timestamps,
        languages=tuple(languages) or ("en",),
        language_tokens=tuple(languages.values()),
        task=task,
        suppressed=tuple(token for token in generation.suppress_tokens or () if 0 <= token < size),
        suppressed_at_start=tuple(token for token in generation.begin_suppress_tokens or () if 0 <= token < size),
        most_tokens=generation.max_new_tokens or generation.max_length or positions,
        positions=positions,
        latest_first_time=_setting(generation, "max_initial_timestamp_index", None),
        silence_probability=_setting(generation, "no_speech_threshold", _SILENCE_PROBABILITY),
        least_log_probability=_setting(generation, "logprob_threshold", _LEAST_LOG_PROBABILITY),
        vocabulary=" ".join(pieces.get(index, "") for index in range(end)),
    )


def preprocessing_of(module: Any, rules: TranscriptionRules, language: str | None) -> RecordingPreprocessing:
    """Return a model's preprocessing. Its usual language is `language`, or else the one that its config names."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    generation = module.generation_config
    forced = _forced_tokens(generation).get(1)
    own = _setting(
        generation, "language", dict(zip(rules.language_tokens, rules.languages, strict=False)).get(forced or -1)
    )
    preprocessing = RecordingPreprocessing(rules.sample_rate, languages=rules.languages)
    named = str(language or own or "").lower().strip("<|>")
    if not named:
        return preprocessing
    code = rules.languages[preprocessing.language_index(TO_LANGUAGE_CODE.get(named, named))]
    return RecordingPreprocessing(rules.sample_rate, languages=rules.languages, default_language=code)


def _setting(generation: Any, name: str, default: Any) -> Any:
    value = getattr(generation, name, None)
    return default if value is None else value


def _forced_tokens(generation: Any) -> dict[int, int | None]:
    """Return the tokens that an older config puts at the start of every text, by their position."""
    return dict(_setting(generation, "forced_decoder_ids", ()))


def _language_tokens(module: Any, ids: dict[str, int]) -> dict[str, int]:
    """Return the token of each language by its code, or nothing for a model that knows only English."""
    generation = module.generation_config
    listed = _setting(generation, "lang_to_id", None)
    # The English models' vocabulary is one token shorter.
    if not _setting(generation, "is_multilingual", bool(listed) or module.config.vocab_size >= 51865):
        return {}
    listed = listed or {token: index for token, index in ids.items() if re.fullmatch(r"<\|[a-z]{2,3}\|>", token)}
    return {token.strip("<|>"): listed[token] for token in sorted(listed, key=listed.__getitem__)}


def _task_token(generation: Any, ids: dict[str, int]) -> int | None:
    """Return the token that asks for what the config names, which is a transcript unless it names a translation."""
    task = _setting(generation, "task", None)
    if task is None and (forced := _forced_tokens(generation).get(2)) is not None:
        return forced
    task = task or "transcribe"
    token: int | None = _setting(generation, "task_to_id", {}).get(task, ids.get(f"<|{task}|>"))
    return token
