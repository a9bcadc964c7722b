"""Names the line that made an export differ from its model, and says what to do about it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

from ovdeploy.exporting.attempts import FLOAT64_ADVICE
from ovdeploy.exporting.observing import ForwardObserver
from ovdeploy.exporting.reference import Case
from ovdeploy.exporting.size_log import Place
from ovdeploy.signature import Tensors

INTEGER_ADVICE = "Do that integer arithmetic outside the model, and export a wrapper that takes its result."
_FIX_THE_AXIS = "or give that axis a fixed size in --input-shape."
_FROZEN = {
    "branch": "Python branches on a size in {}, and tracing keeps only the example's branch. Write that line without "
    "the condition (padding by zero and a slice past the end change nothing)",
    "number": "Python turns a size into a plain number in {}, and tracing keeps only the example's. Use x.size() "
    "there without int(), len(), round() or math",
    "pieces": "A size decides the number of pieces in {}, and tracing keeps only the example's. Use reshape or unfold "
    "there",
    "loop": "Python loops over a size in {}, and tracing keeps only as many turns as the example took. Use a tensor "
    "operation there",
}


def advice_on_a_read(read: Place) -> str:
    return (
        f"Python reads a tensor's value in {read}, and tracing keeps only what it read from the example. "
        "Use torch.where or torch.cond there, or pass on the tensor itself. If no input can change that value, export "
        "the result of torch.jit.trace."
    )


def why_it_differs(
    observer: ForwardObserver,
    example: Tensors,
    failed: Sequence[Case],
    warned_lines: Collection[tuple[str, int]],
) -> str:
    """Return a message that names the likeliest reason why an export differed on the `failed` cases, and how to fix it.

    `observer` watched the torch model run on `example`. `warned_lines` holds the file and line of each of the tracer's
    warnings.
    """
    frozen = next((difference for case in failed for difference in case.differences), None)
    if frozen:
        return f"{_FROZEN[frozen.kind].format(frozen.place)}, {_FIX_THE_AXIS}"
    if observer.reads:
        read = next((read for read in observer.reads if (read.file, read.line) in warned_lines), observer.reads[0])
        return advice_on_a_read(read)
    if observer.float64:
        return f"The model computes in float64 in {observer.float64}. {FLOAT64_ADVICE}"
    if all(case.inputs[name].shape == array.shape for case in failed for name, array in example.items()):
        return (
            "An operator is converted wrongly for such values. Export ever smaller parts of the model to find it, "
            "and write that part in another way."
        )
    own_lines = [line for line in warned_lines if not Place("", *line).in_library]
    if own_lines:
        file, number = min(own_lines)
        where = f"{Path(file).name}, line {number}"
        return f"A size may be frozen into the graph: the tracer warned of {where}. Rewrite that, {_FIX_THE_AXIS}"
    return f"A size may be frozen into the graph. Look for split, chunk or adaptive pooling on it, {_FIX_THE_AXIS}"
