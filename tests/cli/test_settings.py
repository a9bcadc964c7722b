import contextlib
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ovdeploy
import tiny
from ovdeploy.config.settings_file import read_settings

FLAGS = {"export": {"arch", "output", "data"}, "quantize": {"drop", "data", "output", "max-trials"}}


def read(text, name="ovdeploy.toml"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_settings(Path(name), "quantize", FLAGS)


def test_the_file_supplies_flags_and_a_flag_wins(cli, checkpoint, images):
    Path("ovdeploy.toml").write_text(
        f"arch = '{tiny.ARCH}'\ninput_shape = [1, 3, 16, 16]\nmean = [0, 0, 0]\ndata = '{images}'\ndrop = 0.03\n"
        "arch-arg = { width = 16 }\n[export]\noutput = 'named.ov'\n"
    )
    assert cli("export", checkpoint, "--json").json["bundle"] == "named.ov"
    outcome = cli("quantize", "--json")
    assert outcome.json["allowed_drop"] == 0.03
    assert f"From ovdeploy.toml: data = {images}, drop = 0.03\n" in outcome.err
    assert cli("quantize", "--drop", "0.05", "--json").json["allowed_drop"] == 0.05


def test_paths_are_relative_to_the_file(cli, bundle_copy):
    tiny.write_folder(Path("project/sets/a"), *tiny.pictures(6, seed=0))
    Path("project/run.yaml").write_text("model: ../copy.ov\ndata: sets\\a\n")
    assert cli("evaluate", "--config", "project/run.yaml", "--json").json["samples"] == 6


def test_a_stored_version_1_file_is_read():
    stored = Path(__file__).parents[1] / "fixtures" / "settings-v1.toml"
    assert read_settings(stored, "quantize", FLAGS) == {"data": "images", "drop": "0.5%", "max-trials": 9}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-8"])
def test_windows_files_read_the_same(encoding):
    assert read("Data = 'café'\r\n\r\nMAX_TRIALS = 3\r\n".encode(encoding)) == {"data": "café", "max-trials": 3}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dorp = 1", "Unknown key 'dorp'.*Did you mean 'drop'"),
        ("[export]\ndrop = 1", r"Unknown key 'drop' in the \[export\] table"),
        ("[quantise]\ndrop = 1", "Did you mean 'quantize'"),
        ("output = 'x'", "belongs in a command's own table"),
        ("drop = 1\nDrop = 2", "sets 'drop' twice"),
        ('data = "C:\\Users"', "single quotes"),
        ("format-version = 2", "format version 2"),
        ("drop = " + "[" * 2000 + "]" * 2000, "nested more than"),
        ("#" * (2 << 20), "the limit for a settings file"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(ovdeploy.InputError, match=message):
        read(text)


def test_yaml_runs_no_code_and_cannot_explode():
    with pytest.raises(ovdeploy.InputError, match="cannot be read"):
        read("drop: !!python/object/apply:os.mkdir [ran]", "a.yaml")
    assert not Path("ran").exists()
    levels = [f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 30)}]" for n in range(1, 7)]
    with pytest.raises(ovdeploy.InputError, match="more than 100,000 values"):
        read("\n".join(["k0: &k0 [1]", *levels]), "a.yaml")


@settings(derandomize=True, max_examples=150, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.sampled_from([*"[]{}=:,'\"\n -1&*", "drop", "quantize", "data", "é"])),
    st.sampled_from(["toml", "yaml"]),
)
def test_any_text_gives_known_keys_or_a_clear_error(pieces, suffix):
    with contextlib.suppress(ovdeploy.InputError):
        assert read("".join(pieces), f"a.{suffix}").keys() <= FLAGS["quantize"]


def test_a_key_at_the_top_does_not_change_a_command_that_gained_its_flag(cli, bundle, images):
    Path("ovdeploy.toml").write_text('arch = "missing.py:build"\ndata = "gone"\nformat = "onnx"\nfinetune = false\n')
    assert cli("inspect", bundle.path / "model.onnx").status == 0
    assert cli("quantize", bundle, "--data", images, "-o", "out.ov", "--json").json["backend"] == "openvino"


def test_benchmark_times_a_bundle_at_the_shape_in_its_own_table(cli, text_bundle):
    Path("ovdeploy.toml").write_text('[benchmark]\ninput-shape = "1,40"\nseconds = 0.1\n')
    assert cli("benchmark", text_bundle, "--json").json["results"][0]["input_shapes"]["input_ids"] == [1, 40]


def test_an_output_never_replaces_the_data_or_a_bundles_file(cli, bundle_copy):
    Path("table.csv").write_text("mine")
    assert "part of the data" in cli("benchmark", bundle_copy, "--data", "table.csv", "-o", "table.csv").err
    assert "inside the bundle" in cli("predict", bundle_copy, "a.png", "-o", bundle_copy / "manifest.json").err


def test_yaml_refuses_a_repeated_key_but_not_one_that_overrides_a_merge():
    with pytest.raises(ovdeploy.InputError, match=r"'drop' is set twice \(at line 3\)"):
        read("quantize:\n  drop: 1\n  drop: 2", "a.yaml")
    assert read("export: &all {data: a}\nquantize:\n  <<: *all\n  data: b", "a.yaml") == {"data": "b"}
    with pytest.raises(ovdeploy.InputError, match=r"a tab .*line 2"):
        read("quantize:\n\tdrop: 1", "a.yaml")


def test_yaml_reads_an_exponent_as_a_number_unless_quoted():
    stored = read("format-version: '1'\ndrop: {a: 1e-4, b: 2.5E3, c: '1e-4'}", "a.yaml")
    assert stored == {"drop": {"a": 0.0001, "b": 2500, "c": "1e-4"}}


def test_an_empty_path_is_not_the_current_folder(cli, bundle):
    Path("ovdeploy.toml").write_text('data = ""')
    assert "'data' is empty" in cli("evaluate", bundle).err
