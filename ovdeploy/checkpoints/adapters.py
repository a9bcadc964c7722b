"""Merges a LoRA or other PEFT adapter into its base model."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path
from typing import Any

import torch

from ovdeploy import journal
from ovdeploy.checkpoints import hugging_face
from ovdeploy.checkpoints.architectures import build_architecture
from ovdeploy.checkpoints.fitting import tensors_of
from ovdeploy.checkpoints.formats import ADAPTER_WEIGHTS
from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.checkpoints.options import LoadOptions
from ovdeploy.checkpoints.reading import Weights, read_checkpoint
from ovdeploy.errors import InputError, first_few, gist
from ovdeploy.imports import import_extra

_PREFIX = "base_model.model."
_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "FEATURE_EXTRACTION": "AutoModel",
}
_HEAD = re.compile(r"(^|\.)(classifier|score)(\.out_proj|\.[0-9]+)?\.weight$")
_PROCESSOR_FILES = ("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json")
_NAME_THE_BASE = (
    "Name the base model with --arch: hf:ORG/NAME, its folder, timm:NAME, torchvision:NAME, or file.py:function for "
    "a function that returns it with its weights loaded."
)


def load(name: str, options: LoadOptions) -> TorchModel:
    """Load a PEFT adapter from a hub id or a folder, and return its base model with the adapter merged in."""
    with journal.quiet():
        peft = import_extra("peft", "peft", f"{name} is a LoRA or other PEFT adapter. Merging it")
        config, weights = _read(peft, name)
        base = options.get("arch") or _recorded_base(config, name)
        arguments = dict(options.get("arch_args") or {})
        what = f"{name} is a PEFT adapter ({config.peft_type.value})"
        if config.is_prompt_learning:
            raise _cannot_merge(what)
        if not base:
            raise InputError(f"{what}, and does not say which model it adapts. {_NAME_THE_BASE}")
        if Path(base).is_dir() or base.startswith("hf:") or not options.get("arch"):
            return _on_transformers(
                peft, config, weights, name, base.removeprefix("hf:"), arguments, hugging_face.task_in(options)
            )
        # A tensor that differs between two builds is random, so the adapter must hold it.
        model = build_architecture(base, arguments, None)
        first = tensors_of(model.module)
        second = tensors_of(build_architecture(base, arguments, None).module)
        _require_trained([key for key in first if not torch.equal(first[key], second[key])], weights, base)
        return dataclasses.replace(model, module=_merge(peft, model.module, config, weights, name, base))


def merged(module: Any) -> Any:
    """Merge a module's PEFT adapter into its weights, in place, and return the plain module, which is faster.

    A module whose adapter is switched off, or cannot be merged, is returned as it is.
    """
    is_switched_off = any(getattr(part, "disable_adapters", False) is True for part in module.modules())
    if is_switched_off or not hasattr(module, "merge_and_unload"):
        return module
    try:
        with journal.quiet():
            plain = module.merge_and_unload()
    except (NotImplementedError, ValueError) as error:
        journal.note(f"The adapter is left unmerged: {gist(error)}")
        return module
    journal.note("Merged the adapter into its base model")
    # PEFT froze the weights that now hold what the adapter learned.
    return plain.requires_grad_()


def _read(peft: Any, name: str) -> tuple[Any, Weights]:
    try:
        config = peft.PeftConfig.from_pretrained(name)
        config.peft_type = peft.PeftType(config.peft_type)
        if not Path(name).is_dir():
            return config, peft.load_peft_weights(name, device="cpu")
    except Exception as error:
        raise InputError(
            f"The PEFT adapter {name} cannot be read: {gist(error)}. "
            "Save it again with save_pretrained, or upgrade peft."
        ) from error
    for suffix in (".safetensors", ".bin"):
        if (file := Path(name, ADAPTER_WEIGHTS + suffix)).is_file():
            return config, read_checkpoint(file).choose()[1]
    raise InputError(
        f"The PEFT adapter {name} lacks its weights, {ADAPTER_WEIGHTS}.safetensors. Copy the whole folder."
    )


def _recorded_base(config: Any, name: str) -> str | None:
    """Return the folder or hub id of the base model that the adapter's config names, or None if it names none.

    A folder is also looked for beside the adapter, since the two may have moved together after training.
    """
    base: str | None = config.base_model_name_or_path
    if not base:
        return None
    if not Path(name).is_dir():
        return base
    beside = Path(name).absolute().parent
    places = [Path(base), beside / base]
    may_be_hub_id = re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", base)
    if not may_be_hub_id:
        places.append(beside / Path(base).name)
    return next((str(place) for place in places if (place / "config.json").is_file()), base)


def _on_transformers(
    peft: Any, config: Any, weights: Weights, name: str, base: str, arguments: dict[str, Any], task: str
) -> TorchModel:
    """Load the model `base` with transformers, merge the adapter `name` into it, and return it with its metadata."""
    transformers = import_extra("transformers", "transformers", "A Hugging Face model")
    # Training scripts may save the config, with its labels, and the tokenizer beside the adapter.
    config_in = name if Path(name, "config.json").is_file() else base
    try:
        settings = transformers.AutoConfig.from_pretrained(config_in, trust_remote_code=False, **arguments)
        heads = [tensor for key, tensor in weights.items() if _HEAD.search(key)]
        if heads:
            settings.num_labels = len(heads[-1])
        recorded = (config.auto_mapping or {}).get("base_model_class") or (settings.architectures or ["AutoModel"])[0]
        kind = getattr(transformers, _CLASSES.get(config.task_type, recorded))
        module, report = kind.from_pretrained(
            base,
            config=settings,
            dtype="float32",
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
            **({"revision": config.revision} if config.revision else {}),
        )
    except Exception as error:
        raise InputError(
            f"{name} is a PEFT adapter ({config.peft_type.value}), and its base model {base} cannot be loaded: "
            f"{gist(error, 150)}. {_NAME_THE_BASE}"
        ) from error
    _require_trained([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])], weights, base)
    if module.main_input_name == "input_ids":
        _fit_vocabulary(module, weights)
    processors_in = name if any(hugging_face.holds(name, file) for file in _PROCESSOR_FILES) else base
    module = _merge(peft, module, config, weights, name, base)
    sentence = hugging_face.sentence_config(name, task)
    if not sentence and module.base_model is module:
        sentence = hugging_face.sentence_config(base, task)
    return hugging_face.described(transformers, module, name, processors_in=processors_in, sentence=sentence, task=task)


def _fit_vocabulary(module: Any, weights: Weights) -> None:
    """Resize the model's token embedding table in place, if the adapter's `weights` hold one of another length.

    That happens when tokens were added for training.
    """
    table = module.get_input_embeddings()
    place = next(name for name, part in module.named_modules() if part is table)
    for key in (f"{_PREFIX}{place}.weight", f"{_PREFIX}{place}.base_layer.weight"):
        if key in weights and len(weights[key]) != len(table.weight):
            module.resize_token_embeddings(len(weights[key]), mean_resizing=False)


def _require_trained(untrained: list[str], weights: Weights, base: str) -> None:
    """Raise InputError unless the adapter's `weights` supply every tensor named in `untrained`.

    Those are the tensors that the base model, called `base` in the message, has only as random numbers.
    """
    if lacking := sorted(name for name in untrained if _PREFIX + name not in weights):
        raise InputError(
            f"Neither the adapter nor its base model, {base}, holds {first_few(lacking, 3)}, which would be random "
            f"numbers. A new layer must be in PEFT's modules_to_save when training. {_NAME_THE_BASE}"
        )


def _merge(peft: Any, module: torch.nn.Module, config: Any, weights: Weights, name: str, base: str) -> Any:
    misfit = f"The adapter {name} does not fit {base}: {{}}. {_NAME_THE_BASE}"
    if hasattr(config, "megatron_config"):
        # With this set, PEFT would import the package that the file names.
        config.megatron_config = None
    try:
        adapted = peft.get_peft_model(module, config)
        result = peft.set_peft_model_state_dict(adapted, dict(weights))
    except Exception as error:
        raise InputError(misfit.format(f"it lacks {error}" if isinstance(error, KeyError) else gist(error))) from error
    if result.unexpected_keys:
        raise InputError(misfit.format(f"there is no place for {first_few(result.unexpected_keys, 2)}"))
    if lacking := [key for key in result.missing_keys if re.search(r"\.default(\.|$)", key)]:
        raise InputError(misfit.format(f"it lacks {first_few(lacking, 2)}"))
    journal.note(f"The base model is {base}")
    plain = merged(adapted.eval())
    if plain is adapted:
        raise _cannot_merge(f"{name} is a PEFT adapter ({config.peft_type.value})")
    return plain


def _cannot_merge(what: str) -> InputError:
    return InputError(
        f"{what} of a kind that cannot be merged into its base model. In Python, load it with "
        "peft.PeftModel.from_pretrained, and pass that module and an example to ovdeploy.export."
    )
