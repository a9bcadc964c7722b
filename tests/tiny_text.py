"""A tiny real DistilBERT that tells good from bad."""

import itertools

import torch

_WORDS = ["the", "film", "was", "a", "very", "plot", "good", "great", "bad", "dull", ","]
_OPENINGS = ["", "the film was", "a very", "the plot was very very", "a film , a plot ,", "the plot", "very"]
_VERDICTS = {"good": 1, "bad": 0, "great": 1, "dull": 0}
_ROWS = list(itertools.product(_OPENINGS, ["", "film", ", very"], _VERDICTS))
TEXTS = [f"{opening} {verdict} {ending}".strip() for opening, ending, verdict in _ROWS]
LABELS = [_VERDICTS[verdict] for _, _, verdict in _ROWS]


def save(folder):
    import transformers

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS]
    tokenizer = transformers.BertTokenizer(vocab={token: number for number, token in enumerate(tokens)})
    sizes = {"dim": 32, "n_layers": 1, "n_heads": 2, "hidden_dim": 64, "max_position_embeddings": 64}
    config = transformers.DistilBertConfig(vocab_size=len(tokens), id2label={0: "negative", 1: "positive"}, **sizes)
    torch.manual_seed(0)
    model = transformers.DistilBertForSequenceClassification(config)
    encoded = tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(60):
        optimizer.zero_grad()
        model(**encoded, labels=torch.tensor(LABELS)).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
