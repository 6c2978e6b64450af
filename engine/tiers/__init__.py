"""Copies page bytes between a rank's device pools, its host tier and storage.

A *move* is one operation on a list of pages, and `cache/tiers.py` decides which moves to make.
Start at `rank_mover.py`, which carries a move out on one rank. `all_ranks_mover.py` joins the
ranks' results, and `assembly.py` builds everything from the settings.
"""
