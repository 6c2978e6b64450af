"""Workers on MLX and on torch, which hand KV and streams to each other."""

import pytest

from tests.support import pair
from tests.support.engines import generate, make_engine
from tests.support.models import random_tokens
from tests.support.programs import Cluster, served, tokens_of

CHUNK = 16
LOOPS = pytest.mark.parametrize("overlap", ["off", "on"])
WAYS = pytest.mark.parametrize("devices", [("cpu", "mlx"), ("mlx", "cpu")], ids="-to-".join)
# All but the first end in a chunk of one token: the prefill worker's, or the decode worker's.
PROMPTS = [random_tokens(length, "pair") for length in (40, CHUNK + 1, CHUNK + 2, 2 * CHUNK + 2)]


@WAYS
@LOOPS
def test_kv_from_one_device_decodes_on_the_other(tiny, devices, overlap, monkeypatch):
    model = tiny("qwen3")

    def real_engine(shared, **settings):
        settings |= {"chunked_prefill_size": CHUNK, "overlap_schedule": overlap}
        return make_engine(model, **settings)

    monkeypatch.setattr(pair, "toy_engine", real_engine)
    with pair.World("tcp") as world:
        prefill = pair.Side(world, "prefill", device=devices[0], prefill_only=True)
        decode = pair.Side(world, "decode", device=devices[1])
        assert prefill.engine.info.identity == decode.engine.info.identity
        clients = [pair.Client(prefill, decode, prompt, 8) for prompt in PROMPTS]
        world.run_until(lambda: all(client.ended for client in clients))
        world.run_until_clean()
    for prompt, client in zip(PROMPTS, clients, strict=True):
        model.assert_greedy(prompt, client.tokens, 8)
    assert decode.scheduler.totals.prefill_tokens == 0


@LOOPS
def test_mlx_continues_a_stream_whose_worker_was_lost(tiny, overlap):
    """The router sends such a job again, with the tokens that it has delivered."""
    prompt = PROMPTS[0][: CHUNK - 3]  # With five outputs, the last chunk is one token.
    [earlier] = generate(make_engine(tiny()), [prompt], 5)
    engine = make_engine(tiny(), device="mlx", overlap_schedule=overlap, chunked_prefill_size=CHUNK)
    [output] = generate(engine, [prompt], 12, earlier)
    tiny().assert_greedy(prompt, output, 12)


@pytest.mark.parametrize("overlap", ["on", pytest.param("off", marks=pytest.mark.slow)])
def test_a_stream_outlives_a_killed_mlx_worker(tiny, overlap):
    settings = {"overlap_schedule": overlap, "chunked_prefill_size": CHUNK}
    with Cluster(tiny(), enable_fault_injection=True, **settings) as cluster:
        prefill = cluster.worker("prefill")
        decodes = [cluster.worker("decode", device="mlx", max_local_prefill_tokens=0) for _ in "ab"]
        api = cluster.route([prefill], decodes).wait_until_ready()
        by_id = {}
        for worker_id, worker in api.workers().items():
            api.wait_for_state(worker_id, "ready")
            if worker["role"] == "decode":
                [by_id[worker_id]] = [d for d in decodes if d.address == worker["address"]]
        for worker_id in by_id:
            api.pace(worker_id, 0.2)
        with api.stream(PROMPTS[2], 40) as response:
            lines = response.iter_lines()
            first = next(lines)
            [busy] = [i for i, w in api.workers().items() if i in by_id and w["load"]["requests"]]
            api.clear_faults(*by_id.keys() - {busy})
            by_id[busy].kill()
            output = tokens_of([first, *lines])
        assert api.failovers() == 1
    tiny().assert_greedy(PROMPTS[2], output, 40)


@pytest.mark.slow
def test_serve_runs_both_roles_on_mlx(tiny):
    with served(tiny().folder, "--device", "mlx", "--max-total-tokens", 1024) as (_, api):
        prompt = random_tokens(100, 0)
        tiny().assert_greedy(prompt, api.generate(prompt, 8), 8)
        assert api.total("prefill-0", "prefill_tokens") == 99
