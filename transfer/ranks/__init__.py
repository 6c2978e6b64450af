"""Agreement among a worker's ranks about its handoffs: rank 0 commands, and every rank votes.

Start at commands.py for the messages. rank_transfers.py carries them out on one rank, with the
senders and receivers that lane_registry.py holds.
"""
