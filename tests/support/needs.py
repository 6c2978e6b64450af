"""Skips that name their cure. In CI they fail instead."""

import importlib.util
import shutil

import pytest


def need_program(name, cure):
    if not shutil.which(name):
        pytest.skip(f"needs {name}: {cure}")


def need_module(name, extra):
    if not importlib.util.find_spec(name):
        pytest.skip(f"needs {name}: ./run setup {extra}")


def need_compiler():
    need_program("c++", "install a C++ compiler (Debian: apt-get install g++)")
