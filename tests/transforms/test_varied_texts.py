import itertools

import numpy as np

from ovdeploy.bundle.encoder import Encoder
from ovdeploy.tasks.samples import Sample
from ovdeploy.transforms.varied_texts import has_texts, varied_texts


def test_copies_keep_their_separators_and_get_words_that_the_text_lacks(text_bundle, bundle):
    assert has_texts(text_bundle) and not has_texts(bundle)
    encoder = Encoder.of(text_bundle)
    special = list(encoder.resources.get_added_tokens_decoder())
    word = next(word for word, number in sorted(encoder.resources.get_vocab().items()) if number not in special)
    call = Sample(encoder(" ".join([word] * 8)).inputs)
    ids = call.inputs["input_ids"].copy()
    copies = np.concatenate(
        [one.inputs["input_ids"] for one in itertools.islice(varied_texts([call], text_bundle), 50)]
    )
    assert (np.isin(copies, special) == np.isin(ids, special)).all() and copies.dtype == ids.dtype
    assert 0.1 < np.mean(copies != ids) < 0.5 and len(np.unique(copies)) > len(np.unique(ids)) + 2
    assert (call.inputs["input_ids"] == ids).all()
