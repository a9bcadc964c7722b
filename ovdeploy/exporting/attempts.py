"""What was tried, kept as data, and the error that sums it up when nothing worked."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ovdeploy.errors import ExportError, OvdeployError, ParityError, gist
from ovdeploy.evaluation.parity import Parity

_OPERATOR = re.compile(
    r"operator '?(\w+::\w+)|OpOverload\(op='(\w+\.\w+)'|No conversion rule found for operations?: ([\w:.\-]+)"
    r"|operator (\w+\.\w+)|Conversion is failed for: ([\w:.\-]+)"
)
_PATH = re.compile(r"""(?<![\w.])(?:[A-Za-z]:\\|/)(?:[^\s'"/\\]+[/\\])+""")


@dataclass(frozen=True)
class Attempt:
    route: str
    seconds: float
    free_batch: bool
    # The stage at fault; None for the attempt that worked.
    stage: str | None = None
    problem: str | None = None
    operator: str | None = None
    module: str | None = None

    def __str__(self) -> str:
        where = f"module '{self.module}'" if self.module else "the model's own forward"
        place = f", operator {self.operator}" if self.operator else ""
        place += f" in {where}" if self.module is not None else ""
        return f"{self.route}: {self.stage}{place}: {self.problem}"


def root_cause(error: BaseException) -> tuple[str, str | None]:
    """A failure's own words without paths, and the operator that it names."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None:
        chain.append(cause)
    match = next(filter(None, (_OPERATOR.search(str(link)) for link in reversed(chain))), None)
    operator = next(filter(None, match.groups())) if match else None
    problem = "it cannot be converted" if match and "onversion" in match[0] else gist(chain[-1], 200)
    return without_paths(problem), operator


def without_paths(text: str) -> str:
    return _PATH.sub("", text)


def summarise(attempts: Sequence[Attempt], parity: Parity | None, advice: str) -> OvdeployError:
    tried = "".join(f"\n  {line}" for line in dict.fromkeys(map(str, attempts)))
    if parity is None:
        return ExportError(f"No route could convert the model.{tried}\n{advice}")
    return ParityError(f"The converted model answers differently, so nothing was written.{tried}\n{advice}", parity)
