"""`report`: a bundle or a result as one HTML page that needs nothing else."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from ovdeploy.benchmarking.results import BenchmarkResult
from ovdeploy.bundle.folder import Bundle, StrPath
from ovdeploy.bundle.originals import original_of
from ovdeploy.config.defaults import as_bundle, beside, check_options, display_name, is_compressed
from ovdeploy.data.options import DataOptions
from ovdeploy.errors import InputError
from ovdeploy.reports.pages import benchmark_page, bundle_page, check_page, result_page, write_page

if TYPE_CHECKING:
    from ovdeploy.compression.results import QuantizeResult
    from ovdeploy.reports.samples import ChangedSamples


def report(
    source: StrPath | QuantizeResult | BenchmarkResult,
    *,
    data: Any = None,
    original: Any = None,
    output: StrPath | None = None,
    **options: Unpack[DataOptions],
) -> Path:
    """Write a bundle's or a result's accuracy and speed as one HTML page. See docs/sharing.md.

    Args:
        source: A bundle, or a result of quantize, finetune, prune, optimize or benchmark. A BudgetError's `result` will
            do too.
        data: Samples to run the bundle and its original model on. The page then holds those that changed most; without
            `data` it holds none.
        original: The float model to compare with on `data`, if it has moved.
        output: The file to write. By default model.int8.ov gives model.int8.html beside it. Only an earlier report is
            ever replaced.
        **options: The flags for reading the data, such as `label_column` and `skip_bad`. See docs/data.md.

    Returns:
        The page's path.
    """
    check_options(options, DataOptions.__annotations__)
    if isinstance(source, BenchmarkResult):
        if data is not None:
            raise InputError("A benchmark's report shows no samples. Leave out the data, or name a bundle.")
        path = _checked_path(output, Path("benchmark.html"))
        page = benchmark_page(source)
    elif isinstance(source, str | os.PathLike):
        path = _checked_path(output, beside(Path(source), ".html"))
        bundle = Bundle(source)
        page = bundle_page(bundle, _samples(bundle, data, original, options))
    else:
        from ovdeploy.compression.results import QuantizeResult

        if not isinstance(source, QuantizeResult):
            raise InputError(
                f"There is no report of a {type(source).__name__}. Give a bundle, or the result of quantize, "
                "finetune, prune, optimize or benchmark."
            )
        # A miss leaves the earlier bundle in place, and so its report too.
        suffix = ".html" if source.bundle else ".missed.html"
        path = _checked_path(output, beside(source.destination, suffix))
        page = result_page(source, _samples(source.bundle, data, original, options))
    write_page(path, page)
    return path


def _checked_path(output: StrPath | None, default: Path) -> Path:
    """Return where the page goes, after checking that it may be written there."""
    path = default if output is None else Path(output)
    check_page(path)
    return path


def _samples(bundle: Bundle | None, data: Any, original: Any, options: DataOptions) -> ChangedSamples | None:
    """Return the samples of `data` that the bundle answers most differently from its original, or None without data."""
    if data is None:
        return None
    from ovdeploy.reports.samples import changed_samples

    if bundle is None:
        raise InputError(
            "This run missed its budget and wrote no bundle, so there is none to run on the data. Its result's "
            "`changes` names the samples that changed most."
        )
    if all(step["name"] == "export" for step in bundle.manifest.steps):
        raise InputError(
            f"{bundle} has only been exported, so no samples have changed. Leave out --data, or name a bundle such as "
            "the model.int8.ov of quantize."
        )
    if original is None:
        return changed_samples(original_of(bundle), bundle, data, options)
    with as_bundle(original, {}) as named:
        if is_compressed(named):
            raise InputError(f"--original takes a float model, and {display_name(original)} is quantized.")
        return changed_samples(named, bundle, data, options)


def check_report(path: StrPath, bundle: StrPath | None) -> None:
    """Refuse, before any work, a report's path that cannot be written or lies inside the output `bundle`."""
    if bundle is not None and Path(path).resolve().is_relative_to(Path(bundle).resolve()):
        raise InputError(f"The report {path} would be inside the output {bundle}. Put it beside that.")
    check_page(Path(path))
