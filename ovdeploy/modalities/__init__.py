"""One module for each kind of input. To add one, subclass `Modality` and register it here."""

from ovdeploy.modalities.base import Encoded, Modality, register
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.modalities.text import TextPreprocessing

__all__ = ["Encoded", "Modality", "register"]

register(ImagePreprocessing)
register(TextPreprocessing)
