"""How long prefill and decode take, for the simulator."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

from kvrelay.common.errors import ConfigError

FORMAT = 1


@dataclass(frozen=True)
class CostModel:
    request_s: float  # Added to each TTFT, but keeping no worker busy: HTTP and the handoff.
    prefill_token_s: float
    attention_s: float  # For each computed token and each token before it.
    step_s: float
    stream_s: float  # For each stream of a decode step.
    context_token_s: float  # For each token that a decode step reads.
    format: int = FORMAT

    @classmethod
    def assumed(cls, prefill_token_s: float) -> Self:
        """Prefill at a constant rate, and decode in the proportions of an 8B model on a GPU."""
        token_s = prefill_token_s
        return cls(0, token_s, 0, 150 * token_s, token_s, token_s / 1000)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            given = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise ConfigError(f"cannot read the costs in {path}: {error}") from error
        if not isinstance(given, dict) or given.get("format") != FORMAT:
            raise ConfigError(f"{path} is not a file of format {FORMAT} from `bench --calibrate`")
        names = [field.name for field in fields(cls) if field.name != "format"]
        for name in names:
            if type(given.get(name)) not in (int, float) or not 0 <= given[name] <= 1e6:
                raise ConfigError(f"{path}: {name} must be a number of seconds, at least 0")
        return cls(**{name: given[name] for name in names})

    def prefill_s(self, cached_tokens: int, num_tokens: int) -> float:
        pairs = (num_tokens**2 - cached_tokens**2) / 2
        return self.prefill_token_s * (num_tokens - cached_tokens) + self.attention_s * pairs

    def decode_step_s(self, num_streams: int, context_tokens: float) -> float:
        return self.step_s + self.stream_s * num_streams + self.context_token_s * context_tokens
