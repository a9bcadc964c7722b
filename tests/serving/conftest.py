"""The tests in this folder also run where only the slim wheel and its extras are installed: see `make test-slim`."""

import pytest

import ovdeploy  # noqa: F401  It must come before openvino, to switch the analytics off.

# isort: split
import graphs
import served_models as models


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OVDEPLOY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("OVDEPLOY_API_KEY", raising=False)


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    return {
        "colours": graphs.COLOURS,
        "rows": models.rows_bundle(folder / "rows.ov"),
        "lookup": models.lookup_bundle(folder / "lookup.ov"),
        "loudness": models.loudness_bundle(folder / "loudness.ov"),
        "embedder": models.text_bundle(folder / "embedder.ov", "embedding", 4),
        "reranker": models.text_bundle(folder / "reranker.ov", "reranking", 1),
        "plain": graphs.save_ir(graphs.linear(), folder / "plain.xml"),
    }


@pytest.fixture(scope="session")
def server(served):
    limits = {"max_body": 0.3, "max_pixels": 10_000, "max_seconds": 2, "max_batch": 16, "max_queue": 12}
    with models.running(served, max_characters=500_000, **limits) as running:
        yield running
