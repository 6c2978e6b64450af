import pytest

from kvrelay.engine.kernels.choose import cpu_kernels
from kvrelay.engine.kernels.cpu.build import runnable_instruction_sets
from tests.support.needs import need_compiler
from tests.support.sparse import CHECKS

# VNNI changes only the quantized product, so those builds have the sparse kernels of other builds.
NAMES = [name for name in runnable_instruction_sets() if not name.endswith("vnni")]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", [*NAMES, "torch"])
def test_the_cpu_kernels(name, dtype, check):
    need_compiler()
    check(cpu_kernels(name, 1 if name == "torch" else 2).sparse, dtype, "cpu", 1e-4)
