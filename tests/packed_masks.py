"""Writes masks in the run-length forms of the labelling tools."""

import itertools

import numpy as np


def runs_of(inside):
    """Along the rows, starting with the pixels outside."""
    pixels = np.ravel(inside).tolist()
    return [0] * bool(pixels[0]) + [len(list(run)) for _, run in itertools.groupby(pixels)]


def pack_brush(values, longest=2**16):
    """Label Studio's bit stream, with lengths of 3, 4, 8 or 16 bits. Lone values are written as they are."""
    widths, runs = (3, 4, 8, 16), [(value, len(list(run))) for value, run in itertools.groupby(values)]
    bits = f"{len(values):032b}{7:05b}" + "".join(f"{width - 1:04b}" for width in widths)

    def length(count):
        kind = next(kind for kind, width in enumerate(widths) if count <= 2**width)
        return f"{kind:02b}{count - 1:0{widths[kind]}b}"

    for are_lone, group in itertools.groupby(runs, lambda run: run[1] == 1):
        own = list(group)
        if are_lone:
            bits += "0" + length(len(own)) + "".join(f"{value:08b}" for value, _ in own)
            continue
        for value, count in own:
            bits += "".join(f"1{length(min(count - n, longest))}{value:08b}" for n in range(0, count, longest))
    return [int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8)]


def brush_stroke(inside):
    return pack_brush((np.repeat(inside.ravel(), 4) * 255).tolist())
