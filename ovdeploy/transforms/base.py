"""The shape that every technique has: a `Transform`, the `Recipe` that chains several, and their `Context`."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeAlias, TypeVar

import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.bundle.publishing import Staging
from ovdeploy.calibration.backend import Backend
from ovdeploy.calibration.planning import QuantizationScope
from ovdeploy.calibration.quantizer import Precision
from ovdeploy.errors import InputError
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.evaluation.limits import Limits
from ovdeploy.results import jsonable
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.loading import LoadedModel
from ovdeploy.settings.fields import Setting, settings_of
from ovdeploy.signature import Tensors
from ovdeploy.transforms.model import Model

if TYPE_CHECKING:
    from ovdeploy.training.policies import Policy
    from ovdeploy.training.setup import TrainingSetup
    from ovdeploy.training.trainer import Trainer

T = TypeVar("T")
# What a back end builds: a model's only graph, or its several graphs by name.
Graphs: TypeAlias = ov.Model | Mapping[str, ov.Model]

# The one search parameter that is no transform's setting: it chooses the transform that gives a trial its precision.
QUANTIZATION = "quantization"
BY_CALIBRATION = "calibrate"
BY_TRAINING = "train"
IN_FLOAT = "none"
QUANTIZATIONS = (BY_CALIBRATION, BY_TRAINING, IN_FLOAT)


class Stage(enum.IntEnum):
    """When a transform runs. A recipe applies its transforms in this order."""

    # Changes the torch module, which is exported afterwards.
    TORCH = 1
    # Removes layers that it has ranked in the source's graph, so it must find that graph's structure unchanged.
    LAYERS = 2
    # Changes the tensor that the model takes.
    INPUT = 3
    # Changes a float graph in any other way.
    GRAPH = 4
    # Changes the type of the graph's numbers.
    PRECISION = 5
    # Adds early answers to the finished model.
    CASCADE = 6


@dataclass(frozen=True)
class Transform:
    """One technique with its settings. Subclass it as a frozen dataclass, whose fields are those settings.

    A field that `setting` declares with `search` or `searchable` is a search parameter too, under the field's name.
    For a change to float graphs, subclass `Rewrite`.
    """

    # What a manifest calls the transform.
    name: ClassVar[str]
    stage: ClassVar[Stage] = Stage.GRAPH
    # Whether it trains the model, and so needs --train-data.
    trains: ClassVar[bool] = False
    # Whether its training makes up for damage that it did itself.
    recovers: ClassVar[bool] = False
    # Whether it is fitted to `FittingData`, so that its model must not be scored on those samples.
    is_fitted: ClassVar[bool] = False
    # The value of the search parameter `quantization` that chooses it, if it gives a trial its precision.
    quantization: ClassVar[str | None] = None
    # Its search parameter, if it has one, whose largest value within the budget the first trials close in on.
    bisected: ClassVar[str | None] = None
    # Its search parameters whose usual ranges suit only a recipe that `recovers`.
    only_for_recovery: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def applies_to(cls, model: Model, context: Context) -> str | None:
        """Return None if the transform can be applied to the model, or else why not, in words for the user."""
        return None

    @classmethod
    def levels(cls, model: Model, context: Context) -> Iterator[Self]:
        """Yield the transform at each strength that is worth trying on the model, from mild to strong."""
        return iter(())

    def apply(self, model: Model, context: Context) -> Model:
        """Return the transformed model, and leave `model` as it is."""
        raise NotImplementedError

    def is_idle(self, context: Context) -> bool:
        """Return whether the transform would do nothing in this run, so that its recipe can do without it."""
        return False

    @property
    def title(self) -> str:
        """The transform's part of a candidate's title, such as "2 blocks dropped". It may be empty."""
        return " ".join([self.name, *map(str, self.settings.values())])

    def retitle(self, title: str) -> str:
        """Return the candidate's whole `title`, reworded to mention this transform. By default it is unchanged."""
        return title

    @property
    def settings(self) -> dict[str, Any]:
        """The fields whose values are not their defaults, by name."""
        fields = dataclasses.fields(self)
        return {one.name: getattr(self, one.name) for one in fields if getattr(self, one.name) != one.default}

    @property
    def training_cost(self) -> float:
        """The time that this transform adds for each epoch of a trial, where a float model's epoch counts as 1."""
        return 0.0

    @property
    def scoring_cost(self) -> float:
        """The time that this transform takes before it trains, where one export and scoring counts as 1."""
        return 0.0

    @classmethod
    def search_parameters(cls) -> dict[str, Setting]:
        """Return the settings that `--search` can vary, by name."""
        return {name: declared for name, declared in settings_of(cls).items() if declared.searchable}

    @classmethod
    def chosen_by(cls, parameters: Mapping[str, Any], earlier: Recipe) -> Self | None:
        """Return the transform that a trial's parameters ask for, or None if they do not ask for it.

        `earlier` holds what the same parameters chose of the transforms that the registry lists before this one.
        """
        if cls.quantization is not None:
            return cls.with_parameters(parameters) if quantization_of(parameters) == cls.quantization else None
        declared = cls.search_parameters()
        is_asked_for = any(parameters.get(name, one.default) != one.default for name, one in declared.items())
        return cls.with_parameters(parameters) if is_asked_for else None

    @classmethod
    def with_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        """Create the transform from a trial's `parameters`, ignoring those that are not its search parameters."""
        return cls(**{name: parameters[name] for name in cls.search_parameters() if name in parameters})

    @classmethod
    def usual_ranges(cls, context: Context) -> dict[str, Any]:
        """Return what a sampler tries for each parameter by default: a `Range`, a tuple of choices, or one value."""
        return {name: declared.search for name, declared in cls.search_parameters().items() if declared.search}

    @classmethod
    def first_guess(cls, context: Context) -> dict[str, Any]:
        """Return the values at which a search begins. By default, that is the first of each parameter's choices."""
        return {name: usual[0] for name, usual in cls.usual_ranges(context).items() if isinstance(usual, tuple)}


