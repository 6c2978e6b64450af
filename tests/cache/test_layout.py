"""The sizes that a `KVCacheSpec` gives its blocks and pages."""

from dataclasses import replace

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.transfer.plan import plan_page_copy, shard_of

SPEC = KVCacheSpec("full", num_layers=3, num_kv_heads=2, head_dim=64, page_size=16, dtype="int8")


def test_a_block_holds_one_scale_for_each_k_and_v_vector_of_a_scaled_dtype():
    unscaled = replace(SPEC, dtype="float8_e4m3fn")
    assert unscaled.block_bytes == 2 * 16 * 64
    assert SPEC.block_bytes == unscaled.block_bytes + 2 * 16 * 4


def test_resharding_moves_a_heads_scales_with_its_kv():
    second_head = replace(SPEC, num_kv_heads=1, first_head=1)
    plan = plan_page_copy(shard_of(SPEC), shard_of(second_head), SPEC.block_bytes)
    assert plan.pieces == [(SPEC.page_bytes // 2, 0, second_head.page_bytes)]
