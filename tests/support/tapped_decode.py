"""`kvrelay-decode`, writing a digest of each row of logits to the file named first."""

import hashlib
import sys
from pathlib import Path

from kvrelay.decode.main import main
from tests.support.engines import tapped_logits

if __name__ == "__main__":
    with Path(sys.argv.pop(1)).open("w", buffering=1) as log:

        def tap(seed, position, row):
            print(seed, position, hashlib.sha256(row.numpy()).hexdigest(), file=log)

        with tapped_logits(tap):
            main()
