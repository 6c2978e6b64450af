"""Dummy forward passes that every rank runs at start-up.

They write their KV to page 0 of each pool, which is safe because no request holds a page yet.
"""

from kvrelay.cache.layout import KVCacheSpec, pages_for
from kvrelay.engine.runner.stage import PipelineStage
from kvrelay.engine.step import HotBuffer, RequestSpan, StagingPages


def dummy_span(groups: tuple[KVCacheSpec, ...], num_rows: int) -> RequestSpan:
    """A dummy request's part of a step: `num_rows` tokens, with page tables of all zeros."""
    pages = [0] * (pages_for(num_rows, groups[0].page_size) + 1)
    # Sliding-window and recurrent cache groups have page tables of their own.
    aux_groups = {group.name: pages for group in groups if group.lookback_pages}
    return RequestSpan("warm-up", 0, num_rows, pages, samples=True, aux_groups=aux_groups)


def warm_up(
    stage: PipelineStage,
    groups: tuple[KVCacheSpec, ...],
    prefill_rows: list[int],
    *,
    hisparse: bool,
) -> None:
    """Runs dummy steps, so that Triton compiles and NCCL connects before the first request.

    There is one prefill step for each token count in `prefill_rows`, and then one decode step.
    With `hisparse`, a step also names its device pages: `staging` to prefill, or `hot_buffer`.
    """
    for num_rows in prefill_rows:
        prefill = dummy_span(groups, num_rows)
        prefill.staging = StagingPages(prefill.pages, is_new=False) if hisparse else None
        stage.run([prefill])
    decode = dummy_span(groups, 1)
    decode.hot_buffer = HotBuffer(0, 0, decode.pages, decode.pages) if hisparse else None
    stage.run([decode])
