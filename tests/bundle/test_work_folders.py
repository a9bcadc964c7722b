import os
import tempfile
from pathlib import Path

import pytest

from ovdeploy.bundle.work_folders import clear_abandoned, scratch_folder, work_folder
from ovdeploy.user_cache import entry_name, write_entry


def abandoned(name, *, started=None):
    """What a killed run leaves: its folder, with nobody holding the lock."""
    with work_folder(Path("probe").absolute()) as root:
        here = (root / "started").read_bytes()
    folder = Path(f".{name}.ovdeploy-abcd1234")
    folder.mkdir()
    (folder / "started").write_bytes(here if started is None else started)
    return folder


def test_any_run_clears_this_machines_leftovers_but_only_its_own_outputs_from_another():
    here, there = abandoned("a.png"), abandoned("b.ov", started=b"another host\n")
    clear_abandoned(Path(), "c.ov")
    assert (here.exists(), there.exists()) == (False, True)
    clear_abandoned(Path(), "b.ov")
    assert not there.exists()


def test_a_folder_that_never_started_goes_once_it_is_old():
    folder = abandoned("a.ov", started=b"")
    clear_abandoned(Path(), "a.ov")
    assert folder.exists()
    os.utime(folder, (0, 0))
    clear_abandoned(Path(), "a.ov")
    assert not folder.exists()


@pytest.mark.skipif(os.name == "nt", reason="makes a symbolic link")
def test_a_link_with_a_work_folders_name_is_not_followed():
    mine = abandoned("a.ov").rename("mine")
    (mine / "previous").mkdir()
    Path(".a.ov.ovdeploy-abcd1234").symlink_to(mine)
    clear_abandoned(Path(), "a.ov")
    assert sorted(os.listdir(mine)) == ["previous", "started"]  # noqa: PTH208


def test_a_scratch_folder_clears_killed_runs_and_spares_live_ones(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    killed = abandoned("scratch")
    with scratch_folder() as first, scratch_folder():
        assert (killed.exists(), first.exists()) == (False, True)
    assert not list(Path().iterdir())


def test_the_cache_drops_old_drafts():
    old, fresh = (Path(f"{entry_name(number)}.abcd.compiled.draft") for number in (1, 2))
    old.touch(), fresh.touch()
    os.utime(old, (0, 0))
    write_entry(Path(f"{entry_name(3)}.compiled"), b"x")
    assert (old.exists(), fresh.exists()) == (False, True)
