"""Fault drills, for `kvrelay drill`: inject a fault under load, and check the recovery.

Start at `catalog.py`, which lists the drills. Each drill is a script, such as those in
`worker_drills.py`, that acts through a `DrillContext`. `runner.py` runs one drill and checks that
its fault fired, that every request got the right tokens and that nothing leaked. `plan.py` runs a
series of drills.
"""