@dataclass(frozen=True)
class Level:
    """One strength of one transform, as it is on the float model with no other transform.

    Attributes:
        transform: The transform, with its settings.
        work: The share of the estimated time in INT8 that is left.
        distance: The error that it causes in the model's outputs.
    """

    transform: Transform
    work: float
    distance: float


@dataclass(frozen=True)
class Rewrite(Transform):
    """A transform that cuts the work of float graphs, with no training. `optimize` tries its levels and combines them.

    A subclass needs a `name`, a `rewrite` method, and a setting whose default stands for no change. That setting's
    `search` lists its values from mild to strong, unless `levels` works them out from the model.
    """

    # What messages call it in a list, such as "dropped blocks". If this is empty, they use its name.
    plural: ClassVar[str] = ""
    # Whether a search tries it only where no other rewrite applies, and the model cannot be trained.
    is_last_resort: ClassVar[bool] = False
    # Whether it removes what the data does not need, and so may lose a class or a language that the data lacks.
    specializes: ClassVar[bool] = False
    # Whether it changes the tensor that the model takes, and so needs --allow-resize.
    changes_input: ClassVar[bool] = False
    # Whether training can allow for it, through `training_policies`.
    can_be_trained_for: ClassVar[bool] = False
    # The nodes that it adds and that must stay in float, as patterns of --ignore.
    float_patterns: ClassVar[tuple[str, ...]] = ()

    def rewrite(self, graph: ov.Model, model: Model, context: Context) -> ov.Model:
        """Return the new form of one of the model's graphs. `graph` is a copy, which may be changed in place.

        Raises:
            InputError: With the reason, if the rewrite does not suit this graph.
        """
        raise NotImplementedError

    def apply(self, model: Model, context: Context) -> Model:
        """Rewrite each of the model's graphs that it suits. If it suits none, raise the first one's InputError."""
        graphs = dict(model.graphs)
        refusals = []
        for name, graph in model.graphs.items():
            try:
                graphs[name] = self.rewrite(graph.clone(), model, context)
            except InputError as error:
                refusals.append(error)
        if len(refusals) == len(graphs):
            raise refusals[0]
        return dataclasses.replace(model, graphs=graphs, float_patterns=model.float_patterns + self.float_patterns)

    @classmethod
    def levels(cls, model: Model, context: Context) -> Iterator[Self]:
        """Yield the rewrite with each of the choices that its settings declare, from mild to strong."""
        for name, declared in cls.search_parameters().items():
            if isinstance(declared.search, tuple):
                yield from (cls.with_parameters({name: value}) for value in declared.search)

    @classmethod
    def measured_levels(cls, model: Model, context: Context, measure: Callable[[Transform], Level]) -> Iterator[Level]:
        """Yield each of `levels` with its work and its error. A rewrite that can predict those need not measure all."""
        return map(measure, cls.levels(model, context))

    @classmethod
    def usual_ranges(cls, context: Context) -> dict[str, Any]:
        """Return no ranges, since a search follows a rewrite's levels and leaves it out of the sampler's draws."""
        return {}

    @classmethod
    def report_skipped(cls, reason: str) -> None:
        """Log that a search leaves the rewrite out, for the reason that `applies_to` gave."""
        journal.log.info("Skipping %s: %s", cls.name, reason)

    def training_policies(self, context: Context) -> list[Policy]:
        """Return the training policies that adapt the torch model to this rewrite, such as training on smaller images.

        The list is empty if training cannot help it, which is the default.
        """
        return []


