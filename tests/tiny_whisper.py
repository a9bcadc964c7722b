"""A random Whisper with two languages, a three-second window and a vocabulary of single bytes."""

from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

RATE = 16_000
WINDOW = 3
LANGUAGES = ("en", "de")
SPECIAL = ("endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe", "nospeech", "notimestamps")
IDS = {name: index for index, name in enumerate(SPECIAL, 256)}
FIRST_TIME = IDS["notimestamps"] + 1
TIMES = WINDOW * 50 + 1


def saved_whisper(folder, *, width=32, multilingual=True, **settings):
    """Save a model with its processor, and return the folder. Its weights are so large that its tokens vary."""
    torch.manual_seed(0)
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), IDS["endoftext"])
    ends["decoder_start_token_id"] = IDS["startoftranscript"]
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 2 * width}
    config = transformers.WhisperConfig(
        vocab_size=FIRST_TIME + TIMES,
        num_mel_bins=8,
        d_model=width,
        max_source_positions=WINDOW * 50,
        max_target_positions=20,
        init_std=0.3,
        suppress_tokens=None,
        begin_suppress_tokens=None,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **ends | settings,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    with torch.no_grad():
        table = model.proj_out.weight
        # Otherwise the text would seldom end, and the many times together would always outweigh it.
        table[IDS["endoftext"]] *= 2
        table[FIRST_TIME:] *= 0.8
        for name, values in model.named_parameters():
            if name.endswith("bias"):
                values.normal_(0, 0.1)
    languages = {
        "lang_to_id": {f"<|{code}|>": IDS[code] for code in LANGUAGES},
        "task_to_id": {name: IDS[name] for name in ("translate", "transcribe")},
    }
    model.generation_config = transformers.GenerationConfig(
        max_length=20,
        no_timestamps_token_id=IDS["notimestamps"],
        max_initial_timestamp_index=10,
        suppress_tokens=[*range(0, 256, 3), *range(IDS["startoftranscript"], FIRST_TIME)],
        begin_suppress_tokens=[220, IDS["endoftext"]],
        is_multilingual=multilingual,
        **ends | (languages if multilingual else {}),
    )
    vocabulary = {piece: index for index, piece in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{name}|>" for name in SPECIAL[1:]]})
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=WINDOW)
    model.save_pretrained(folder)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    return Path(folder)


def sound(seconds, seed):
    """Return a few tones in a row, with a little noise."""
    random = np.random.default_rng(seed)
    pitches = random.uniform(100, 4000, int(seconds * 10) + 1).repeat(RATE // 10)[: int(seconds * RATE)]
    tones = np.sin(2 * np.pi * np.cumsum(pitches) / RATE)
    return (0.3 * tones + random.normal(0, 0.003, len(tones))).astype(np.float32)
