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
    varied = [one.inputs for one in itertools.islice(varied_texts([call], text_bundle), 80)]
    copies = np.concatenate([one["input_ids"] for one in varied if one["input_ids"].shape == ids.shape])
    assert (np.isin(copies, special) == np.isin(ids, special)).all() and copies.dtype == ids.dtype
    assert 0.1 < np.mean(copies != ids) < 0.5 and len(np.unique(copies)) > len(np.unique(ids)) + 2
    assert (call.inputs["input_ids"] == ids).all()

    longer = [one for one in varied if one["input_ids"].size > ids.size]
    assert 0.35 < sum(one["input_ids"].size for one in longer) / sum(one["input_ids"].size for one in varied) < 0.65
    for one in longer:
        row = one["input_ids"][0]
        assert len(row) <= text_bundle.manifest.modality.max_length and row.dtype == ids.dtype
        assert row[np.isin(row, special)].tolist() == ids[np.isin(ids, special)].tolist() and row[-1] == ids[0, -1]
        assert one["attention_mask"].shape == one["input_ids"].shape and one["attention_mask"].all()