@dataclass(frozen=True)
class Recipe:
    """The transforms that make a candidate from the float model, in the order in which its title names them."""

    transforms: tuple[Transform, ...] = ()

    def __iter__(self) -> Iterator[Transform]:
        return iter(self.transforms)

    def __len__(self) -> int:
        return len(self.transforms)

    @property
    def steps(self) -> list[Transform]:
        """The transforms in the order in which they are applied."""
        return sorted(self.transforms, key=lambda transform: transform.stage)

    @property
    def rewrites(self) -> Recipe:
        """The part of the recipe that rewrites float graphs."""
        return Recipe(tuple(transform for transform in self if isinstance(transform, Rewrite)))

    @property
    def only_rewrites(self) -> bool:
        """Whether the recipe rewrites the float graphs and calibrates them, and does nothing before or after."""
        calibrates = any(transform.quantization == BY_CALIBRATION for transform in self)
        return bool(self.rewrites) and calibrates and all(Stage.TORCH < one.stage < Stage.CASCADE for one in self)

    @property
    def base(self) -> Recipe:
        """The recipe without the cascade that it may end in."""
        return Recipe(tuple(transform for transform in self if transform.stage < Stage.CASCADE))

    @property
    def recovers(self) -> bool:
        """Whether one of the transforms damages the model, and then trains it to recover."""
        return any(transform.recovers for transform in self)

    @property
    def title(self) -> str:
        """The recipe in words for the user, such as "30% pruned, 160-pixel input, INT8"."""
        return ", ".join(transform.title for transform in self if transform.title)

    @property
    def parameters(self) -> dict[str, Any]:
        """The transforms' searchable settings that differ from their defaults, in one dict by name."""
        return {name: value for one in self for name, value in one.settings.items() if name in one.search_parameters()}

    def to_json(self) -> list[dict[str, Any]]:
        """Return the recipe as a manifest records it: each step's name and settings, in the order of the steps."""
        return [{"name": step.name, "settings": jsonable(step.settings)} for step in self.steps]

    def training_policies(self, context: Context) -> list[Policy]:
        """Return the policies that train the torch model for the recipe's rewrites, such as a smaller input."""
        return [policy for one in self if isinstance(one, Rewrite) for policy in one.training_policies(context)]

    def without_idle(self, context: Context) -> Recipe:
        """Return the recipe without the transforms that would do nothing in this run."""
        context = dataclasses.replace(context, recipe=self)
        return Recipe(tuple(transform for transform in self if not transform.is_idle(context)))

    def apply(self, model: Model, context: Context) -> Model:
        """Apply each step in turn, and return the model that the last one gives.

        Raises:
            InputError: With the reason, if a step does not apply to the model.
        """
        for _, result in self.results(model, context):
            model = result
        return model

    def results(self, model: Model, context: Context) -> Iterator[tuple[Transform, Model]]:
        """Apply each step in turn, as `apply` does, and yield it with the model that it gives."""
        context = dataclasses.replace(context, recipe=self)
        for step in self.steps:
            if step.stage > Stage.TORCH:
                model = context.exported(model)
            if reason := step.applies_to(model, context):
                raise InputError(reason)
            model = step.apply(model, context)
            yield step, model


def quantization_of(parameters: Mapping[str, Any]) -> str:
    """Return how a trial with these parameters is quantized: one of `QUANTIZATIONS`."""
    return str(parameters.get(QUANTIZATION, BY_CALIBRATION))


