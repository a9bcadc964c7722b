"""Files that earlier releases stored are brought up to date in one place for each format."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open

from graphs import FIXTURES
from ovdeploy import Bundle
from ovdeploy.bundle import migration as bundles
from ovdeploy.bundle.local_record import LocalRecord
from ovdeploy.checkpoints import migration as checkpoints
from ovdeploy.checkpoints.reading import read_checkpoint
from ovdeploy.search.study import migration as studies

STORED_BUNDLES = sorted(FIXTURES.glob("*.ov"))


def stored_manifest(folder=FIXTURES / "bundle-v1.ov"):
    return json.loads((folder / "manifest.json").read_bytes())


@pytest.mark.parametrize("folder", STORED_BUNDLES, ids=lambda folder: folder.name)
def test_a_migrated_manifest_needs_no_further_migration(folder):
    written = json.loads(Bundle(folder).manifest.to_text())
    assert written["format_version"] >= 2
    assert bundles.migrated(written) == written


def test_the_first_bundles_get_the_fields_that_came_later():
    manifest = Bundle(FIXTURES / "bundle-v1.ov").manifest
    assert manifest.task_known
    assert manifest.guessed == ("mean", "std", "channel_order")
    assert manifest.original == "unknown"
    exported, quantized = manifest.steps
    assert "confidence" not in exported
    assert quantized["confidence"] == 0.5
    assert quantized["drop_bound"] == quantized["drop"]
    assert quantized["higher_is_better"]


@pytest.mark.parametrize(
    ("step", "wanted"),
    [
        ({"budget": {"confidence": 0.9}, "drop_interval": [-1, 3]}, {"confidence": 0.9, "drop_bound": 3}),
        ({"baseline": 1, "achieved": 3, "drop": 2, "metric": "own"}, {"higher_is_better": False}),
        ({"baseline": 3, "achieved": 1, "drop": 2, "metric": "own"}, {"higher_is_better": True}),
        ({"baseline": 1, "achieved": 1, "drop": 0, "metric": "mae"}, {"higher_is_better": False}),
    ],
)
def test_an_old_verdict_keeps_its_meaning(step, wanted):
    stored = stored_manifest() | {"steps": [{"name": "quantize", "met": True, **step}]}
    (migrated,) = bundles.migrated(stored)["steps"]
    assert {name: migrated[name] for name in wanted} == wanted


def test_the_paths_in_an_old_manifest_count_from_the_bundle(tmp_path):
    folder = Path(shutil.copytree(FIXTURES / "bundle-v1.ov", tmp_path / "old.ov"))
    (folder / "manifest.json").write_text(json.dumps(stored_manifest() | {"data": "../photos"}))
    assert LocalRecord.of(Bundle(folder)).data == tmp_path.resolve() / "photos"


def test_the_first_checkpoints_get_the_fields_that_came_later():
    path = FIXTURES / "checkpoint-v1.safetensors"
    stored = read_checkpoint(path).own
    assert stored.extra_state == {}
    assert not stored.metadata.example_is_made_up
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["ovdeploy"])
    of_a_verb = checkpoints.migrated(header | {"recipe": {"verb": "finetune", "teacher": "private/big.pth"}})
    assert of_a_verb["inputs"]["original"] == "unknown"
    assert "private" not in json.dumps(of_a_verb["recipe"])
    assert checkpoints.migrated(of_a_verb) == of_a_verb
    assert checkpoints.migrated(header | {"recipe": {}})["inputs"]["original"] is None


def test_an_old_study_suits_any_confidence_and_has_no_reductions():
    identity = studies.migrated_identity({"drop": 0.01, "confidence": None, "teacher": "private/big.pth"})
    assert identity.keys() == {"drop", "teacher"}
    assert "private" not in identity["teacher"]
    assert studies.migrated_identity({"confidence": 0.9}) == {"confidence": 0.9}
    assert studies.migrated_record({"number": 0})["work"] == 1
    assert studies.migrated_record({"work": 0.5})["work"] == 0.5
