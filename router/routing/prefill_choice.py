"""Chooses who computes a prompt: a prefill worker (*remote*), or the decode worker (*local*).

A decode worker computes a local prompt beside its streams, in chunks that meet the gap target
(--itl-target). So either choice can meet that target, and the predicted TTFT decides.
"""

from dataclasses import replace

from kvrelay.common.pacing import WorkerPacing
from kvrelay.router.routing.load import WorkerLoad
from kvrelay.router.routing.prompt import HashedPrompt

# A remote prefill is fast enough if its predicted TTFT is within this share of the TTFT target.
_REMOTE_TTFT_SHARE = 0.5
# A prefill worker may take cores from a decode worker's streams for at most this share of the TTFT
# target, and for at most this many gap targets.
_SHARED_TTFT_SHARE, _SHARED_GAPS = 0.1, 5
# A local prefill is worthwhile if the decode worker's cache leaves under this share of the compute
# that the prefill worker would need.
_LOCAL_WORK_SHARE = 0.25
# A prefill worker that has measured this many times as slow as the decode worker still gets a
# prompt whenever it has been idle for this long.
_SLOW_FACTOR, _RETRY_AFTER_S = 3, 30.0
# A decode worker is lightly loaded if its streams take at most this share of the gap target.
_LIGHT_LOAD_SHARE = 0.25


def prefers_local_prefill(
    decode: WorkerLoad, prefill: WorkerLoad, prompt: HashedPrompt, priority: int, now_s: float
) -> bool:
    """Whether `decode` should compute the prompt itself, although `prefill` could do it.

    Call this before the prompt is counted in either worker's load.
    """
    if decode.pacing.local_prefill_is_fixed or not prefill.pacing.costs.has_prefill:
        return False
    pacing, stop = _with_prefill_costs(decode.pacing, prefill.pacing), prompt.num_tokens
    local, remote = ((stop - each.missing_tokens(prompt), stop) for each in (decode, prefill))
    if not _keeps_gap_target(pacing, *local):
        return False
    # A worker measures its costs only while it computes. Without a new prompt now and then, a
    # prefill worker that once measured as slow would never be chosen again.
    remote_work_s = prefill.pacing.costs.prefill_s(*remote)
    is_slow = remote_work_s > _SLOW_FACTOR * pacing.costs.prefill_s(*remote)
    if is_slow and not prefill.other_tokens and prefill.prompt_queue.idle_s(now_s) > _RETRY_AFTER_S:
        return False
    target_s = pacing.ttft_target_s
    local_wait_s = decode.prompt_queue.wait_s(pacing, priority, target_s, now_s)
    local_s = local_wait_s + pacing.prompt_s(*local)
    remote_s = prefill.prompt_queue.wait_s(prefill.pacing, priority, target_s, now_s)
    remote_s += prefill.pacing.prompt_s(*remote)
    # Add the wait for other routers' prompts. Only their total is known, so assume that each of
    # them is as long as this prompt.
    remote_s += prefill.other_tokens / max(stop, 1) * prefill.pacing.prompt_s(0, stop)
    if pacing.shared_cores and pacing.shared_cores == prefill.pacing.shared_cores:
        # The prefill worker adds no compute: while it runs, the decode worker has half the cores.
        # One queue with all the cores meets more deadlines than two queues with half each. So stay
        # local unless the decode worker is lightly loaded.
        if local_wait_s or pacing.streams_s > _LIGHT_LOAD_SHARE * pacing.itl_target_s:
            return True
        if pacing.streams_s:
            return remote_s > min(_SHARED_TTFT_SHARE * target_s, _SHARED_GAPS * pacing.itl_target_s)
        return remote_s > _REMOTE_TTFT_SHARE * target_s
    if remote_s > target_s * _REMOTE_TTFT_SHARE:
        return local_s < remote_s
    is_cheaper = pacing.costs.prefill_s(*local) < _LOCAL_WORK_SHARE * pacing.costs.prefill_s(
        *remote
    )
    return local_s <= remote_s and is_cheaper


def _with_prefill_costs(decode: WorkerPacing, prefill: WorkerPacing) -> WorkerPacing:
    """`decode`, with the prompt costs of `prefill` if the decode worker has measured none yet."""
    if decode.costs.has_prefill:
        return decode
    costs = replace(
        decode.costs,
        prefill_token_s=prefill.costs.prefill_token_s,
        attention_s=prefill.costs.attention_s,
    )
    return replace(decode, costs=costs)


def _keeps_gap_target(pacing: WorkerPacing, start: int, stop: int) -> bool:
    """Whether the prompt's chunks would meet the gap target. Only a fixed size can miss it."""
    if not (pacing.chunk_size_is_fixed and pacing.streams_s):
        return True
    return pacing.costs.prefill_s(max(stop - pacing.chunk_size, start), stop) <= pacing.chunks_s