class Session(Protocol):
    """What transforms use of the run that they are part of. A `CompressionSession` is one.

    Attributes:
        source: The float bundle that the run started from.
        evaluator: The samples, the metric and the budget.
        settings: The device on which models are run.
        stage: The work folder.
    """

    source: Bundle
    evaluator: Evaluator
    settings: Settings
    stage: Staging

    @property
    def feed(self) -> Tensors:
        """The inputs of one typical call of the float model."""

    @property
    def towers_to_compress(self) -> list[str]:
        """The names of the further towers that a precision without calibration is applied to."""

    def costed_feeds(self, manifest: Manifest) -> list[tuple[Tensors, float]]:
        """Return the inputs that the cost of a model made from the source is estimated on, each with its weight."""

    def save(self, model: Graphs, precision: Precision = ..., like: Bundle | None = ...) -> Bundle:
        """Save graphs of this precision as a bundle in the work folder, with the manifest of `like` or the source."""

    def load(self, bundle: Bundle) -> LoadedModel:
        """Compile a bundle for scoring."""

    def evaluator_from(self, bundle: Bundle) -> Evaluator:
        """Return an evaluator that has the samples as `bundle` takes them, and measures distances from `bundle`."""


class Supervisor:
    """Hooks through which a search can stop or alter training and calibration while a recipe is applied.

    This base class simply trains and calibrates.
    """

    def run_epochs(self, trainer: Trainer) -> None:
        """Run all of a trainer's epochs. A search may raise from here, to stop a poor trial early."""
        for _ in trainer.epochs():
            pass

    def check_in_float(self, evaluator: Evaluator) -> None:
        """Do nothing. A search overrides this to raise if a rewritten model is far over the budget even in float."""

    def calibrate(self, backend: Backend[Any], evaluator: Evaluator, *, repairs: bool = False) -> Graphs:
        """Return a rewritten model's graphs in plain INT8.

        A search may return repaired graphs in their place, and with `repairs` it does wherever it finds some.
        """
        graphs: Graphs = backend.calibrate(backend.config).build()
        return graphs


@dataclass(frozen=True)
class Context:
    """What a transform may use besides the model.

    Attributes:
        session: The run, with its float model, its samples and its work folder.
        scope: Which layers the user wants left in float, and the target device.
        limits: When training must end.
        training: The training data and options, where the user gave training data.
        supervisor: What watches over training and calibration.
        recipe: The whole recipe that is being applied, so that training can allow for the steps that follow it.
        may_specialize: Whether the user allows the model to lose what the data lacks, such as a class.
    """

    session: Session
    scope: QuantizationScope
    limits: Limits
    training: TrainingSetup | None = None
    supervisor: Supervisor = field(default_factory=Supervisor)
    recipe: Recipe = Recipe()
    may_specialize: bool = False
    _kept: dict[Callable[[Context], Any], Any] = field(default_factory=dict, repr=False)

    def once(self, compute: Callable[[Context], T]) -> T:
        """Return `compute(self)`. The result is cached for the whole run, and shared by all copies of this context."""
        if compute not in self._kept:
            self._kept[compute] = compute(self)
        kept: T = self._kept[compute]
        return kept

    def forget(self, compute: Callable[[Context], Any]) -> None:
        """Drop what `once` has cached for `compute`, to free its memory."""
        self._kept.pop(compute, None)

    @property
    def source(self) -> Model:
        """The float model that the run started from."""
        return self.once(_read_source)

    def require_training(self) -> TrainingSetup:
        """Return the training data and options, or raise InputError if the run has none."""
        if self.training is None:
            raise InputError("it trains the model, so it needs --train-data")
        return self.training

    def exported(self, model: Model) -> Model:
        """Return the model with graphs that are made from its present torch weights, exporting those if need be."""
        if model.torch is None or model.torch.is_exported:
            return model
        bundle = model.torch.trainable.export(self.session.stage.new_folder())
        return Model.of(bundle, dataclasses.replace(model.torch, is_exported=True))

    def bundle_of(self, model: Model) -> Bundle:
        """Return the model as a bundle, saving it in the work folder if it has changed since it was read."""
        model = self.exported(model)
        return model.stored.bundle if model.is_saved else model.save(self.session.stage.new_folder())


def _read_source(context: Context) -> Model:
    return Model.of(context.session.source)
