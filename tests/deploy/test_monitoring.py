"""A real Prometheus on a real cluster: the dashboard, the alerts and the autoscaler's queries."""

import json
import re
from itertools import count

import httpx
import pytest
import yaml

from tests.support.models import random_tokens
from tests.support.pair import need_backend
from tests.support.programs import ROOT, Api, Cluster, Program, wait_for
from tests.support.tools import CHART, free_port, need_tool, render

RULES = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"][0]["rules"]
SEEDS = count()


class Prometheus(Program):
    def __init__(self, folder, target):
        """The alerts are as shipped, but for their patience."""
        need_tool("prometheus")
        rules = [{**r, "for": "0s", "expr": r["expr"].replace("> 120", "> 0.3")} for r in RULES]
        (folder / "rules.yaml").write_text(json.dumps({"groups": [{"name": "k", "rules": rules}]}))
        job = {
            "job_name": "k",
            "bearer_token": "scraper",
            "static_configs": [{"targets": [target]}],
        }
        often = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
        config = {"global": often, "rule_files": ["rules.yaml"], "scrape_configs": [job]}
        (folder / "prometheus.yml").write_text(json.dumps(config))
        self._address = f"127.0.0.1:{free_port()}"
        super().__init__("prometheus", f"--web.listen-address={self._address}", cwd=folder)
        self.wait_for_log("ready to receive")

    def query(self, expression):
        url = f"http://{self._address}/api/v1/query"
        reply = httpx.get(url, params={"query": expression}, trust_env=False).json()
        assert reply["status"] == "success", (expression, reply)
        return [each for each in reply["data"]["result"] if each["value"][1] != "NaN"]

    def fired(self):
        alerts = self.query('max_over_time(ALERTS{alertstate="firing"}[1h])')
        return {each["metric"]["alertname"].removeprefix("Kvrelay") for each in alerts}


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    need_backend("nixl")
    with Cluster(tiny(), transfer_backend="nixl", enable_fault_injection=True) as cluster:
        cluster.prefill = cluster.worker("prefill", chunked_prefill_size=64)
        cluster.decode = cluster.worker("decode", max_total_tokens=1024)
        own = {"metrics_key": "scraper", "failover_timeout": 0}
        cluster.api = cluster.route([cluster.prefill], [cluster.decode], **own).wait_until_ready()
        folder, target = tmp_path_factory.mktemp("prometheus"), cluster.api.url.split("//")[1]
        cluster.prometheus = cluster.enter_context(Prometheus(folder, target))
        yield cluster


def load(cluster, num_requests=4, prompt_tokens=100, output_tokens=20):
    prompts = [random_tokens(prompt_tokens, next(SEEDS)) for _ in range(num_requests)]
    return cluster.api.generate_together(prompts, output_tokens)


@pytest.mark.slow
def test_under_load_every_dashboard_query_has_data_and_no_alert_fires(cluster):
    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    queries = {target["expr"] for panel in panels for target in panel["targets"]}
    queries = {q.replace("$job", "k").replace("$__rate_interval", "1m") for q in queries}
    queries |= {
        f"vllm:{n}" for n in ("num_requests_waiting", "num_requests_running", "cache_config_info")
    }

    def all_have_data():
        load(cluster)
        queries.difference_update([query for query in queries if cluster.prometheus.query(query)])
        return not queries

    wait_for(all_have_data, queries, 60)
    assert cluster.prometheus.fired() <= {"RouterDown"}


@pytest.mark.slow
def test_the_autoscalers_queries_give_one_number_of_workers_each(cluster):
    settings = (
        "autoscaling.enabled=true,autoscaling.prometheusUrl=http://p,autoscaling.selector.job=k"
    )
    scalers = [each for each in render("--set", settings) if each["kind"] == "ScaledObject"]
    assert len(scalers) == 2
    for scaler in scalers:
        query = scaler["spec"]["triggers"][0]["metadata"]["query"]
        [sample] = wait_for(lambda q=query: load(cluster) and cluster.prometheus.query(q), query)
        assert sample["value"][1].isdigit()


@pytest.mark.slow
def test_a_broken_keys_file_sets_off_an_alert_and_a_teams_own_limit_does_not(cluster, tmp_path):
    (keys := tmp_path / "teams.yaml").write_text("search: {key: searching, tokens-per-minute: 50}")
    with Cluster(cluster.model) as second:
        api = second.route([], [cluster.decode], api_keys_file=keys, metrics_key="scraper")
        team = Api(api.wait_until_ready().url, "searching")
        prometheus = second.enter_context(Prometheus(tmp_path, api.url.split("//")[1]))
        refused = 'increase(kvrelay_requests_total{team="search", status="429"}[5m]) > 0'
        wait_for(lambda: team.post([1] * 20) and prometheus.query(refused), "a 429", 60, 0.3)
        keys.write_text("search: [")
        wait_for(lambda: "ApiKeysFileBroken" in prometheus.fired(), "the alert", 60, 0.3)
        assert prometheus.fired() <= {"ApiKeysFileBroken", "RouterDown"}


@pytest.mark.slow
def test_the_gauges_for_gateways_follow_the_queue(cluster):
    def gauges():
        text = cluster.api.http.get("/metrics", headers={"authorization": "Bearer scraper"}).text
        return [float(n) for n in re.findall(r"^vllm:(?:num|kv)_\S+ (\S+)", text, re.MULTILINE)]

    cluster.api.pace("decode-0", 0.2)
    body = {"prompt": random_tokens(700, 0), "max_tokens": 200, "ignore_eos": True}
    with cluster.api.send_raw(body), cluster.api.send_raw({**body, "cache_salt": "other"}):
        wait_for(lambda: gauges()[:2] == [1, 1] and 0.68 < gauges()[2] < 0.9, "one to wait")
    cluster.api.clear_faults("decode-0")
    wait_for(lambda: gauges() == [0, 0, 0], "idleness")


@pytest.mark.slow
def test_each_alert_fires_on_its_own_cause(cluster):
    api, prometheus, expected = cluster.api, cluster.prometheus, set()

    def expect(*alerts, doing=lambda: None):
        def have_fired():
            doing()
            return prometheus.fired() >= expected

        expected.update(alerts)
        wait_for(have_fired, alerts, 90, 0.3)
        # On a crowded machine a scrape may be late by itself.
        assert prometheus.fired() - {"RouterDown"} == expected - {"RouterDown"}

    api.arm("decode-0", "land", "corrupt")
    load(cluster, 1)
    expect("ChecksumMismatch", "Failovers")
    api.arm("prefill-0", "send.drained", "drop", times=1 << 30)
    expect("OldQuarantine", doing=lambda: (api.arm("decode-0", "land", "fail"), load(cluster, 1)))
    cluster.prefill.kill()
    expect("WorkerDown", "RoleDown", "PrefillOnDecode", doing=lambda: load(cluster, 1))
    cluster.decode.kill()
    expect("RequestsFailing", doing=lambda: api.post([1]))
    cluster.router.kill()
    expect("RouterDown")
    expected.add("ApiKeysFileBroken")  # That alert has a test of its own.
    assert {f"Kvrelay{name}" for name in expected} == {rule["alert"] for rule in RULES}


def test_each_alert_has_its_entry_in_the_runbook():
    for rule in RULES:
        page, _, anchor = rule["annotations"]["runbook_url"].partition("#")
        assert anchor == rule["alert"].lower()
        assert f"\n### {rule['alert']}\n" in (ROOT / page).read_text()
