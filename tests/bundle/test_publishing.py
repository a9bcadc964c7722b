import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import ovdeploy
from ovdeploy.bundle import publishing, work_folders
from ovdeploy.bundle.publishing import save_ir, staging, write_manifest


def publish(source, destination, note):
    with staging(destination) as stage:
        folder = stage.new_folder()
        shutil.copytree(source.path, folder, dirs_exist_ok=True)
        (folder / "note.txt").write_text(note)
        write_manifest(folder, source.manifest)
        return stage.publish(folder)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_bundle_replaces_an_earlier_one_and_leaves_nothing_else(bundle, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(publishing, "_exchange", lambda *_: False)
    publish(bundle, "out.ov", "first")
    assert publish(bundle, "out.ov", "second").read_file("note.txt") == b"second"
    assert [path.name for path in Path().iterdir()] == ["out.ov"]


@pytest.mark.parametrize("manifest", [None, '{"name": "a web app"}'])
def test_a_foreign_folder_is_never_replaced(bundle, manifest):
    Path("out").mkdir()
    Path("out/thesis.txt").write_text("mine")
    if manifest:
        Path("out/manifest.json").write_text(manifest)
    with pytest.raises(ovdeploy.InputError, match=r"did not write .*thesis\.txt"):
        publish(bundle, "out", "x")
    assert Path("out/thesis.txt").read_text() == "mine"


def test_a_file_added_to_a_bundle_is_not_lost(bundle, bundle_copy):
    (bundle_copy / "results.csv").write_text("mine")
    with pytest.raises(ovdeploy.InputError, match=r"results\.csv"):
        publish(bundle, bundle_copy, "x")
    assert (bundle_copy / "results.csv").exists()


def test_a_failure_makes_no_parent_folders():
    with pytest.raises(KeyboardInterrupt), staging("deep/er/out.ov"):
        raise KeyboardInterrupt
    assert not list(Path().iterdir())


KILLED = """
import os, sys
from pathlib import Path
from ovdeploy.bundle.publishing import save_ir, staging
with staging("copy.ov") as stage:
    (stage.new_folder() / "model.bin").write_text("half")
    if sys.argv[1] == "between renames":
        Path("copy.ov").rename(stage.root / "previous")
    os._exit(9)
"""


@pytest.mark.parametrize("moment", ["while writing", "between renames"])
def test_the_next_run_clears_up_after_a_kill_and_the_earlier_bundle_is_whole(bundle_copy, moment):
    assert subprocess.run([sys.executable, "-c", KILLED, moment]).returncode == 9
    assert len(list(Path().glob(".copy.ov*"))) == 1
    with staging("copy.ov"):
        pass
    assert [path.name for path in Path().iterdir()] == ["copy.ov"]
    assert ovdeploy.Bundle(bundle_copy).read_model().inputs


def test_a_run_leaves_a_live_runs_work_alone(bundle):
    with staging("out.ov") as slow:
        draft = slow.new_folder()
        publish(bundle, "out.ov", "quick")
        assert draft.exists()


def test_the_later_of_two_runs_on_one_output_says_that_it_replaces_the_other(bundle, caplog):
    publish(bundle, "out.ov", "earlier")
    with staging("out.ov") as slow:
        publish(bundle, "out.ov", "quick")
        assert "Another command" not in caplog.text
        slow.publish(Path(shutil.copytree(bundle.path, slow.root / "slow")))
    assert "Another command wrote out.ov while this one ran" in caplog.text


def test_a_reader_is_told_that_the_bundle_was_replaced_and_not_damaged(bundle):
    opened = publish(bundle, "out.ov", "first")
    publish(bundle, "out.ov", "second")
    with pytest.raises(ovdeploy.InputError, match="replaced by a newer bundle"):
        opened.read_file("note.txt")


def test_a_read_only_bundle_is_refused_before_the_work(bundle_copy, monkeypatch):
    bundle_copy.chmod(0o555)
    # Root may write anywhere.
    monkeypatch.setattr(os, "access", lambda path, _: bool(Path(path).stat().st_mode & 0o200))
    with pytest.raises(ovdeploy.InputError, match=r"copy\.ov is read-only"), staging(bundle_copy):
        pytest.fail("The work began")


def test_a_bundle_holds_no_absolute_path_and_works_after_a_move(quantized, bundle, store):
    for source in (bundle, quantized.bundle):
        for file in source.path.iterdir():
            content = file.read_bytes()
            assert str(store).encode() not in content
            assert str(Path(__file__).parents[2]).encode() not in content
    moved = shutil.copytree(quantized.bundle.path, "else where/é.ov")
    assert ovdeploy.Predictor(moved).labels == ("blue", "green", "red")
    assert "tiny.pth" not in Path(moved, "manifest.json").read_text()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_an_os_error_and_no_bug(bundle):
    Path("model.bin").symlink_to("/dev/full")
    with pytest.raises(OSError, match="disk may be full"):
        save_ir(bundle.read_model(), Path())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_failed_write_names_the_output():
    with pytest.raises(OSError, match=r"No space left on device: 'out\.ov'$"), staging("out.ov") as stage:
        (stage.root / "draft").symlink_to("/dev/full")
        (stage.root / "draft").write_text("x")


@pytest.fixture
def as_on_windows(monkeypatch):
    for module in (publishing, work_folders):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(publishing, "_WAITS_ON_WINDOWS", (0, 0))


def test_on_windows_only_scratch_folders_get_the_mode_that_sets_an_owner_only_acl(as_on_windows, monkeypatch):
    modes, mkdir = {}, os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda path, mode: (modes.setdefault(Path(path), mode), mkdir(path, mode)))
    with staging("out.ov") as stage, work_folders.scratch_folder(Path()) as scratch:
        assert (modes[stage.root], modes[scratch.parent]) == (0o777, 0o700)


@pytest.mark.parametrize("refusals", [2, 99])
def test_on_windows_a_file_that_is_open_is_waited_for_and_loses_nothing(bundle, as_on_windows, monkeypatch, refusals):
    publish(bundle, "out.ov", "earlier")
    replace, left = os.replace, [refusals]

    def refusing(source, target):
        if Path(target).name == "out.ov" and left[0]:
            left[0] -= 1
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", refusing)
    with contextlib.suppress(PermissionError):
        publish(bundle, "out.ov", "later")
    assert Path("out.ov/note.txt").read_text() == ("earlier" if left[0] else "later")
    assert left[0] == (0 if refusals == 2 else refusals - 3)
