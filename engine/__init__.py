"""The inference engine of one worker: its scheduler, its model and its KV memory.

Start with `engine.py`, the loop that steps `scheduler/` and `runner/` together. `loading.py` loads
one rank's part of a model, and `factory.py` builds an engine on top of that. `draft_loading.py`
loads a draft model for speculative decoding. `step.py` and `step_inputs.py` describe a step to the
layers and kernels.

The engine needs none of the cluster's libraries: Ray, ZMQ, msgspec or gRPC.
"""
