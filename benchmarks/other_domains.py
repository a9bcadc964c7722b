"""What the scoreboard's pruned text models lose on texts of other kinds than they were fitted to.

python benchmarks/other_domains.py DATA_FOLDER SCOREBOARD_FOLDER

Run `scoreboard.py` with an `optimize` command first. Each figure is the drop, in points, of the task's label-free
metric against the float model, as `ovdeploy compare` gives it. The texts are from the scoreboard's third sets. The
models that take pairs get a few texts as a paragraph or as passages, and a question that is made from one of them.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import ovdeploy
from board.rows import ROWS

DOMAINS = {"sst2": "film reviews", "ner": "news", "minilm": "captions and headlines", "xquad": "Wikipedia"}
MODELS = ("sst2", "ner", "minilm", "xquad", "reranker")
TEXTS_IN_A_PARAGRAPH = 5
PASSAGES = 20
QUERIES = 20


def texts_of(row: str, source: Path, count: int) -> list[str]:
    """Return different texts of a row's third set. A question's paragraph is cut into sentences."""
    texts = []
    for example in ROWS[row].data(source, 0).third:
        item = example.item
        last = item if isinstance(item, str) else item[-1]
        texts += last.split(". ") if row == "xquad" else [last]
    return list(dict.fromkeys(filter(None, texts)))[:count]


def question_about(text: str) -> str:
    words = text.rstrip(" .").split()
    return f"What {' '.join(words[len(words) // 2 :])}?"


def records_for(row: str, texts: list[str]) -> list[dict[str, object]]:
    """Return the texts as the unlabelled samples that a row's model takes."""
    generator = random.Random(0)
    if row == "xquad":
        paragraphs = (generator.sample(texts, TEXTS_IN_A_PARAGRAPH) for _ in range(len(texts) // 2))
        return [{"question": question_about(generator.choice(own)), "context": " ".join(own)} for own in paragraphs]
    if row == "reranker":
        lists = (generator.sample(texts, PASSAGES) for _ in range(QUERIES))
        return [{"query": question_about(generator.choice(own)), "passages": own} for own in lists]
    return [{"text": text} for text in texts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("scoreboard", type=Path)
    parser.add_argument("--texts", type=int, default=300)
    parser.add_argument("--runs", default="optimize*", help="a pattern for the folders of the commands to look at")
    arguments = parser.parse_args()
    print("| Model | Result | " + " | ".join(DOMAINS.values()) + " |\n|---|---|" + "--:|" * len(DOMAINS))
    with tempfile.TemporaryDirectory() as folder:
        texts = {Path(folder, f"{row}.jsonl"): texts_of(row, arguments.data, arguments.texts) for row in DOMAINS}
        for row in MODELS:
            for file, own in texts.items():
                file.write_text("\n".join(map(json.dumps, records_for(row, own))), encoding="utf-8")
            original = arguments.scoreboard / row / "float.ov"
            for bundle in sorted(arguments.scoreboard.glob(f"{row}/fold1/{arguments.runs}/model.ov")):
                drops = [ovdeploy.compare(original, bundle, data=file, drop=0.01).drop for file in texts]
                method = ovdeploy.Bundle(bundle).manifest.steps[-1]["method"]
                print(f"| {ROWS[row].title} | {method} | " + " | ".join(f"{100 * drop:.1f}" for drop in drops) + " |")


if __name__ == "__main__":
    main()
