"""Steps that every rank runs at start-up, on page 0 of each pool, before any request holds it."""

from kvrelay.cache.layout import KVCacheSpec, pages_for
from kvrelay.engine.runner.stage import PipelineStage
from kvrelay.engine.step import HotBuffer, RequestSpan, StagingPages


def dummy_span(groups: tuple[KVCacheSpec, ...], num_rows: int) -> RequestSpan:
    """A dummy request's part of a step: `num_rows` tokens, whose every page is page 0."""
    pages = [0] * (pages_for(num_rows, groups[0].page_size) + 1)
    aux_groups = {group.name: pages for group in groups if group.lookback_pages}
    return RequestSpan("warm-up", 0, num_rows, pages, samples=True, aux_groups=aux_groups)


def warm_up(
    stage: PipelineStage,
    groups: tuple[KVCacheSpec, ...],
    prefill_rows: list[int],
    *,
    hisparse: bool,
) -> None:
    """Runs dummy steps, so that Triton compiles and NCCL connects before the first request."""
    for num_rows in prefill_rows:
        prefill = dummy_span(groups, num_rows)
        prefill.staging = StagingPages(prefill.pages, is_new=False) if hisparse else None
        stage.run([prefill])
    decode = dummy_span(groups, 1)
    decode.hot_buffer = HotBuffer(0, 0, decode.pages, decode.pages) if hisparse else None
    stage.run([decode])
