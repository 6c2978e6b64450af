"""Splits a test's parameters between the quick tier and the full tier."""

import pytest


def slow(*values, **options):
    """One set of parameters that runs only in the full tier."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def quick_only_for(quick, values):
    """`values` as parameters, of which only those in `quick` run in the quick tier."""
    assert set(quick) <= set(values)
    return [value if value in quick else slow(value) for value in values]
