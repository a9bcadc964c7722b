"""What the scoreboard's pruned text models lose on texts of other kinds than they were fitted to.

python benchmarks/other_domains.py DATA_FOLDER SCOREBOARD_FOLDER

Run `scoreboard.py` with an `optimize` command first. Each figure is the drop, in points, of the task's label-free
metric against the float model, as `ovdeploy compare` gives it. The texts are from the scoreboard's third sets.
"""

import argparse
import json
import tempfile
from pathlib import Path

import ovdeploy
from board.rows import ROWS

DOMAINS = {"sst2": "film reviews", "ner": "news", "minilm": "captions and headlines", "xquad": "Wikipedia"}
MODELS = ("sst2", "ner", "minilm")


def texts_of(row: str, source: Path, count: int) -> list[str]:
    """Return different texts of a row's third set. A question's paragraph is cut into sentences."""
    texts = []
    for example in ROWS[row].data(source, 0).third:
        item = example.item
        last = item if isinstance(item, str) else item[-1]
        texts += last.split(". ") if row == "xquad" else [last]
    return list(dict.fromkeys(filter(None, texts)))[:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("scoreboard", type=Path)
    parser.add_argument("--texts", type=int, default=300)
    arguments = parser.parse_args()
    print("| Model | Result | " + " | ".join(DOMAINS.values()) + " |\n|---|---|" + "--:|" * len(DOMAINS))
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{row}.jsonl") for row in DOMAINS]
        for row, file in zip(DOMAINS, files, strict=True):
            lines = (json.dumps({"text": text}) for text in texts_of(row, arguments.data, arguments.texts))
            file.write_text("\n".join(lines), encoding="utf-8")
        for row in MODELS:
            original = arguments.scoreboard / row / "float.ov"
            for bundle in sorted(arguments.scoreboard.glob(f"{row}/fold1/optimize*/model.ov")):
                drops = [ovdeploy.compare(original, bundle, data=file, drop=0.01).drop for file in files]
                method = ovdeploy.Bundle(bundle).manifest.steps[-1]["method"]
                print(f"| {ROWS[row].title} | {method} | " + " | ".join(f"{100 * drop:.1f}" for drop in drops) + " |")


if __name__ == "__main__":
    main()
