import pytest
import xxhash

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.engine.memory.pool import HostPool
from tests.support.needs import need_module
from tests.support.programs import ROOT, environment, run


def test_a_checksum_is_the_xxh3_of_its_block():
    pool = HostPool(KVCacheSpec("full", 2, 1, 8, 16, "float16"), 2)
    pool.raw.random_(256)
    [page] = pool.export([1])
    assert pool.checksums([1], [(512, 512)]) == xxhash.xxh3_64_digest(page[512:])


@pytest.mark.parametrize(
    ("check", "interpret"),
    [("equals_xxhash", "1"), pytest.param("compiles_for_sm90", "0", marks=pytest.mark.slow)],
)
def test_the_gpu_kernel(check, interpret):
    need_module("triton", "cuda")
    command = "python", "-m", "tests.transfer.xxh3_checks", check
    result = run(*command, env=environment(TRITON_INTERPRET=interpret), cwd=ROOT, timeout=300)
    assert result.returncode == 0, result.stderr
