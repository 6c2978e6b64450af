"""Finds a rollout's model, downloads it, and checks that the running routers can serve it.

A router reads the tokenizer, the chat template and the sampling defaults once, at start-up, and
applies them to a request before it knows which model will answer. So the new model must have the
same ones. Its weights, its quantization and its architecture may all differ.

The check runs in a child process, which is this file run as a program. In the router's process,
loading a tokenizer would pause every stream, and a download could not be cancelled.
"""

import asyncio
import hashlib
import sys
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from kvrelay.cluster.plans import check_model_fits, settings_for_actors
from kvrelay.common.config.settings import EngineSettings, ModelSettings
from kvrelay.common.errors import ConfigError, KvrelayError
from kvrelay.common.model.draft import open_draft_model
from kvrelay.common.model.files import is_hub_name
from kvrelay.common.model.memory_fit import check_fits_machine
from kvrelay.common.model.source import ModelSource, open_model
from kvrelay.common.model.tokenizer.auto import (
    import_transformers_without_torch,
    load_auto_tokenizer,
)
from kvrelay.common.model.tokenizer.end_tokens import read_eos_token_ids
from kvrelay.router.request.model_defaults import ModelDefaults
from kvrelay.storage.model_fingerprint import model_fingerprint

_TIMEOUT_S = 4 * 3600  # Long enough to download a large model.


@dataclass(frozen=True)
class ModelRequirements:
    """What a running cluster needs of any model that it serves."""

    router_facts: dict[str, str]  # From `read_router_facts`.
    context_length: int
    has_template_file: bool  # The routers use --chat-template, and not the model's own template.
    engines: dict[str, EngineSettings]  # By role.
    multi_node: bool


@dataclass(frozen=True)
class CheckedModel:
    """A model that meets the requirements, and whose weights are ready to load."""

    settings: ModelSettings  # What a Ray actor needs to open exactly the checked files.
    fingerprint: str  # From `model_fingerprint`. A router refuses a worker with an unknown one.
    commit: str | None  # On Hugging Face. None for a local model.


def read_router_facts(source: ModelSource, *, has_template_file: bool) -> dict[str, str]:
    """The values that a router reads from a model's files at start-up, for comparing two models.

    Each key is the phrase by which an error message names the value.
    """
    auto = load_auto_tokenizer(source.folder, source.tokenizer)
    auto.backend_tokenizer.no_truncation()
    auto.backend_tokenizer.no_padding()
    end_tokens = read_eos_token_ids(source.folder, auto.eos_token_id)
    defaults = ModelDefaults.read(source.folder).model_dump(exclude_none=True)
    defaults.pop("do_sample", None)  # `ModelDefaults` has turned it into a temperature.
    facts = {
        "the tokenizer": _digest(auto.backend_tokenizer.to_str()),
        "vocab_size in config.json": str(source.config.vocab_size),
        "the end tokens": str(end_tokens),
        "the start and end tokens of the chat template": str([auto.bos_token, auto.eos_token]),
        "the sampling defaults in generation_config.json": str(defaults),
    }
    if not has_template_file:
        facts["the chat template"] = _digest(auto.chat_template)
    return facts


def check_model(settings: ModelSettings, needs: ModelRequirements) -> CheckedModel:
    """Open the model and fetch its weights. Raises `ConfigError` if the cluster cannot serve it."""
    if settings.revision and not is_hub_name(settings.model):
        raise ConfigError(f"--revision is for a model on Hugging Face, not for {settings.model}")
    source = open_model(replace(settings, context_length=None))
    facts = read_router_facts(source, has_template_file=needs.has_template_file)
    if differences := [
        f"{name} ({value}, not {needs.router_facts[name]})"
        for name, value in facts.items()
        if value != needs.router_facts[name]
    ]:
        raise ConfigError(
            f"{settings.model} differs from the served model in {', and in '.join(differences)}. "
            "The router keeps these from its start. Give the new model the same ones, or serve it "
            "with a new `kvrelay serve`."
        )
    if source.context_length < needs.context_length:
        raise ConfigError(
            f"{settings.model} supports {source.context_length} positions, but the router accepts "
            f"requests of {needs.context_length}. Serve it with a new `kvrelay serve`."
        )
    for role, engine in needs.engines.items():
        check_model_fits(source, role, engine)
        if not needs.multi_node:
            check_fits_machine(source, engine)
        open_draft_model(source, engine)  # Raises if the draft model does not suit `source`.
    if not needs.multi_node:
        source.fetch_weights()
    settings = replace(settings, context_length=needs.context_length)
    for_actors = settings_for_actors(source, settings, multi_node=needs.multi_node)
    return CheckedModel(for_actors, model_fingerprint(source.config), source.commit)


async def check_model_in_child(settings: ModelSettings, needs: ModelRequirements) -> CheckedModel:
    """Run `check_model` in a child process, which ends if this call is cancelled."""
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", __name__, stdin=pipe, stdout=pipe
    )
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            output, _ = await child.communicate(msgspec.json.encode((settings, needs)))
    except TimeoutError:
        raise ConfigError(f"{settings.model} was not ready in {_TIMEOUT_S} s") from None
    finally:
        if child.returncode is None:
            child.kill()
    if child.returncode:
        raise ConfigError(f"the check of {settings.model} crashed. See the log of `kvrelay serve`.")
    answer: CheckedModel | str = msgspec.json.decode(output, type=CheckedModel | str)
    if isinstance(answer, str):
        raise ConfigError(answer)
    return answer


def _digest(value: Any) -> str:
    return "hash " + hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:12]


def _main() -> None:
    """Read the arguments of `check_model` from stdin. Write its result, or its error's text."""
    arguments = tuple[ModelSettings, ModelRequirements]
    settings, needs = msgspec.json.decode(sys.stdin.buffer.read(), type=arguments)
    import_transformers_without_torch()
    try:
        sys.stdout.buffer.write(msgspec.json.encode(check_model(settings, needs)))
    except KvrelayError as error:
        sys.stdout.buffer.write(msgspec.json.encode(str(error)))


if __name__ == "__main__":
    _main()
