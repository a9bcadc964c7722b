"""How an exported bundle, or a failed parity check, is shown."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType

from ovdeploy.errors import ParityError
from ovdeploy.results import jsonable
from ovdeploy_cli.rendering import Report, facts, file_size, table

if TYPE_CHECKING:
    from ovdeploy import Bundle
    from ovdeploy.evaluation.parity import Parity
    from ovdeploy.signature import Signature


def exported(bundle: Bundle) -> Report:
    manifest, step = bundle.manifest, dict(bundle.manifest.steps[-1])
    del step["name"]
    data = {
        "bundle": str(bundle),
        **step,
        "architecture": manifest.source.get("architecture"),
        "signature": manifest.signature,
        "preprocessing": manifest.preprocessing,
        "precision": manifest.precision,
        "size_bytes": bundle.size_bytes,
    }
    rows = [
        ("architecture", data["architecture"]),
        *tensor_rows(manifest.signature),
        ("preprocessing", manifest.preprocessing),
        ("parity", parity_line(step)),
        ("size", f"{file_size(bundle.size_bytes)}, {manifest.precision.upper()}"),
    ]
    return Report(jsonable(data), facts(f"Exported {bundle}", rows, "bold green"))


def mismatch(error: ParityError) -> Report:
    return Report({"bundle": None, "route": None, "parity": jsonable(error.parity)}, parity_table(error.parity))


def parity_table(parity: Parity) -> RenderableType:
    rows = [(o.name, o.case, f"{o.error:.3g}", f"{o.tolerance:.3g}") for o in parity.outputs]
    return table(("output", "worst input", "error", "allowed"), rows, text_columns=2)


def tensor_rows(signature: Signature) -> Sequence[tuple[str, object]]:
    return [("input", spec) for spec in signature.inputs] + [("output", spec) for spec in signature.outputs]


def parity_line(step: Mapping[str, Any]) -> str:
    parity = step["parity"]
    return f"largest error {parity['max_abs_error']:.2g} on {parity['inputs_checked']} inputs (route: {step['route']})"
