"""Optimized Whisper against faster-whisper and OpenVINO GenAI in INT8, on short clips and on a ten-minute recording.

python benchmarks/whisper.py SPEECH_FOLDER --faster-whisper ENV --genai ENV

Each peer has a virtual environment of its own, which also converts its model:
  pip install faster-whisper transformers torch
  pip install openvino-genai optimum-intel
The clips are those that `optimize` held out from its search. The recording is all the clips in a row. The libraries
take turns on each input, with the same threads. The folder keeps the models, so a second run only measures.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from cases import ROOT
from ovdeploy import Bundle
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.data.splits import open_splits
from ovdeploy.modalities.recording import WAVEFORM
from ovdeploy.runtime.devices import this_machine, usable_cpus
from ovdeploy.tasks.error_rates import edit_distance
from ovdeploy.tasks.spoken_text import normalised
from running import COMMAND, timed

WORKER = Path(__file__).with_name("whisper_worker.py")
SAMPLE_RATE = 16_000
OURS = "ovdeploy, optimized"
FLOAT = "ovdeploy, float"
PEER = "faster-whisper, INT8"
GENAI = "OpenVINO GenAI, INT8 weights"
# The least speed, as a multiple of faster-whisper's, and the most WER that may be lost on the clips.
LEAST_SPEED = {"clips": 2.0, "recording": 1.0}
MOST_LOSS = 0.01


def parsed_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of clips and their transcripts")
    parser.add_argument("--faster-whisper", type=Path, required=True, metavar="ENV")
    parser.add_argument("--genai", type=Path, metavar="ENV")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--bundle", type=Path, help="a bundle to measure, in the place of the one that optimize makes")
    parser.add_argument("--language", default="en", help="a code, or 'detect'")
    parser.add_argument("--threads", type=int, default=usable_cpus())
    parser.add_argument("--clips", type=int, help="fewer clips than all that were held out")
    parser.add_argument("--minutes", type=float, default=10, help="the length of the recording")
    parser.add_argument("--only", choices=LEAST_SPEED, help="measure one kind of input")
    parser.add_argument("--no-float", action="store_true", help="leave out the float model, which is the slowest")
    parser.add_argument("--folder", type=Path, default=ROOT / ".cache" / "whisper")
    return parser.parse_args()


def made(path: Path, command: list) -> Path:
    """Return `path`, after running the command that writes it if it does not exist."""
    if not path.exists():
        seconds, printed = timed([*command, path])
        print(f"{printed}\n{path.name} took {seconds:.0f} s", file=sys.stderr)
    return path


def contenders(arguments: argparse.Namespace) -> dict[str, tuple[Path, str, Path]]:
    """Make the models that are missing, and return each contender's Python, library and model."""
    name = arguments.model
    stem = arguments.folder / name.rpartition("/")[2]
    optimize = [COMMAND, "optimize", f"hf:{name}", "--data", arguments.data, "-o"]
    found = {OURS: (Path(sys.executable), "ovdeploy", arguments.bundle or made(Path(f"{stem}.optimized.ov"), optimize))}
    if not arguments.no_float:
        found[FLOAT] = (
            Path(sys.executable),
            "ovdeploy",
            made(Path(f"{stem}.ov"), [COMMAND, "export", f"hf:{name}", "-o"]),
        )
    programs = arguments.faster_whisper / "bin"
    convert = [programs / "ct2-transformers-converter", "--model", name, "--quantization", "int8"]
    convert += ["--copy_files", "tokenizer.json", "preprocessor_config.json", "--output_dir"]
    found[PEER] = programs / "python", "faster-whisper", made(Path(f"{stem}.faster-whisper"), convert)
    if arguments.genai:
        programs = arguments.genai / "bin"
        convert = [programs / "optimum-cli", "export", "openvino", "--model", name, "--weight-format", "int8"]
        found[GENAI] = programs / "python", "genai", made(Path(f"{stem}.genai"), convert)
    return found


