"""The rule that chooses among the readers that claim the same data."""

from pathlib import Path

import pytest

from ovdeploy import InputError
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.formats import registry
from ovdeploy.data.formats.base import Evidence, Reader, Source
from ovdeploy.signature import Signature
from ovdeploy.tasks.samples import ClassIndex, Label, Objects


def reader(name, evidence, label_type, *, claims=True):
    fields = {"name": name, "evidence": evidence, "label_types": (label_type,)}
    return type(name, (Reader,), {**fields, "detect": lambda self, source: source.path if claims else None})


def source_for(path, task="classification"):
    encoder = Encoder(Manifest(Signature((), ()), task))
    return Source(encoder=encoder, options={}, splits=("val",), labelled=True, path=Path(path))


@pytest.fixture(params=[list, reversed], ids=["in order", "reversed"])
def winner_of(request, monkeypatch):
    def choose(*readers):
        monkeypatch.setattr(registry, "READERS", {})
        for one in request.param(readers):
            registry.register(one)
        return registry.choose_reader(source_for("set"))[0].name

    return choose


def test_the_more_specific_evidence_wins(winner_of):
    by_ending = reader("by ending", Evidence.FILE_TYPE, ClassIndex)
    assert winner_of(by_ending, reader("by layout", Evidence.LAYOUT, Label)) == "by layout"
    assert winner_of(by_ending, reader("by layout", Evidence.LAYOUT, Label, claims=False)) == "by ending"


def test_on_equal_evidence_the_reader_of_the_tasks_own_labels_wins(winner_of):
    assert winner_of(reader("any", Evidence.LAYOUT, Label), reader("own", Evidence.LAYOUT, ClassIndex)) == "own"


def test_a_reader_of_other_labels_has_no_claim(winner_of):
    assert winner_of(reader("boxes", Evidence.DESCRIPTION, Objects), reader("any", Evidence.ITEMS, Label)) == "any"


def test_equal_claims_are_an_error_that_names_both(winner_of):
    with pytest.raises(InputError, match="set can be read as one and as two"):
        winner_of(reader("one", Evidence.LAYOUT, ClassIndex), reader("two", Evidence.LAYOUT, ClassIndex))


def test_an_empty_split_of_pascal_voc_is_refused():
    Path("voc/ImageSets/Main").mkdir(parents=True)
    Path("voc/JPEGImages").mkdir()
    Path("voc/ImageSets/Main/val.txt").touch()
    with pytest.raises(InputError, match=r"val\.txt lists no images"):
        registry.read_source(source_for("voc", "detection"))
