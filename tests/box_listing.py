"""Lists a detector's data as its reader does, without opening the images."""

from ovdeploy.bundle.encoder import Encoder
from ovdeploy.data.formats.base import Source
from ovdeploy.data.formats.registry import choose_reader


def box_entries(path, manifest, splits, *, labelled=True):
    source = Source(encoder=Encoder(manifest), options={}, splits=splits, labelled=labelled, path=path)
    reader, found = choose_reader(source)
    return reader.entries(found, source)
