"""Which rows of a table are samples, and which of its cells are numbers."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lookup_models as made
import ovdeploy
import tiny
from ovdeploy import InputError
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.data.cell_numbers import number_in
from ovdeploy.data.sources import open_data
from ovdeploy.data.split_names import FOR_TRAINING
from ovdeploy.data.totals import without_totals
from ovdeploy.training.data import has_training_split

quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)
FEATURES = np.random.default_rng(1).integers([1, 30, 0], [7, 200, 60], (12, 3))
HOUSES = np.c_[FEATURES, FEATURES @ [100, 10, 1]]
PRICES = HOUSES[:, 3].tolist()
HEADER = "id,rooms,area,age,price"
SPLITS = ["train", "Val", "train", "test", "valid", "Training"] * 2


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    found = {kind.__name__: kind(folder / f"{kind.__name__}.ov") for kind in (made.pricer, made.tagger, made.embedder)}
    return found | {"unnamed": made.pricer(folder / "unnamed.ov", names=None)}


def line(*cells):
    return ",".join(f'"{cell}"' for cell in cells)


def write(name, rows):
    """`rows` are lines of text, or dicts."""
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), name)
    elif name.endswith(".jsonl"):
        Path(name).write_text("\n".join(map(json.dumps, rows)))
    else:
        lines = [line(*rows[0]), *(line(*row.values()) for row in rows)] if isinstance(rows[0], dict) else rows
        Path(name).write_text("\n".join(lines), encoding="utf-8")
    return name


def samples(data, model, *, labelled=True, splits=(), **options):
    return list(open_data(data, Encoder.of(ovdeploy.Bundle(model)), options, labelled=labelled, splits=splits))


def targets(data, model, **options):
    return [sample.target for sample in samples(data, model, **options)]


def houses(**columns):
    rows = [dict(zip(HEADER.split(",")[1:], row, strict=True)) for row in HOUSES.tolist()]
    return [row | {name: cells[n] for name, cells in columns.items()} for n, row in enumerate(rows)]


@pytest.mark.parametrize("model", ["pricer", "unnamed"])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet", None])
def test_each_use_takes_its_own_rows(models, model, name):
    data = write(name, houses(split=SPLITS)) if name else houses(split=SPLITS)
    model = models[model]
    assert targets(data, model) == HOUSES[[1, 4, 7, 10], 3].tolist()
    assert targets(data, model, split="test") == HOUSES[[3, 9], 3].tolist()
    assert targets(data, model, splits=FOR_TRAINING) == HOUSES[[0, 2, 5, 6, 8, 11], 3].tolist()
    calibration = [sample.inputs["row"][0] for sample in samples(data, model, labelled=False)]
    np.testing.assert_array_equal(calibration, FEATURES[[0, 2, 5, 6, 8, 11]])


@pytest.mark.parametrize(
    ("column", "values"),
    [("Usage", ["Training", "PublicTest"]), ("is_valid", [False, True]), ("Teil", ["TRAIN", "TEST"])],
)
def test_other_ways_to_mark_a_split(models, column, values):
    assert targets(write("a.csv", houses(**{column: values * 6})), models["pricer"]) == PRICES[1::2]


def test_a_column_called_set_may_be_about_something_else(models):
    assert targets(write("a.csv", houses(set=["north", "south"] * 6)), models["pricer"]) == PRICES


def test_splits_that_cannot_be_told_or_found_are_named(models):
    with pytest.raises(InputError, match=r"'split' .* holds 0, 1, which do not say"):
        samples(write("a.csv", houses(split=[0, 1] * 6)), models["pricer"])
    with pytest.raises(InputError, match="has 'vall'"):
        samples(write("a.csv", houses(split=["train", "val", "vall"] * 4)), models["pricer"])
    with pytest.raises(InputError, match="and the others as '', 'new'"):
        samples(write("a.csv", houses(split=["train", "", "new"] * 4)), models["pricer"])
    with pytest.raises(InputError, match=r"only a training split.*--split train"):
        samples(write("a.csv", houses(split=["train"] * 12)), models["pricer"])
    with pytest.raises(InputError, match="asks for test, and the data has only train"):
        samples("a.csv", models["pricer"], split="test")
    assert targets("a.csv", models["pricer"], split="train") == PRICES


def test_the_command_line_names_the_split(models, cli):
    write("a.csv", houses(split=SPLITS))
    assert cli("evaluate", models["pricer"], "--data", "a.csv", "--split", "test", "--json").json["samples"] == 2


def test_predict_answers_every_split_but_no_total(models):
    rows = houses(split=SPLITS)
    write("a.csv", [*rows, dict(zip(rows[0], [*HOUSES.sum(0), ""], strict=True))])
    assert [one.values.item() for one in ovdeploy.predict(models["pricer"], "a.csv").predictions] == PRICES


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_the_records_of_text_tasks_have_splits_too(models, name):
    rows = [{"tokens": [word], "ner_tags": ["O"], "split": split} for word, split in (("a", "train"), ("b", "dev"))]
    assert [sample.context.text for sample in samples(write(name, rows), models["tagger"])] == ["b"]
    pairs = [{"text1": "a b", "text2": "b a", "score": n, "split": split} for n, split in enumerate(SPLITS)]
    assert [target.score for target in targets(write(name, pairs), models["embedder"])] == [1, 4, 7, 10]


def test_images_arrays_and_dicts_have_splits_too(bundle):
    pixels, labels = tiny.pictures(12, seed=0)
    files = sorted(tiny.write_folder(Path("set"), pixels, labels).glob("*/*"), key=lambda file: int(file.stem))
    rows = [{"image": str(f), "label": int(c), "split": s} for f, c, s in zip(files, labels, SPLITS, strict=True)]
    np.savez("a.npz", x=pixels, y=labels, split=SPLITS)
    for data in (write("a.csv", rows), "a.npz", rows):
        assert targets(data, bundle.path) == labels[[1, 4, 7, 10]].tolist()
    with pytest.raises(InputError, match="'split' is train"):
        samples(iter(rows), bundle.path)
    assert has_training_split("a.csv", bundle, {})
    assert not has_training_split(write("b.csv", rows[1:2]), bundle, {})


def test_a_folder_with_only_a_training_split_is_scored_only_on_request(bundle):
    tiny.write_folder(Path("set/train"), *tiny.pictures(6, seed=0))
    with pytest.raises(InputError, match="only a training split"):
        samples("set", bundle.path)
    assert len(samples("set", bundle.path, split="train")) == len(samples("set/train", bundle.path)) == 6
    assert len(samples("set", bundle.path, labelled=False)) == 6


@pytest.mark.parametrize("model", ["pricer", "unnamed"])
@pytest.mark.parametrize("form", ["${:,.2f}", "${:,}", "{} €", "€{}", "£ {:.1f}"])
def test_money_is_read(models, model, form):
    rows = [line(2000 + n, *row[:3], form.format(row[3])) for n, row in enumerate(HOUSES.tolist())]
    assert targets(write("a.csv", [HEADER, *rows]), models[model]) == PRICES


@pytest.mark.parametrize("form", ["{}%", "{} kg", "USD {}", "{:,} €"])
def test_a_target_that_cannot_be_read_is_not_passed_over(models, form):
    rows = houses(price=[form.format(price) for price in PRICES])
    with pytest.raises(InputError, match=r"Line \d+ .* in 'price'"):
        samples(write("a.csv", [{"id": n} | row for n, row in enumerate(rows)]), models["pricer"])
    with pytest.raises(InputError, match="holds the label: year, price"):
        samples(write("a.csv", [{"year": 1990} | row for row in rows]), models["pricer"])


def test_amounts_in_two_currencies_are_refused(models):
    with pytest.raises(InputError, match="'€5' in 'price', and earlier amounts are in"):
        samples(write("a.csv", houses(price=["$5", "€5"] * 6)), models["pricer"])


def test_scores_in_percent_are_named(models):
    with pytest.raises(InputError, match="'80%' in 'match'"):
        samples(write("a.csv", [{"text1": "a b", "text2": "b a", "match": "80%"}]), models["embedder"])


def test_amounts_may_be_classes(text_bundle):
    encoder = Encoder.of(text_bundle)
    encoder = Encoder(dataclasses.replace(encoder.manifest, labels=None), encoder.files)
    write("a.csv", ["text,label", "a good film,$5", "a bad film,$1"])
    assert [sample.target for sample in open_data("a.csv", encoder, {})] == [1, 0]


@quick
@given(st.integers(-(10**10), 10**10), st.sampled_from(["${}", "{} €", "€\xa0{}"]), st.sampled_from([",.", ".,", " ,"]))
def test_any_amount_is_read_back(cents, form, marks):
    digits = f"{abs(cents) / 100:,.2f}".translate(str.maketrans(",.", marks))
    for negative in ("-{}", "({})"):
        assert number_in((negative if cents < 0 else "{}").format(form.format(digits))) == cents / 100


SUMS, MEANS = HOUSES.sum(0), HOUSES.mean(0).round(2)


@pytest.mark.parametrize("ids", ["{}", "H-{}", "house number {}"])
@pytest.mark.parametrize(
    "totals",
    [
        [line("Total", *SUMS)],
        [line("Grand total:", "", "", "", SUMS[3])],
        [line("SUM", *SUMS), line("Average", *MEANS), line("Max", *HOUSES.max(0))],
        [line("", *SUMS), line("", *MEANS)],
        [line("Yhteensä", *SUMS)],
    ],
)
def test_totals_are_no_samples(models, ids, totals):
    rows = [line(ids.format(n), *row) for n, row in enumerate(HOUSES)]
    assert targets(write("a.csv", [HEADER, *rows, *totals]), models["pricer"]) == PRICES


def test_subtotals_and_totals_on_top_are_no_samples(models):
    rows = [line(f"in town {n}", *row) for n, row in enumerate(HOUSES)]
    parts = [*rows[:6], line("North total", *HOUSES[:6].sum(0)), *rows[6:], line("South total", *HOUSES[6:].sum(0))]
    for lines in ([*parts, line("Total", *SUMS)], [line("", *SUMS), *rows]):
        assert targets(write("a.csv", [HEADER, *lines]), models["pricer"]) == PRICES


def test_a_row_that_may_or_may_not_be_a_summary_is_named(models):
    rows = [line(f"in town {n}", *row) for n, row in enumerate(HOUSES)]
    with pytest.raises(InputError, match=r"Line 14 .* 'Total', but"):
        samples(write("a.csv", [HEADER, *rows, line("Total", *SUMS + 9)]), models["pricer"])
    with pytest.raises(InputError, match=r"Line 14 .* the means"):
        samples(write("a.csv", [HEADER, *rows, line("centre", *MEANS)]), models["pricer"])


@quick
@given(st.integers(0, 2**32), st.sampled_from(["Average", "total", "mean", "Max", "all good", "max.jpg"]))
def test_samples_that_only_sound_like_totals_are_kept(seed, text):
    labels = np.random.default_rng(seed).permutation([0, 1] * 4 + [1])
    rows = [(n, [text if n == 8 else "a film", str(label)]) for n, label in enumerate(labels)]
    assert without_totals(["text", "label"], rows, Path("a.csv")) == rows


def test_a_column_of_row_numbers_is_not_taken_for_a_feature(models):
    with pytest.raises(InputError, match="Is 'no' an id"):
        samples(write("a.csv", ["no,a,b,c", *(line(n, *row) for n, row in enumerate(FEATURES))]), models["unnamed"])


@pytest.mark.parametrize(("row", "column"), [("2;61,5;7;1.175", "price"), ("2;1.250;7;822,5", "area")])
def test_decimal_commas_in_another_column_make_a_point_doubtful(models, row, column):
    header = "rooms;area;age;price"
    with pytest.raises(InputError, match=rf"Line 2 .* in '{column}', whose separator could mark thousands"):
        samples(write("a.csv", [header, row, row]), models["pricer"])
    assert targets(write("a.csv", [header, *["2;61.5;7;1.175"] * 2]), models["pricer"]) == [1.175, 1.175]