def inputs(arguments: argparse.Namespace, bundle: Path) -> dict[str, list[tuple[np.ndarray, str]]]:
    """Return the waveform and the true text of each held-out clip, and of the long recording."""
    with contextlib.ExitStack() as scope:
        split = open_splits(arguments.data, None, Encoder.of(Bundle(bundle)), {}, scope, calibrates=True)
        clips = [(sample.inputs[WAVEFORM][0], sample.target.text) for sample in split.data]
    ends = np.cumsum([len(wave) for wave, _ in clips])
    waves, texts = zip(*clips[: np.searchsorted(ends, arguments.minutes * 60 * SAMPLE_RATE) + 1], strict=True)
    return {
        "clips": [clips[index] for index in split.held_out[: arguments.clips]],
        "recording": [(np.concatenate(waves), " ".join(texts))],
    }


def answers(workers: dict[str, subprocess.Popen], wave: np.ndarray, file: Path) -> dict[str, dict]:
    """Let each worker in turn transcribe the waveform, and return their texts and seconds."""
    np.save(file, wave)
    found = {}
    for title, worker in workers.items():
        print(file, file=worker.stdin, flush=True)
        found[title] = json.loads(worker.stdout.readline())
    return found


def measured(workers: dict[str, subprocess.Popen], cases: list[tuple[np.ndarray, str]], file: Path) -> dict[str, dict]:
    """Return each worker's seconds, CPU seconds and WER over all the cases."""
    totals = defaultdict(Counter)
    for wave, truth in cases:
        words = normalised(truth).split()
        for title, answer in answers(workers, wave, file).items():
            edits = edit_distance(words, normalised(answer.pop("text")).split())
            totals[title].update(answer, edits=edits, words=len(words))
    return {title: {**total, "wer": total["edits"] / total["words"]} for title, total in totals.items()}


def misses_in(kind: str, rows: dict[str, dict]) -> list[str]:
    misses = []
    if (speed := rows[PEER]["seconds"] / rows[OURS]["seconds"]) < LEAST_SPEED[kind]:
        misses.append(f"{kind}: {speed:.2f}× faster-whisper's speed, under {LEAST_SPEED[kind]:g}×")
    if kind == "clips" and FLOAT in rows and (loss := rows[OURS]["wer"] - rows[FLOAT]["wer"]) > MOST_LOSS:
        misses.append(f"{kind}: the WER is {100 * loss:.1f} points over the float model's")
    return misses


def main() -> None:
    arguments = parsed_arguments()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    models = contenders(arguments)
    cases = inputs(arguments, models[OURS][2])
    file = arguments.folder / "wave.npy"
    results = {}
    with contextlib.ExitStack() as scope:
        workers = {}
        for title, (python, library, model) in models.items():
            command = [python, WORKER, library, model, str(arguments.threads), arguments.language]
            workers[title] = scope.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
        # The first call prepares kernels.
        answers(workers, cases["clips"][0][0], file)
        print("| Input | Library | Seconds | CPU seconds | Speed | WER |\n|---|---|--:|--:|--:|--:|")
        for kind in [arguments.only] if arguments.only else cases:
            own = cases[kind]
            rows = results[kind] = measured(workers, own, file)
            sound = f"{len(own)} {kind}, {sum(len(wave) for wave, _ in own) / SAMPLE_RATE:.0f} s"
            for title, row in rows.items():
                speed = rows[PEER]["seconds"] / row["seconds"]
                cells = f"{row['seconds']:.1f} | {row['cpu_seconds']:.1f} | {speed:.2f}× | {row['wer']:.1%}"
                print(f"| {sound} | {title} | {cells} |", flush=True)
    facts = {"machine": this_machine(), "threads": arguments.threads, "language": arguments.language}
    (arguments.folder / "results.json").write_text(json.dumps(facts | results, indent=1), encoding="utf-8")
    if misses := [miss for kind, rows in results.items() for miss in misses_in(kind, rows)]:
        raise SystemExit("Missed: " + "; ".join(misses))


if __name__ == "__main__":
    main()
