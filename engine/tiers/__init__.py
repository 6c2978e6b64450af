"""Copies page bytes between a rank's device pools, its host tier and storage.

cache/tiers.py decides what moves. Start at rank_mover.py, which carries a move out on one rank.
all_ranks_mover.py joins the ranks' results, and assembly.py builds everything from the settings.
"""
