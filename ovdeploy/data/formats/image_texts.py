"""Reads the data of an image and text model: images with captions, images with classes, or bare images."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Sequence

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.data.dataset import Dataset, Indexed
from ovdeploy.data.formats.base import Evidence, Reader, Source
from ovdeploy.data.formats.captions import ROWS_OF_A_CLASS, Captioned, captioned_images
from ovdeploy.data.labels import are_placeholders
from ovdeploy.errors import InputError, first_few
from ovdeploy.modalities.text import TextPreprocessing
from ovdeploy.signature import Array, Signature, Tensors, TensorSpec
from ovdeploy.tasks.classification import Classification, true_class
from ovdeploy.tasks.outputs import first_output
from ovdeploy.tasks.samples import Corpus, Judgements, MatchingTexts, NamedClass, Sample

# The default of transformers' zero-shot pipeline.
CLASS_PROMPT = "This is a photo of {}."
_WORDS_OF_A_SENTENCE = 3
# An id such as 17 or n01440764 has no two letters in a row, and no letter outside ASCII.
_WORD = re.compile(r"[^\W\d_]{2}|[^\W\d_a-zA-Z]")


class ImageTextReader(Reader[Source]):
    """Reads captions if the data has any, and otherwise has the data read as a classifier's would be."""

    name = "images with texts"
    # It claims all data, since it hands on what has no captions.
    evidence = Evidence.DESCRIPTION
    label_types = (MatchingTexts,)

    def detect(self, source: Source) -> Source:
        return source

    def read(self, found: Source, source: Source) -> Dataset:
        from ovdeploy.data.formats.registry import read_source

        for_classifier = dataclasses.replace(source, encoder=_as_classifier(source.encoder))
        captioned = captioned_images(for_classifier)
        if isinstance(captioned, Captioned):
            return _as_classes(captioned, source) if _are_classes(captioned) else _with_captions(captioned, source)
        dataset = read_source(captioned)
        return _with_prompts(dataset, source, source.manifest.labels) if source.labelled else dataset


def _as_classifier(encoder: Encoder) -> Encoder:
    """Return an encoder of the same images for a classifier with the model's labels, or else of any classes."""
    manifest = encoder.manifest
    signature = Signature(manifest.signature.inputs, (TensorSpec("logits", (None, None), "float32", 0),))
    classifier = dataclasses.replace(manifest, signature=signature, task=Classification.name, task_known=True)
    return Encoder(classifier, encoder.files)


def _corpus_of(texts: Sequence[str], encoder: Encoder) -> Corpus:
    """Return the texts as a corpus for the model's text tower."""
    # Made at its first use, since an export reads the data before it has the text tower.
    text_encoder = functools.cache(lambda: encoder.for_tower(TextPreprocessing.kind))

    def vector(outputs: Tensors) -> Array:
        return np.array(first_output(outputs)[0], np.float32)

    return Corpus(len(texts), lambda index: text_encoder()(texts[index]), vector, tower=TextPreprocessing.kind)


def _are_classes(captioned: Captioned) -> bool:
    """Return whether each image has one of a few texts, among which recall at 5 could hardly fail."""
    different = {own[0] for own in captioned.texts}
    return all(len(own) == 1 for own in captioned.texts) and ROWS_OF_A_CLASS * len(different) <= len(captioned.texts)


def _as_classes(captioned: Captioned, source: Source) -> Dataset:
    """Return images whose texts are classes. Texts that are sentences already are their own prompts."""
    if not source.labelled:
        return captioned.images.mapped(lambda sample: dataclasses.replace(sample, target=None))
    names = tuple(sorted({own[0] for own in captioned.texts}))
    places = {name: place for place, name in enumerate(names)}
    images = captioned.images.mapped(
        lambda sample: dataclasses.replace(sample, target=places[captioned.texts[int(sample.target)][0]])
    )
    images.class_names = names
    are_sentences = all(len(name.split()) >= _WORDS_OF_A_SENTENCE for name in names)
    return _with_prompts(images, source, names if are_sentences and len(names) > 1 else None)


def _with_captions(captioned: Captioned, source: Source) -> Indexed:
    """Return the images as queries of a corpus of all the different captions, in which each has to find its own."""
    places = {text: place for place, text in enumerate(dict.fromkeys(t for own in captioned.texts for t in own))}
    corpus = _corpus_of(list(places), source.encoder)

    def with_texts(sample: Sample) -> Sample:
        documents = tuple(dict.fromkeys(places[text] for text in captioned.texts[int(sample.target)]))
        target = Judgements(dict.fromkeys(documents, 1)) if source.labelled else None
        return dataclasses.replace(sample, target=target, corpus=corpus, documents=documents)

    return captioned.images.mapped(with_texts)


def _with_prompts(dataset: Dataset, source: Source, labels: tuple[str, ...] | None) -> Dataset:
    """Return images whose labels are class indices with a corpus of one prompt for each class.

    `labels` are prompts as they are. Without them the prompts are made from the data's class names, and classes that
    have no names in words are dropped, which leaves bare images.
    """
    # torchvision's datasets have their names in `classes`.
    names = labels or dataset.class_names or tuple(map(str, getattr(source.loader, "classes", ())))
    if not labels and (len(names) < 2 or are_placeholders(names) or not all(map(_WORD.search, names))):
        if isinstance(dataset, Indexed) and dataset[0].target is not None:
            journal.note(
                "The data's labels are left out, since they are not two or more classes with names in words. To score "
                "them, export with --labels and a prompt for each class"
            )
        bare = dataset.mapped(lambda sample: dataclasses.replace(sample, target=None))
        bare.class_names = None
        return bare
    prompts = labels or [CLASS_PROMPT.format(name.replace("_", " ")) for name in names]
    if len(set(prompts)) < len(prompts):
        raise InputError(f"Two classes have the same prompt, among {first_few(prompts)}. Give each its own name.")
    if not labels:
        journal.assume(f"the prompts are like '{prompts[0]}' (to write your own, export with --labels)")
    corpus = _corpus_of(prompts, source.encoder)

    def with_texts(sample: Sample) -> Sample:
        if sample.target is None:
            return sample
        return dataclasses.replace(sample, target=NamedClass(true_class(sample, len(names)), names), corpus=corpus)

    return dataset.mapped(with_texts)
