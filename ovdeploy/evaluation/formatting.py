"""Metrics, values and drops as users read them."""

from __future__ import annotations

import math


def format_metric(name: str, original: str = "the float model") -> str:
    usual = {"map": "mAP", "miou": "mIoU", "r2": "R²", "psnr": "PSNR in dB", "ssim": "SSIM", "dice": "Dice"}
    usual |= {"map50": "mAP at IoU 0.5", "mask-map": "mask mAP"}
    usual |= {"spearman": "Spearman", "ndcg": "nDCG@10", "mrr": "MRR@10", "recall": "recall@10"}
    usual |= {"recall100": "recall@100", "wer": "WER", "cer": "CER", "exact-match": "exact match"}
    usual |= {"recall1": "recall@1", "recall5": "recall@5"}
    usual |= {"agreement": f"agreement with {original}"}
    usual |= {"weighted-agreement": f"agreement with {original}, weighted by its margins"}
    return usual.get(name, name)


def format_evidence(name: str | None, original: str = "the float model") -> str:
    """Say what a verdict's interval rests on."""
    if name == "margins":
        return f"{original}'s margins, fitted to the labels and checked against them"
    return "the metric on the samples"


def format_value(value: float, is_share: bool) -> str:
    return f"{value:.2%}" if is_share else f"{value:.4g}"


def format_drop(drop: float, is_share: bool) -> str:
    if not is_share:
        return f"{drop:.3g}"
    return f"{drop * 100:.2g} points" if 0 < abs(drop) < 1e-4 else f"{drop * 100:.2f} points"


def format_change(baseline: float, achieved: float) -> str:
    """Return the change from the baseline as a percentage, for a metric that has no fixed range."""
    if not baseline or not math.isfinite(achieved):
        return "no ratio"
    change = (achieved - baseline) / abs(baseline)
    return f"{change:+.1%}" if change < 9 else f"{change + 1:,.0f} times the baseline"
