"""What needs a network or a resolver of its own. Each test runs this file inside namespaces."""

import pytest

from tests.support.models import random_tokens
from tests.support.namespaces import (
    add_network,
    forward,
    in_namespaces,
    own_hosts_file,
    run_scenario,
)
from tests.support.programs import BIN, Cluster, tokens_of, wait_for


def cut_between_workers(model, folder):
    """Each worker has a network, and this one, the router's, forwards between them."""

    def served(seed):
        prompt, before = random_tokens(200, seed), api.total("decode-0", "received_tokens")
        model.assert_greedy(prompt, api.generate(prompt), 8)
        return "locally" if api.total("decode-0", "received_tokens") == before else "split"

    settings = {"transfer_backend": "tcp", "enable_fault_injection": True, "allow_insecure": True}
    with Cluster(model, chunked_prefill_size=64, **settings) as cluster:
        workers = []
        for n, role in enumerate(("prefill", "decode"), 1):
            command = [*add_network(role, n), BIN / f"kvrelay-{role}"]
            workers.append(cluster.worker(role, command=command, host=f"10.77.{n}.2"))
        forward(True)
        api = cluster.route(workers[:1], workers[1:]).wait_until_ready()
        assert served("before") == "split"

        api.arm("prefill-0", "write", "delay", skip=1, delay_s=300)
        with api.stream(prompt := random_tokens(300, "cut"), 8) as response:
            wait_for(lambda: api.workers()["prefill-0"]["faults_fired"], "the second write")
            forward(False)
            api.clear_faults("prefill-0")
            model.assert_greedy(prompt, tokens_of(response.iter_lines()), 8)
        assert "dead or cut off" in cluster.router.log
        assert served("during") == "locally"
        failovers = api.failovers()
        assert (served("resting"), api.failovers()) == ("locally", failovers)
        assert {worker["state"] for worker in api.workers().values()} == {"ready"}
        api.assert_clean()

        forward(True)
        seeds = iter(range(10**6))
        wait_for(lambda: served(next(seeds)) == "split", "the pair to work again")
        api.assert_clean()
        model.assert_greedy(prompt, api.generate(prompt), 8)  # From pages that late bytes missed.


def follow_a_name(model, folder):
    def resolve_to(*numbers):
        hosts.write_text("".join(f"127.0.0.{n} decodes.test\n" for n in numbers))

    def addresses():
        return {w["id"]: w["address"] for w in api.workers().values() if w["state"] == "ready"}

    hosts = own_hosts_file(folder)
    with Cluster(model, port=9000, enable_fault_injection=True) as cluster:
        workers = [cluster.worker("decode", host=f"127.0.0.{n}") for n in (2, 3)]
        api = cluster.route([], [], decode="decodes.test:9000", drain_timeout=60)
        assert "waiting for decodes.test to have an address" in api.http.get("/ready").text
        resolve_to(2)
        api.wait_until_ready()
        api.pace("decode-0", 0.05)
        with api.stream([1], 2000) as response:
            resolve_to(2, 3)
            both = {f"decode-{n}": worker.address for n, worker in enumerate(workers)}
            wait_for(lambda: addresses() == both, "the second address")
            resolve_to(3)
            api.wait_for_state("decode-0", "draining")
            assert api.post([2]).headers["x-kvrelay-decode-worker"] == "decode-1"
            api.clear_faults("decode-0")
            model.assert_greedy([1], tokens_of(response.iter_lines()), 2000)
        wait_for(lambda: list(api.workers()) == ["decode-1"], "the first to go")
        assert api.failovers() == 0


@pytest.mark.slow
def test_a_network_cut_between_workers_ends_in_failover_and_a_clean_pool(tiny, tmp_path):
    in_namespaces(cut_between_workers, tiny(), tmp_path)


@pytest.mark.slow
def test_workers_come_and_go_with_the_addresses_of_a_name(tiny, tmp_path):
    in_namespaces(follow_a_name, tiny(), tmp_path)


if __name__ == "__main__":
    run_scenario(globals())
