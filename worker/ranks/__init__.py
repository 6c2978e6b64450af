"""The ranks of one worker: its processes under pipeline or tensor parallelism, one per device.

Rank 0 runs the role and the scheduler, and decides everything. The other ranks are *followers*,
which run the steps and commands that rank 0 sends. Start at rank.py, which builds any rank; then
read group.py for rank 0's side and follower.py for the other side. link.py has their messages.
"""
