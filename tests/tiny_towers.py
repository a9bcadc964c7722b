"""A tiny real SigLIP that tells the colours of a picture's two halves, and a tiny CLIP with random weights."""

import itertools
import json
import string

import numpy as np
import torch
from PIL import Image

COLOURS = {
    "blue": (0, 0, 1),
    "green": (0, 1, 0),
    "grey": (0.5, 0.5, 0.5),
    "pink": (1, 0, 1),
    "red": (1, 0, 0),
    "yellow": (1, 1, 0),
}
PAIRS = list(itertools.product(COLOURS, COLOURS))
WORDS = [*COLOURS, "this", "is", "a", "photo", "of", "and"]
PIECES = ["<pad>", "</s>", "<unk>", *(f"▁{word}" for word in WORDS), "▁", *string.ascii_lowercase]
LENGTH = 12
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION = {"image_size": 16, "patch_size": 8, **_SIZES}


def picture(left, right, seed):
    """Blotches, with a tint in each half."""
    pixels = np.random.default_rng(seed).uniform(0, 120, (4, 4, 3)).repeat(4, 0).repeat(4, 1)
    pixels[:, :8] += np.multiply(COLOURS[left], 130)
    pixels[:, 8:] += np.multiply(COLOURS[right], 130)
    return Image.fromarray(pixels.astype(np.uint8))


def siglip_ids(words):
    """The tokens of a text of plain words, padded with </s> as SigLIP pads."""
    ids = [PIECES.index(f"▁{word}") for word in words.split()]
    return ids + [1] * (LENGTH - len(ids))


def save_siglip(folder):
    """Saves it with the files that SiglipTokenizer writes, which include no tokenizer.json."""
    import transformers
    from transformers.convert_slow_tokenizer import import_protobuf

    torch.manual_seed(0)
    text = {"vocab_size": len(PIECES), "max_position_embeddings": LENGTH, "projection_size": 32, **_SIZES}
    ids = {"bos_token_id": None, "eos_token_id": 1}
    model = transformers.SiglipModel(transformers.SiglipConfig(text_config=text | ids, vision_config=_VISION))
    model.logit_scale.data.fill_(2.5)
    model.logit_bias.data.fill_(-8)
    texts = [f"{left} and {right}" for left, right in PAIRS] + [f"this is a photo of {name}" for name in COLOURS]
    shown = PAIRS + [(name, name) for name in COLOURS]
    tokens = torch.tensor([siglip_ids(one) for one in texts])
    truth = torch.tensor([[float(pair == other) for other in shown] for pair in PAIRS])
    optimizer = torch.optim.Adam(model.parameters(), 4e-3)
    for step in range(70):
        pixels = np.stack([picture(*pair, seed=(step, number)) for number, pair in enumerate(PAIRS)])
        logits = model(tokens, torch.tensor(pixels).permute(0, 3, 1, 2) / 127.5 - 1).logits_per_image
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, truth / truth.sum(1, keepdim=True)).backward()
        optimizer.step()
    model.save_pretrained(folder)
    transformers.SiglipImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    pieces = import_protobuf().ModelProto()
    pieces.trainer_spec.unk_id = 2
    for piece in PIECES:
        pieces.pieces.add(piece=piece, score=-1)
    (folder / "spiece.model").write_bytes(pieces.SerializeToString())
    settings = {"tokenizer_class": "SiglipTokenizer", "model_input_names": ["input_ids"], "model_max_length": LENGTH}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def save_clip(folder):
    import transformers

    torch.manual_seed(0)
    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocabulary = {token: number for number, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    ids = {"bos_token_id": 52, "eos_token_id": 53, "pad_token_id": 53}
    text = {"vocab_size": len(vocabulary), "max_position_embeddings": 40, **ids, **_SIZES}
    config = transformers.CLIPConfig(text_config=text, vision_config=_VISION, projection_dim=24)
    transformers.CLIPModel(config).save_pretrained(folder)
    transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=40).save_pretrained(folder)
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    processor.save_pretrained(folder)
    return folder


def write_classes(folder, count):
    for number, name in zip(range(count), itertools.cycle(COLOURS)):
        (folder / name).mkdir(parents=True, exist_ok=True)
        picture(name, name, number).save(folder / name / f"{number}.png")
    return folder


def write_captioned(folder, count):
    """Writes pictures, and returns each one's caption by its file's name. Dots keep all the captions apart."""
    folder.mkdir(parents=True, exist_ok=True)
    captions = {}
    for number, (left, right) in zip(range(count), itertools.cycle(PAIRS)):
        picture(left, right, number).save(folder / f"{number}.png")
        captions[f"{number}.png"] = f"{left.title()} and {right}" + "." * (number // len(PAIRS))
    return captions
