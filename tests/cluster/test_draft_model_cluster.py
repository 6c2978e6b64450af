"""A draft model through real clusters."""

import shutil

import pytest

from tests.support.models import AUX_GROUP_MODELS, random_tokens
from tests.support.programs import Cluster, only_error, run, served

pytestmark = pytest.mark.slow
PROMPT = random_tokens(60, "draft")


def assert_drafts_were_right(api, model):
    model.assert_greedy(PROMPT, api.generate(PROMPT, 40), 40)
    workers = api.http.get("/cluster").json()["workers"]
    [totals] = [worker["totals"] for worker in workers if worker["role"] == "decode"]
    assert totals["accepted_tokens"] == totals["draft_tokens"] > 0


def test_serve_finds_a_draft_model_by_a_relative_path(tiny, tmp_path):
    shutil.copytree(tiny().folder, tmp_path / "draft")
    flags = ["--speculative-draft-model-path", "draft", "--max-total-tokens", 1024]
    with served(tiny().folder, *flags, cwd=tmp_path) as (_, api):
        assert_drafts_were_right(api, tiny())


def test_a_decode_binary_of_two_ranks_drafts_after_a_handoff(tiny):
    with Cluster(tiny(), speculative_draft_model_path=tiny().folder) as cluster:
        assert_drafts_were_right(cluster.split(tp_size=2), tiny())


def test_serve_refuses_a_draft_model_before_it_starts_workers(tiny):
    draft = tiny(**AUX_GROUP_MODELS["granite"]).folder
    flags = ["--port", 0, "--speculative-draft-model-path", draft]
    assert "recurrent layers" in only_error(run("kvrelay", "serve", tiny().folder, *flags))
