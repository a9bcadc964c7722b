"""Lists the settings of sentence-transformers that a bundle follows or can do without, and refuses any other."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ovdeploy.checkpoints.sentence_head import POOLING_MODES
from ovdeploy.errors import InputError

# For each setting: the values that it may have, the settings inside it, or ANY.
Known = Mapping[str, Any]
ANY = object()


def _any_of(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, ANY)


WHOLE_MODEL = {
    "model_type": ("SentenceTransformer", "CrossEncoder"),
    **_any_of("prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim", "activation_fn"),
    # These do not change an answer in float32.
    **_any_of("__version__", "requirements", "keep_in_fp32_modules"),
}
_VECTORS = dict.fromkeys(("module_input_name", "module_output_name"), ("sentence_embedding",))
MODULES: Mapping[str, Known] = {
    "Pooling": _any_of(
        "embedding_dimension", "word_embedding_dimension", "include_prompt", "pooling_mode", *POOLING_MODES.values()
    ),
    "Dense": _any_of("in_features", "out_features", "bias", "activation_function", "use_residual"),
    "LayerNorm": _any_of("dimension"),
    "Dropout": _any_of("dropout"),
    "Normalize": {},
}
_MODEL_ARGUMENTS = _any_of("trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "add_pooling_layer")
_TOKENIZER_ARGUMENTS = {
    **dict.fromkeys(("padding_side", "truncation_side"), ("left", "right")),
    **_any_of("trust_remote_code", "use_fast", "model_max_length"),
}


def module_settings(kind: str) -> Known:
    """Return the known settings of a module that comes after the encoder, such as "Pooling"."""
    return {**MODULES[kind], **_VECTORS}


def encoder_settings(*, is_cross_encoder: bool) -> Known:
    """Return the known settings of the Transformer module."""
    call = {
        "method": ("forward",),
        "method_output_name": ("logits" if is_cross_encoder else "last_hidden_state",),
        "format": ("flat", "structured"),
    }
    return {
        "transformer_task": ("sequence-classification" if is_cross_encoder else "feature-extraction",),
        "module_output_name": ("scores" if is_cross_encoder else "token_embeddings",),
        "modality_config": dict.fromkeys(("text", "message", "image", "audio"), call),
        "processing_kwargs": {
            "text": {"max_length": ANY, "padding": (True, "longest"), "truncation": (True, "longest_first")},
            "chat_template": _any_of("add_generation_prompt", "enable_thinking"),
        },
        **_any_of("max_seq_length", "do_lower_case", "unpad_inputs"),
        # Each has an older name and a newer one.
        **dict.fromkeys(("model_args", "model_kwargs"), _MODEL_ARGUMENTS),
        **dict.fromkeys(("tokenizer_args", "processor_kwargs"), _TOKENIZER_ARGUMENTS),
        **dict.fromkeys(("config_args", "config_kwargs"), _any_of("trust_remote_code", "use_cache")),
    }


def require_followed(settings: Any, known: Known, name: str, file: str) -> None:
    """Raise InputError if `file` of the model `name` has a setting, or a value of one, that is not `known`."""
    if not isinstance(settings, Mapping):
        raise InputError(f"The {file} of {name} must hold an object of settings. Save the model again.")
    if found := _first_unknown(settings, known):
        raise InputError(
            f"A bundle cannot follow the setting {found} of {name}, so its answers could differ from the model's. To "
            f"do without it, remove it from a copy of the model's {file}."
        )


def _first_unknown(settings: Mapping[str, Any], known: Known) -> str | None:
    """Return the dotted name and the value of the first setting that is set and not known, or None."""
    for key, value in settings.items():
        allowed = known.get(key, ())
        if allowed is ANY or value in (None, {}, []):
            continue
        if isinstance(allowed, Mapping) and isinstance(value, Mapping):
            if inner := _first_unknown(value, allowed):
                return f"{key}.{inner}"
        elif isinstance(allowed, Mapping) or value not in allowed:
            return f"{key} = {value!r:.60}"
    return None
