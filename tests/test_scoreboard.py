"""The parts of benchmarks/scoreboard.py on which its figures rest, and which need no model."""

from __future__ import annotations

import math
import random
import statistics
import sys

import pytest

from board import store
from board.attempts import measured
from board.datasets import Example, halves, linked_groups
from board.jobs import drop_and_error
from board.rows import ROWS
from board.targets import checks_for
from board.timing import mean_of_part

CASCADES = ["optimize", "--drop", "0.01", "--confidence", "0.5", "--timeout", "900"]


@pytest.mark.parametrize("seed", range(5))
def test_no_sentence_is_both_given_and_in_the_third_set(seed):
    draw = random.Random(seed).randrange
    pairs = [(f"sentence {draw(400)}", f"sentence {draw(400)}") for _ in range(120)]
    examples = list(map(Example, pairs, range(len(pairs)), linked_groups(pairs)))
    thirds = []
    for fold in (0, 1):
        given, third = halves(examples, fold)
        assert not {text for one in given for text in one.item} & {text for one in third for text in one.item}
        assert 45 <= len(third) <= 75
        thirds += [one.truth for one in third]
    assert sorted(thirds) == list(range(len(pairs)))


def test_a_value_is_made_again_only_for_another_key_or_on_request(tmp_path):
    file, make = tmp_path / "row" / "value.json", iter(range(9)).__next__
    assert [store.kept(file, key, make) for key in "aab"] == [0, 0, 1]
    assert store.kept(file, "b", make, again=True) == 2
    assert store.stored(file, "a") is None
    with pytest.raises(ZeroDivisionError):
        store.kept(file, "b", lambda: 1 / 0, again=True)
    assert store.stored(file, "b") is None


def test_any_change_to_the_source_changes_its_key(tmp_path):
    module = tmp_path / "search" / "loop.py"
    module.parent.mkdir()
    module.write_text("TRIALS = 1")
    keys = [store.key_of_source([tmp_path])]
    module.write_text("TRIALS = 2")
    keys.append(store.key_of_source([tmp_path]))
    module.rename(module.with_name("other.py"))
    keys.append(store.key_of_source([tmp_path]))
    assert len(set(keys)) == 3
    module.with_suffix(".pyc").write_text("compiled")
    assert store.key_of_source([tmp_path]) == keys[-1]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no resource module")
def test_the_peak_memory_is_the_commands_own(tmp_path):
    found = measured([sys.executable, "-c", "held = b'x' * 10**8; raise SystemExit(4)"], tmp_path, tmp_path)
    assert found["status"] == 4
    assert 0.1 < found["peak_gb"] < 0.15


def test_the_standard_error_counts_a_group_once():
    before, after = [1.0] * 40, [0.0] * 4 + [1.0] * 36
    alone = drop_and_error(statistics.fmean, before, after, range(40))
    assert alone == pytest.approx((10, 100 * math.sqrt(0.1 * 0.9 / 39)))
    in_fours = drop_and_error(statistics.fmean, before, after, [number // 4 for number in range(40)])
    assert in_fours == pytest.approx((10, 100 * math.sqrt(0.1 * 0.9 / 9)))


def test_a_mean_from_easy_items_is_scaled_to_all_items():
    assert mean_of_part({0: 0.5, 1: 0.5}, guide={0: 1.0, 1: 1.0, 2: 1.0, 3: 9.0}) == 1.5


def figures(against_intel, against_float=3.0, not_faster=None):
    speedups = dict.fromkeys(("single", "batches", "worst"), against_intel)
    speedups |= dict.fromkeys(("single_against_float", "bare_against_float"), against_float)
    outcome = {"peak_gb": 1.0, "printed": {"speedup": against_float, "not_faster": not_faster}}
    return {"speedups": speedups, "speedups_by_fold": [speedups], "outcome": outcome, "third_set": {"drop": 0.5}}


def outcomes(command, rows, is_met):
    return [(check.row, check.target) for check in checks_for(command, rows) if check.is_met is is_met]


def test_each_command_is_held_to_its_own_targets():
    rows = {"sst2": figures(2.0)}
    assert outcomes(CASCADES, rows, False) == [("sst2", "speed-up at least 2.6")]
    assert ("sst2", "speed-up at least 1.9") in outcomes([*CASCADES, "--no-cascade"], rows, True)
    assert not outcomes(["optimize"], rows, False)


def test_the_geometric_mean_needs_every_row():
    rows = dict.fromkeys(ROWS, figures(2.7))
    assert ("all nine", "geometric mean at least 2") in outcomes(CASCADES, rows, True)
    rows["yolox"] = {"speedups": None, "outcome": None, "third_set": None}
    assert ("all nine", "geometric mean at least 2") in outcomes(CASCADES, rows, None)


def test_quantize_may_lose_to_the_float_model_only_if_it_says_so():
    assert outcomes(["quantize"], {"yolox": figures(1.1, 0.9)}, False)
    assert not outcomes(["quantize"], {"yolox": figures(1.1, 0.9, "Its layers are too small.")}, False)
    assert outcomes(["quantize"], {"yolox": figures(0.9, 1.2, "Its layers are too small.")}, False)
