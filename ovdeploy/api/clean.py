"""`clean`: a bundle or a checkpoint from an earlier version, without the samples, paths and names that it holds."""

from __future__ import annotations

import shutil
from pathlib import Path
from xml.etree import ElementTree

from ovdeploy.bundle.folder import Bundle, StrPath, is_bundle
from ovdeploy.bundle.local_record import LocalRecord
from ovdeploy.bundle.manifest import ONNX_FILE
from ovdeploy.bundle.publishing import publish_bundle, staging
from ovdeploy.bundle.shareable import IR_NAME, IR_NOTES
from ovdeploy.errors import InputError


def clean(path: StrPath) -> Path:
    """Remove the samples, paths and names that an earlier version left in a bundle or a checkpoint.

    The weights stay as they are. This machine still finds a bundle's data and checkpoint. See docs/sharing.md.

    Args:
        path: A bundle, or a checkpoint that ovdeploy wrote. It is rewritten in place.

    Returns:
        The same path.
    """
    path = Path(path)
    if is_bundle(path):
        _clean_bundle(Bundle(path))
    elif path.is_file():
        from ovdeploy.training.saving import clean_checkpoint

        clean_checkpoint(path)
    else:
        raise InputError(
            f"{path} is not a bundle or a checkpoint. Clean the bundle of a package or a report, and make that again."
        )
    return path


def _clean_bundle(bundle: Bundle) -> None:
    """Publish a bundle again in its own place, with only what may be shared."""
    bundle.verify()
    with staging(bundle.path) as stage:
        folder = stage.new_folder()
        for name in bundle.manifest.hashes:
            shutil.copyfile(bundle.path / name, folder / name)
        for graph in folder.glob("*.xml"):
            _strip_xml(graph)
        if (folder / ONNX_FILE).exists():
            from ovdeploy.exporting.onnx_metadata import strip_file_metadata

            strip_file_metadata(folder / ONNX_FILE)
        publish_bundle(stage, folder, bundle.without_task_from_class_names().manifest, LocalRecord.of(bundle))


def _strip_xml(path: Path) -> None:
    """Remove the graph's name and its converter's notes from an IR's .xml file.

    The text is edited, since a graph that is loaded and saved again need not keep its .bin bit for bit.
    """
    tree = ElementTree.parse(path)
    tree.getroot().set("name", IR_NAME)
    for notes in tree.getroot().findall("rt_info"):
        for note in list(notes):
            # A name that is no valid tag is stored as <info name="...">.
            if note.get("name", note.tag) not in IR_NOTES:
                notes.remove(note)
    tree.write(path, encoding="utf-8", xml_declaration=True)
