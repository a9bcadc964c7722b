"""How a search runs, and what it aims at."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class SearchOptions:
    """How a search runs, and what it aims at.

    Attributes:
        mode: Whether speed means "latency" or "throughput".
        objective: What ranks the candidates: "speed", "size" or "accuracy".
        max_trials: The most trials after the fixed candidates, or None for the usual number.
        parallel: How many trials run at once.
        launcher: What starts their processes.
        shows_onnx_runtime: Whether INT8 under ONNX Runtime is added for comparison.
        cascade: Whether a model may do less work on easy inputs.
    """

    mode: str
    objective: str
    max_trials: int | None
    parallel: int
    launcher: str
    shows_onnx_runtime: bool
    cascade: bool = True
