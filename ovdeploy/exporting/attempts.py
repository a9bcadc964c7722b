"""Records each try at converting a model, and turns the failed ones into a message for the user."""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ovdeploy import journal
from ovdeploy.errors import ExportError, OvdeployError, ParityError, gist
from ovdeploy.parity import Parity
from ovdeploy.signature import format_shape

FLOAT64_ADVICE = (
    "OpenVINO computes float64 in float32, which keeps 7 digits. Subtract large offsets and scale the values before "
    "the model, or convert the model and its example to float32 to accept the loss."
)
_OPERATOR = re.compile(
    r"operator '?(\w+::\w+)|OpOverload\(op='(\w+\.\w+)'|No conversion rule found for operations?: ([\w:.\-]+)"
    r"|operator (\w+\.\w+)|Conversion is failed for: ([\w:.\-]+)"
)
_PATH = re.compile(r"""(?<![\w.])(?:[A-Za-z]:\\|/)(?:[^\s'"/\\]+[/\\])+""")


class Stage(enum.StrEnum):
    """The steps of an export at which an attempt can fail, in the words that results show."""

    TRACING = "tracing"
    TORCH_TO_ONNX = "torch to ONNX"
    ONNX_TO_IR = "ONNX to IR"
    EITHER_ONNX_STAGE = "torch to ONNX, or ONNX to IR"
    TORCH_TO_IR = "torch to IR"
    IR_TO_IR = "IR to IR"
    FP16_WEIGHTS = "FP16 weights"
    RUNNING = "running the result"


@dataclass(frozen=True)
class Attempt:
    """One try at converting a model by one route, and why it failed if it did.

    Attributes:
        route: The route's name, such as "legacy" or "dynamo".
        seconds: How long the try took.
        free_batch: Whether it tried to let the batch have any size.
        stage: The step at fault, such as "ONNX to IR"; None for the attempt that worked.
        problem: What went wrong there.
        operator: The operator that could not be converted, if the failure names one.
        module: The module that calls that operator; "" for the model's own forward.
        traced_shapes: The inputs' shapes, if it traced others than the example's.
    """

    route: str
    seconds: float
    free_batch: bool
    stage: str | None = None
    problem: str | None = None
    operator: str | None = None
    module: str | None = None
    traced_shapes: tuple[tuple[int, ...], ...] | None = None

    def __str__(self) -> str:
        place = f", operator {self.operator}" if self.operator else ""
        if self.module:
            place += f" in module '{self.module}'"
        elif self.module is not None:
            place += " in the model's own forward"
        shapes = f" at {', '.join(map(format_shape, self.traced_shapes))}" if self.traced_shapes else ""
        return f"{self.route}{shapes}: {self.stage}{place}: {self.problem}"


def root_cause(error: BaseException) -> tuple[str, str | None]:
    """Return the message of the deepest error in the `__cause__` chain, and the operator that could not be converted.

    The message is shortened, and its paths lose their folders. The operator is None if no error in the chain names one.
    """
    chain = [error]
    while (cause := chain[-1].__cause__) is not None:
        chain.append(cause)
    match = next(filter(None, (_OPERATOR.search(str(link)) for link in reversed(chain))), None)
    operator = next(filter(None, match.groups())) if match else None
    # OpenVINO's own messages say no more than the operator's name.
    is_from_openvino = match is not None and "conversion" in match[0].lower()
    problem = "it cannot be converted" if is_from_openvino else gist(chain[-1], 200)
    return without_paths(problem), operator


def without_paths(text: str) -> str:
    """Return the text with the folders of each absolute path removed, leaving the file's name."""
    return _PATH.sub("", text)


def summarise(attempts: Sequence[Attempt], parity: Parity | None, advice: str) -> OvdeployError:
    """Return, without raising it, the error for a failed export. Its message lists the attempts and ends in `advice`.

    It is a ParityError if `parity` is given, which means that a converted model gave wrong outputs; else an
    ExportError.
    """
    tried = "".join(f"\n  {line}" for line in dict.fromkeys(map(str, attempts)))
    if parity is None:
        return ExportError(f"No route could convert the model.{tried}\n{advice}")
    return ParityError(f"The converted model's outputs differ, so nothing was written.{tried}\n{advice}", parity)


def warn_of_float64(parity: Parity) -> None:
    journal.warn(
        "The model works in float64, and OpenVINO in float32. Their outputs differed by up to "
        f"{parity.max_abs_error:.2g} in the check; inputs that need more than 7 digits lose more."
    )
