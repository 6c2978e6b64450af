"""Switches a prefill engine to decode on the CUDA backend. `test_decode_parts.py` runs this."""

import sys
from pathlib import Path

from tests.engine.test_decode_parts import assert_decodes_alike
from tests.support.models import Model
from tests.support.triton_backend import InterpretedBackend

if __name__ == "__main__":
    model, backend = Model(Path(sys.argv[1])), InterpretedBackend()
    prefill, _ = assert_decodes_alike(model, 3, backend, max_running_requests=2)
    assert prefill.rank.stage._graphs
