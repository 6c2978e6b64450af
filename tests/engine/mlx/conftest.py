import pytest

from tests.support.needs import need_module


@pytest.fixture(autouse=True)
def _mlx_is_installed():
    need_module("mlx", "mlx")
