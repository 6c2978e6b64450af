"""The toy engine's scheduler on a virtual clock, with steps that take the time of given costs."""

from collections import defaultdict
from itertools import count, pairwise

from kvrelay.cache.allocator import PageAllocator
from kvrelay.cache.events import KVCacheEventRecorder
from kvrelay.cache.radix import RadixCache
from kvrelay.common.config.settings import LatencyTargets
from kvrelay.common.step_costs import StepCosts
from kvrelay.engine.sampling.params import SamplingParams
from kvrelay.engine.scheduler.kv_cache_manager import KVCacheManager
from kvrelay.engine.scheduler.outputs import ModelRunnerOutput
from kvrelay.engine.scheduler.policy.pacer import Pacer
from kvrelay.engine.scheduler.request import Request
from kvrelay.engine.scheduler.scheduler import Scheduler

PAGE = 64
COSTS = StepCosts(0.01, 0.001, 2e-6, 0.001, 4e-7)


class TimedWorker:
    """The scheduler is not told `COSTS`. It has to learn them from its clock."""

    def __init__(self, ttft=None, itl=None, *, fixed=False, max_running=128):
        self.now_s, self.slowdown = 0.0, 1.0
        self.token_times = defaultdict(list)
        self.chunks = []  # Of each step with chunks: its streams, its first position, its tokens.
        self._first_tokens = count(1)
        cache = RadixCache(PageAllocator(8192), PAGE, KVCacheEventRecorder(False, PAGE))
        pacer = Pacer(256, chunk_size_is_fixed=fixed, targets=LatencyTargets(ttft, itl))
        self.scheduler = Scheduler(
            KVCacheManager(cache), pacer, max_running, clock=lambda: self.now_s
        )

    def add(self, num_prompt_tokens, num_output_tokens=1, **fields):
        prompt = [next(self._first_tokens)] * num_prompt_tokens
        params = SamplingParams(num_output_tokens)
        request = Request("r", prompt, len(prompt), params, **{"arrival_s": self.now_s, **fields})
        self.scheduler.add(request)
        return request

    def step(self):
        self.scheduler.start_queued_requests()
        if not self.scheduler.schedule():
            self.now_s += 0.01
            return
        batch = self.scheduler.in_flight[-1]
        streams = [entry for entry in batch if entry.samples]
        chunks = [entry for entry in batch if not entry.samples]
        time_s = COSTS.decode_step_s(len(streams), sum(entry.start for entry in streams))
        time_s += sum(COSTS.prefill_s(entry.start, entry.stop) for entry in chunks)
        self.now_s += time_s * self.slowdown
        if chunks:
            self.chunks.append(
                (len(streams), chunks[0].start, sum(c.stop - c.start for c in chunks))
            )
        for entry in streams:
            self.token_times[entry.request].append(self.now_s)
        tokens = [[0] if entry.samples else [] for entry in batch]
        self.scheduler.update_from_output(ModelRunnerOutput(tokens))

    def run_for(self, time_s):
        end_s = self.now_s + time_s
        while self.now_s < end_s:
            self.step()

    def finish(self, *requests):
        while not all(request.finish_reason for request in requests):
            self.step()
            assert self.now_s < 1000, "a request starves"

    def warm_up(self):
        self.finish(self.add(8, 60), self.add(1200, 8), self.add(8, 20))
        self.chunks.clear()
        return self

    def ttft_s(self, request):
        return self.token_times[request][0] - request.arrival_s

    def longest_gap_s(self, request):
        return max(later - earlier for earlier, later in pairwise(self.token_times[request]))
