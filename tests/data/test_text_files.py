from pathlib import Path

import pytest

from ovdeploy import InputError
from ovdeploy.config.settings_file import read_settings
from ovdeploy.data.formats.yolo import read_config
from ovdeploy.data.label_files import read_labels
from ovdeploy.data.table_text import records_in
from ovdeploy.data.text_files import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_utf_8_is_read_with_or_without_its_mark(encoding):
    Path("names.txt").write_bytes("café\r\n戈焕\r\n".encode(encoding))
    assert read_labels(Path("names.txt")) == ("café", "戈焕")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_line_of_a_stray_byte_is_named(encoding):
    Path("a.txt").write_bytes("déjà\r\nvu\r\n".encode(encoding) + "été\r\n".encode("cp1252"))
    with pytest.raises(InputError, match=r"a\.txt is not UTF-8 text: line 3 has the byte 0xE9"):
        read_text(Path("a.txt"))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text", "read"),
    [
        ("names.txt", "café\ntea\n", read_labels),
        ("data.yaml", "names: [café]\n", read_config),
        ("rows.jsonl", '{"text": "café"}\n', records_in),
        ("ovdeploy.toml", "data = 'café'\n", lambda path: read_settings(path, "quantize", {"quantize": ["data"]})),
    ],
)
def test_another_encoding_is_refused_with_how_to_save_the_file(name, text, read, encoding):
    Path(name).write_bytes(text.encode(encoding))
    with pytest.raises(InputError, match=f"^{name} is not UTF-8 text.*Save it as UTF-8"):
        read(Path(name))
