import os
import signal

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")
# A shell's background job ignores SIGINT, and so would the programs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# These folders have the longest files. Started first, they leave short ones to even out the end.
LONGEST_FIRST = ["drills", "cluster", "deploy", "engine"]


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked slow")
    parser.addoption("--rehearse", action="store_true", help="run tests/gpu on the CPU")


def is_named(item, config):
    """Whether the command line gives the test's node id, with or without its parameters."""
    for argument in config.args:
        path, _, name = argument.partition("::")
        if name and (config.invocation_params.dir / path).resolve() == item.path.resolve():
            own_name = item.nodeid.partition("::")[2]
            if own_name == name or own_name.startswith((f"{name}[", f"{name}::")):
                return True
    return False


def starting_order(item):
    folder = item.path.parent.name
    return LONGEST_FIRST.index(folder) if folder in LONGEST_FIRST else len(LONGEST_FIRST)


def pytest_collection_modifyitems(config, items):
    items.sort(key=starting_order)
    if config.getoption("full") or "slow" in config.getoption("markexpr"):
        return
    quick, slow = [], []
    for item in items:
        left_out = item.get_closest_marker("slow") and not is_named(item, config)
        (slow if left_out else quick).append(item)
    config.hook.pytest_deselected(items=slow)
    items[:] = quick


def pytest_runtest_setup(item):
    is_rehearsed = item.config.getoption("rehearse") and "gpu" in item.fixturenames
    if item.get_closest_marker("gpu") and not is_rehearsed:
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU: run ./run gpu-check on a machine with one")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"only GPU tests may skip in CI. {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """Keeps the role binaries' cluster secret out of the user's home."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.support.models import TinyModels

    return TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def smollm():
    from tests.support.models import real_model

    return real_model()
