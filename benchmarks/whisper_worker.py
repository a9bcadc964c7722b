"""Transcribes for benchmarks/whisper.py with one library, in that library's own environment.

python benchmarks/whisper_worker.py LIBRARY MODEL THREADS LANGUAGE

It reads the path of a waveform's .npy file from each line of its input, and answers with a line of JSON. Every library
decodes greedily, without the text of earlier windows, and gives times only for a recording over 30 seconds.
"""

import json
import sys
import time

import numpy as np

WINDOW_SAMPLES = 30 * 16_000


def with_ovdeploy(model, threads, language):
    from ovdeploy import Predictor

    predictor = Predictor(model, threads=threads)
    return lambda wave: predictor.predict(wave, language=language).text


def with_faster_whisper(model, threads, language):
    from faster_whisper import WhisperModel

    loaded = WhisperModel(model, device="cpu", compute_type="int8", cpu_threads=threads)
    greedy = {"beam_size": 1, "temperature": 0, "condition_on_previous_text": False}

    def transcribe(wave):
        segments, _ = loaded.transcribe(wave, language, without_timestamps=len(wave) <= WINDOW_SAMPLES, **greedy)
        return "".join(segment.text for segment in segments)

    return transcribe


def with_genai(model, threads, language):
    from openvino_genai import WhisperPipeline

    pipeline = WhisperPipeline(model, "CPU", INFERENCE_NUM_THREADS=threads)
    told = {"language": f"<|{language}|>", "task": "transcribe"} if language else {}
    return lambda wave: pipeline.generate(wave, return_timestamps=len(wave) > WINDOW_SAMPLES, **told).texts[0]


LIBRARIES = {"ovdeploy": with_ovdeploy, "faster-whisper": with_faster_whisper, "genai": with_genai}


def main(library, model, threads, language):
    transcribe = LIBRARIES[library](model, int(threads), None if language == "detect" else language)
    for line in sys.stdin:
        wave = np.load(line.strip())
        started, cpu_started = time.perf_counter(), time.process_time()
        text = transcribe(wave)
        seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
        print(json.dumps({"text": text, "seconds": seconds, "cpu_seconds": cpu_seconds}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
