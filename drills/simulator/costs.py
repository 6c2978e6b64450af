"""The simulator's model of how long prefill and decode take, and the calibration file for it."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, create_model

from kvrelay.common.errors import ConfigError
from kvrelay.common.step_costs import StepCosts
from kvrelay.common.validation import WholeNumber, validate_object

FORMAT = 1
DEFAULT_BLOCKS = 2000
_MAX_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class CostModel:
    """What the simulator knows of a worker: the five `StepCosts`, and a cost for each request.

    `kvrelay bench --calibrate` writes these fields as the keys of a JSON file, so a field cannot
    be renamed without a new `FORMAT`.
    """

    request_s: float  # Added to each TTFT, but keeps no worker busy: HTTP and the handoff.
    prefill_token_s: float  # For each prompt token that is computed.
    attention_s: float  # For each pair of a computed token and an earlier token.
    step_s: float  # For each step, of a prefill worker too.
    stream_s: float  # For each stream of a decode step.
    context_token_s: float  # For each token of KV that a decode step reads.
    format: int = FORMAT
    # A file may lack these two keys. The device sets the defaults of the chunk size and of
    # --max-local-prefill-tokens.
    device: str = "cuda"
    blocks: int = DEFAULT_BLOCKS  # A worker's KV pool, in blocks of 512 tokens.

    @classmethod
    def assumed(cls, prefill_token_s: float) -> Self:
        """Prefill at a constant rate, and decode in the proportions of an 8B model on a GPU."""
        token_s = prefill_token_s
        return cls(0, token_s, 0, 150 * token_s, token_s, token_s / 1000)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a calibration file. Keys that this class lacks are ignored."""
        try:
            with path.open("rb") as file:
                given = json.loads(file.read(_MAX_FILE_BYTES))
        except (OSError, ValueError, RecursionError) as error:
            raise ConfigError(f"cannot read the costs in {path}: {error}") from error
        if not isinstance(given, dict) or given.get("format") != FORMAT:
            raise ConfigError(f"{path} is not a file of format {FORMAT} from `bench --calibrate`")
        seconds: Any = float, Field(ge=0, le=1e6, description="a number of seconds, at least 0")
        keys = {field.name: seconds for field in fields(cls) if field.name.endswith("_s")}
        keys["device"] = (
            Literal["cpu", "cuda", "mlx"],
            Field("cuda", description="cpu, cuda or mlx"),
        )
        blocks = Field(DEFAULT_BLOCKS, ge=1, description="a whole number, at least 1")
        keys["blocks"] = WholeNumber, blocks
        try:
            return cls(**validate_object(create_model("Calibration", **keys), given).model_dump())
        except ValueError as error:
            raise ConfigError(f"{path}: {error}") from None

    @property
    def steps(self) -> StepCosts:
        """The costs of steps, in the form that real workers and routers use."""
        return StepCosts(**{field.name: getattr(self, field.name) for field in fields(StepCosts)})
