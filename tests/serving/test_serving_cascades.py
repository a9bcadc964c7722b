"""A cascade is served like any other bundle, and its metrics say where the inputs leave."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

import cascades
import served_models as models


def test_the_share_of_each_stage_is_exported():
    rows = cascades.rows(24)
    with models.running({"easy": cascades.save_cascade()}) as running:
        answer = running.http.post("/v2/models/easy/predict", json={"inputs": rows.tolist()})
        families = list(text_string_to_metric_families(running.http.get("/metrics").text))

    def by_stage(name):
        return {one.labels["stage"]: one.value for family in families for one in family.samples if one.name == name}

    wanted = [cascades.LABELS[index] for index in cascades.answers(rows).argmax(1)]
    assert [one["labels"][0] for one in answer.json()["predictions"]] == wanted
    counts = cascades.counts(rows)
    assert by_stage("ovdeploy_stage_answers_total") == counts
    assert by_stage("ovdeploy_stage_share") == pytest.approx({name: n / 24 for name, n in counts.items()}, abs=0.01)
