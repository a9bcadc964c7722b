"""`optimize` stores the lengths at which single texts run fastest."""

from pathlib import Path

import numpy as np
import pytest

import ovdeploy
import tiny_text
from ovdeploy.runtime.lengths import FewLengths


@pytest.fixture
def optimize(text_bundle, monkeypatch):
    monkeypatch.setattr("ovdeploy.search.study.selection._tuned", lambda *_: None)
    Path("texts.txt").write_text("\n".join(tiny_text.TEXTS), encoding="utf-8")
    return lambda **options: ovdeploy.optimize(
        text_bundle, "texts.txt", drop=0.05, confidence=0.5, max_trials=1, output="out.ov", **options
    )


def test_the_bundle_has_lengths_that_suit_its_data_and_keep_its_answers(optimize):
    result = optimize()
    assert result.lengths == ovdeploy.Bundle("out.ov").manifest.lengths != ()
    # The longest text has 10 tokens.
    assert max(result.lengths) <= 12
    fixed, free = ovdeploy.Predictor("out.ov"), ovdeploy.Predictor("out.ov", lengths=())
    for text in [*tiny_text.TEXTS[::7], "very " * 30 + "good"]:
        np.testing.assert_allclose(fixed.predict(text).scores, free.predict(text).scores, atol=0.01)


def test_a_bundle_for_throughput_has_none(optimize):
    assert optimize(mode="throughput").lengths == ()


def test_lengths_whose_kernels_give_other_answers_are_left_out(optimize, monkeypatch):
    right = FewLengths.__call__

    def wrong_at_fixed_lengths(own, inputs):
        return {name: values + bool(own._fixed) for name, values in right(own, inputs).items()}

    monkeypatch.setattr(FewLengths, "__call__", wrong_at_fixed_lengths)
    result = optimize()
    assert result.met and result.lengths == ()
