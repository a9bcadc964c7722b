"""The transform that turns a finished model into a cascade."""

from __future__ import annotations

import contextlib
import dataclasses
from dataclasses import dataclass
from typing import ClassVar

import openvino as ov

from ovdeploy import journal
from ovdeploy.errors import InputError
from ovdeploy.settings.fields import setting
from ovdeploy.transforms.base import Context, Stage, Transform
from ovdeploy.transforms.cascading.drafts import Drafts
from ovdeploy.transforms.cascading.exits import Exits
from ovdeploy.transforms.cascading.passages import PassageExits
from ovdeploy.transforms.cascading.shortcuts import Shortcut, ShortcutMaker, Shortcuts, is_worth_stages
from ovdeploy.transforms.cascading.writing import is_written_otherwise
from ovdeploy.transforms.checks import share_below_one
from ovdeploy.transforms.fitting_data import FittingData
from ovdeploy.transforms.model import Model
from ovdeploy.transforms.varied_texts import has_texts

# A cascade chooses among the shortcuts of all of these.
MAKERS: list[ShortcutMaker] = [Drafts(), Exits(), PassageExits()]
# The shortcuts of so many models are kept, since each holds a graph.
_MODELS_KEPT = 2


@dataclass(frozen=True)
class Cascade(Transform):
    """Lets easy inputs leave early, by the few shortcuts that save the most on the search samples."""

    name = "cascade"
    plural: ClassVar[str] = "a cascade"
    stage = Stage.CASCADE
    is_fitted = True

    exit_risk: float = setting(
        0.0,
        "An input leaves a cascade early if the chance that its answer changes is at most this.",
        check=share_below_one,
        searchable=True,
        type=float,
    )

    @property
    def title(self) -> str:
        """The transform's part of a candidate's title, such as "cascade at 5% risk"."""
        return f"cascade at {self.exit_risk * 100:.3g}% risk"

    @classmethod
    def applies_to(cls, model: Model, context: Context) -> str | None:
        signature = model.manifest.signature
        if len(model.graphs) > 1:
            return "it has several graphs"
        if len(signature.outputs) > 1:
            return "it has several outputs, which an early answer could not all give"
        if not signature.batched or signature.outputs[0].batch_axis or signature.other_shapes:
            return "it does not take and give a batch of items of one kind"
        reasons = [maker.applies_to(model, context) for maker in MAKERS]
        if None not in reasons:
            return "; ".join(filter(None, reasons))
        return None if is_worth_stages(model, context) else "it is so quick that a second stage would cost too much"

    def apply(self, model: Model, context: Context) -> Model:
        """Return the model as a cascade. Raise InputError if no shortcut saves time at this risk."""
        shortcuts = shortcuts_of(model, context)
        route = shortcuts.route(self.exit_risk)
        if not route.taken:
            raise InputError("too few inputs would leave early to pay for a cascade")
        return shortcuts.cascade(route)


def shortcuts_of(model: Model, context: Context) -> Shortcuts:
    """Fit a finished model's shortcuts and record them on the search samples, unless that was done for it lately.

    Raises:
        InputError: With the reasons, if it can have none.
    """
    if reason := Cascade.applies_to(model, context):
        raise InputError(reason)
    model = model.with_bundle(context.bundle_of(model))
    kept = context.once(_kept_shortcuts)
    key = model.stored.bundle.fingerprint
    if key not in kept:
        if len(kept) == _MODELS_KEPT:
            del kept[next(iter(kept))]
        graph = model.graph.clone()
        kept[key] = Shortcuts(model, graph, _made_on(graph, model, context), context)
    return kept[key]


def has_data_for_shortcuts(context: Context) -> bool:
    """Return whether the run's data allows some kind of shortcut."""
    for maker in _makers_for(context.source, context):
        with contextlib.suppress(InputError):
            maker.require_data(context)
            return True
    return False


def _makers_for(model: Model, context: Context) -> list[ShortcutMaker]:
    return [maker for maker in MAKERS if maker.applies_to(model, context) is None]


def _made_on(graph: ov.Model, model: Model, context: Context) -> list[Shortcut]:
    """Return the shortcuts of all the makers. If there are none, raise InputError with their reasons."""
    shortcuts = []
    reasons = []
    for maker in _makers_for(model, context):
        try:
            maker.require_data(context)
            shortcuts += maker.make(graph, model, context)
        except InputError as error:
            journal.log.info("No shortcuts from %s: %s", type(maker).__name__, error)
            reasons.append(str(error))
    if not shortcuts:
        raise InputError("; ".join(reasons))
    if not has_texts(model.stored.bundle):
        return shortcuts
    # Nothing is known of a shortcut on such a text, so it is taken to be wrong there.
    unknown = is_written_otherwise(graph, model.stored.bundle, context.once(FittingData).calls())
    return [dataclasses.replace(one, risk=one.risk + unknown) for one in shortcuts]


def _kept_shortcuts(_: Context) -> dict[str | None, Shortcuts]:
    return {}
