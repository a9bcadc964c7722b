"""A bundle of several graphs is served like any other."""

import served_models as models
import two_graphs


def test_it_answers_by_the_whole_model():
    rows = two_graphs.rows(5)
    with models.running({"two": two_graphs.save_bundle()}) as running:
        answer = running.http.post("/v2/models/two/predict", json={"inputs": rows.tolist()})
    assert answer.status_code == 200, answer.text
    wanted = [two_graphs.LABELS[index] for index in two_graphs.logits(rows).argmax(1)]
    assert [one["labels"][0] for one in answer.json()["predictions"]] == wanted
