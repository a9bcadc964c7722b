"""Reads items that are files, such as images: a folder with a subfolder for each class, or a single file."""

from __future__ import annotations

from pathlib import Path

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.data.dataset import Dataset, Indexed
from ovdeploy.data.file_datasets import file_dataset, groups_by_folder, require_files
from ovdeploy.data.folders import children, files_below, is_item_file, note_ignored
from ovdeploy.data.formats.base import Evidence, Reader, Source
from ovdeploy.data.labels import indices_by_name, match_classes
from ovdeploy.data.options import DataOptions
from ovdeploy.errors import InputError, first_few
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.samples import ClassIndex, Label, LabelSet

# Where CVAT and Roboflow put the images that have no class.
_NO_CLASS = ("no_label", "unlabeled", "unlabelled")


class ItemFileReader(Reader[Path]):
    """Reads one image or sound as data of one sample, without a label."""

    name = "one item"
    evidence = Evidence.ITEMS
    label_types = (Label,)

    def detect(self, source: Source) -> Path | None:
        return source.path if source.is_file and is_item_file(source.path.name, source.manifest.modality) else None

    def read(self, found: Path, source: Source) -> Dataset:
        return file_dataset([(found, None)], source.encoder, source.options)


class ClassFolderReader(Reader[Path]):
    """Reads the items in any folder. Its subfolders are the classes, for a model that has classes."""

    name = "a folder of items"
    evidence = Evidence.ITEMS
    label_types = (Label,)

    def detect(self, source: Source) -> Path | None:
        return source.sample_folder if source.is_folder else None

    def read(self, found: Path, source: Source) -> Dataset:
        return _open_class_folders(found, source.encoder, source.options, labelled=source.labelled)


def _open_class_folders(root: Path, encoder: Encoder, options: DataOptions, *, labelled: bool) -> Indexed:
    """Return the items below a folder, each labelled by its subfolder, as in torchvision's ImageFolder.

    They have no labels if there are no subfolders, or if the model has no classes.
    """
    modality = encoder.modality
    folders, loose = children(root)
    require_files(modality)
    by_class = {folder.name: list(files_below(folder)) for folder in folders}
    classed = [(path, name) for name, paths in by_class.items() for path in paths if is_item_file(path.name, modality)]
    unclassed = [path for path in loose if is_item_file(path.name, modality)]
    if not classed and not unclassed:
        raise InputError(
            f"{root} holds no {modality.plural} ({', '.join(sorted(modality.suffixes))}). "
            "Put them in one subfolder for each class, or directly in it if they have no labels."
        )
    note_ignored((path for paths in by_class.values() for path in paths), modality)
    if not classed or not labelled or Task.of(encoder.manifest).label_type not in (ClassIndex, LabelSet):
        paths = unclassed + [path for path, _ in classed]
        return file_dataset([(path, None) for path in paths], encoder, options)
    if encoder.manifest.labels or len(by_class) != encoder.manifest.class_count:
        for name in [n for n in by_class if n.lower() in _NO_CLASS and not indices_by_name([n], encoder.manifest)]:
            unclassed += [path for path in by_class.pop(name) if is_item_file(path.name, modality)]
            classed = [(path, own) for path, own in classed if own != name]
    if not classed:
        return file_dataset([(path, None) for path in unclassed], encoder, options)
    if unclassed:
        journal.warn(
            f"Left out {len(unclassed)} {modality.kind}(s) in no class folder: {first_few(p.name for p in unclassed)}."
        )
    if empty := sorted(by_class.keys() - {name for _, name in classed}):
        journal.note(f"{len(empty)} class folder(s) hold no {modality.plural}: {first_few(empty)}")
    # An empty folder keeps its place in the order only if it is one of the model's classes.
    complete = len(by_class) == encoder.manifest.class_count
    match = match_classes(by_class if complete else (name for _, name in classed), encoder.manifest, str(root))
    # One patient may have a folder in each class's.
    below = {path: path.relative_to(root).parts[1:-1] for path, _ in classed if groups_by_folder(options)}
    groups = {path: parts[0] if parts else None for path, parts in below.items()}
    dataset = file_dataset([(path, match.indices[name]) for path, name in classed], encoder, options, groups)
    dataset.class_names = match.learned_names
    return dataset
