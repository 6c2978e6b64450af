"""Benchmarks of speed and memory, most of them against a baseline measured in the same run.

Run one with `./run bench NAME`. docs/performance.md has the method and the results.
"""
