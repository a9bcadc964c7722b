"""Scores two models whose outputs are given, as the evaluator does."""

import numpy as np

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.dataset import Indexed
from ovdeploy.evaluation.metric_choice import resolve_metric
from ovdeploy.evaluation.scoring import PairedScorer
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.signature import Signature, TensorSpec
from ovdeploy.tasks.samples import Sample


class Lookup:
    """A model whose outputs for each sample are given."""

    def __init__(self, signature, outputs):
        self.signature, self._outputs = signature, outputs

    def map(self, feeds):
        return ({name: rows[feed["index"]] for name, rows in self._outputs.items()} for feed in feeds)


def compared(task, before, after, targets=None, metric=None, groups=None, known=True, decoder=None, size=None):
    before, after = ({"output": side} if isinstance(side, np.ndarray) else side for side in (before, after))
    outputs = tuple(TensorSpec(name, (None, *a.shape[1:]), str(a.dtype), 0) for name, a in before.items())
    signature, count = Signature((TensorSpec("index", (None,), "int64", 0),), outputs), len(before[outputs[0].name])
    data = Indexed(count, lambda row: Sample({"index": np.array([row])}, None if targets is None else targets[row]))
    preprocessing = ImagePreprocessing((size, size)) if size else None
    manifest = Manifest(signature, task, task_known=known, decoder=decoder, preprocessing=preprocessing)
    chosen = resolve_metric(metric, manifest, list(data)[:64])
    scorer = PairedScorer(Lookup(signature, before), data, chosen, groups=groups)
    return scorer.compare(Lookup(signature, after), range(count), "")
