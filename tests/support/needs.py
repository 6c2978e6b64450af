"""Skips that name their cure. In CI they fail instead."""

import importlib.util
import shutil
import subprocess

import pytest


def need_program(name, cure):
    if not shutil.which(name):
        pytest.skip(f"needs {name}: {cure}")


def need_module(name, extra):
    if not importlib.util.find_spec(name):
        pytest.skip(f"needs {name}: ./run setup {extra}")


def need_compiler():
    need_program("c++", "install a C++ compiler (Debian: apt-get install g++)")


def need_namespaces():
    need_program("unshare", "on Linux, install util-linux")
    need_program("ip", "on Linux, install iproute2")
    if subprocess.run(["unshare", "-rnm", "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace: allow unprivileged user namespaces, or be root")
