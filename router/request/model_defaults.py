"""A model's default sampling settings, from its generation_config.json."""

from pathlib import Path
from typing import Self

from pydantic import Field, ValidationError

from kvrelay.common.errors import ConfigError
from kvrelay.common.model.files import read_json
from kvrelay.router.request.body.bodies import SamplingFields


class ModelDefaults(SamplingFields):
    """The fields of generation_config.json that apply where a request leaves them out."""

    do_sample: bool | None = None
    max_new_tokens: int | None = Field(None, ge=1, lt=2**31)

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "generation_config.json"
        try:
            defaults = cls.model_validate(read_json(path, required=False))
        except ValidationError as failure:
            error = failure.errors()[0]
            raise ConfigError(
                f"{path}: {error['loc'][0]} is {error['input']!r}. {error['msg']}."
            ) from None
        if defaults.do_sample is False:
            defaults.temperature = 0.0
        return defaults

    def fill_in(self, request: SamplingFields) -> SamplingFields:
        """The request's sampling fields, with the model's default for each that is None."""
        given, own = vars(request), vars(self)
        return SamplingFields.model_construct(
            **{
                key: own[key] if given[key] is None else given[key]
                for key in SamplingFields.model_fields
            }
        )
