"""Has one module for each kind of input. To add a kind, subclass `Modality` and register it here."""

from ovdeploy.modalities.audio import AudioPreprocessing
from ovdeploy.modalities.base import Encoded, Modality, register
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.modalities.line_image import LinePreprocessing
from ovdeploy.modalities.recording import RecordingPreprocessing
from ovdeploy.modalities.table import TablePreprocessing
from ovdeploy.modalities.text import TextPreprocessing

__all__ = ["Encoded", "Modality", "register"]

register(ImagePreprocessing)
register(LinePreprocessing)
register(TextPreprocessing)
register(AudioPreprocessing)
register(RecordingPreprocessing)
register(TablePreprocessing)
