"""Made-up requests and costs for tests of the simulator and the planner."""

import math
import random

from kvrelay.drills.load.traces import BLOCK_TOKENS, TraceRequest
from kvrelay.drills.simulator.costs import CostModel

GPU_COSTS = CostModel(0.02, 3e-5, 1e-9, 7e-3, 3e-5, 5e-8, blocks=800)  # Like an 8B model's.


def unshared_trace(num_requests, per_s, input_tokens, output_tokens, after=()):
    """Poisson arrivals that follow those of `after`. Lengths vary by half around those given."""
    dice, trace = random.Random(len(after)), []
    now_s, next_id = (after[-1].arrival_s, after[-1].blocks[-1] + 1) if after else (0.0, 0)
    for _ in range(num_requests):
        length, outputs = (
            math.ceil(tokens * dice.uniform(0.5, 1.5)) for tokens in (input_tokens, output_tokens)
        )
        blocks = list(range(next_id, next_id := next_id + math.ceil(length / BLOCK_TOKENS)))
        trace.append(TraceRequest(now_s, length, outputs, blocks))
        now_s += dice.expovariate(per_s)
    return trace
