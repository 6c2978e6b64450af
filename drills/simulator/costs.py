"""The simulator's model of how long prefill and decode take, and the calibration file for it."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from pydantic import Field, create_model

from kvrelay.common.errors import ConfigError
from kvrelay.common.validation import validate_object

FORMAT = 1


@dataclass(frozen=True)
class CostModel:
    """Six costs in seconds, from which the simulator computes the time of each step.

    `kvrelay bench --calibrate` writes these fields as the keys of a JSON file, so a field cannot
    be renamed without a new `FORMAT`.
    """

    request_s: float  # Added to each TTFT, but keeps no worker busy: HTTP and the handoff.
    prefill_token_s: float  # For each prompt token that is computed.
    attention_s: float  # For each pair of a computed token and an earlier token.
    step_s: float  # For each decode step.
    stream_s: float  # For each stream of a decode step.
    context_token_s: float  # For each token of KV that a decode step reads.
    format: int = FORMAT

    @classmethod
    def assumed(cls, prefill_token_s: float) -> Self:
        """Prefill at a constant rate, and decode in the proportions of an 8B model on a GPU."""
        token_s = prefill_token_s
        return cls(0, token_s, 0, 150 * token_s, token_s, token_s / 1000)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a calibration file. Keys that this class lacks are ignored."""
        try:
            given = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise ConfigError(f"cannot read the costs in {path}: {error}") from error
        if not isinstance(given, dict) or given.get("format") != FORMAT:
            raise ConfigError(f"{path} is not a file of format {FORMAT} from `bench --calibrate`")
        seconds: Any = float, Field(ge=0, le=1e6, description="a number of seconds, at least 0")
        keys = {field.name: seconds for field in fields(cls) if field.name != "format"}
        try:
            return cls(**validate_object(create_model("Calibration", **keys), given).model_dump())
        except ValueError as error:
            raise ConfigError(f"{path}: {error}") from None

    def prefill_s(self, start: int, stop: int) -> float:
        """The time to compute a prompt's tokens from position `start` up to `stop`."""
        num_pairs = (stop**2 - start**2) / 2
        return self.prefill_token_s * (stop - start) + self.attention_s * num_pairs

    def decode_step_s(self, num_streams: int, context_tokens: float) -> float:
        return self.step_s + self.stream_s * num_streams + self.context_token_s * context_tokens
