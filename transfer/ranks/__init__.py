"""Agreement among a worker's ranks about its handoffs: rank 0 commands, and every rank votes.

A *vote* is a rank's report of how far a handoff has come. Start at commands.py for the commands and
votes. rank_transfers.py carries the commands out on one rank, with the senders and receivers that
lane_registry.py holds.
"""
