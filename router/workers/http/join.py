"""Finds out which engine a server runs, and checks that the server has the router's model."""

import asyncio

from kvrelay.common.errors import InvalidRequestError, ServerFaultError
from kvrelay.router.workers.base import WorkerRejectedError
from kvrelay.router.workers.http.client import BadReplyError, NoRouteError, ServerClient
from kvrelay.router.workers.http.engines import ENGINES
from kvrelay.router.workers.http.engines.base import Engine, list_models
from kvrelay.router.workers.http.expected_model import ExpectedModel, describe_text_difference


async def detect_engine(client: ServerClient, model: ExpectedModel) -> Engine:
    """Ask the server about itself. Raises `WorkerRejectedError` if its engine is not known."""
    try:
        cards = await list_models(client)
        if not (connect := ENGINES.get(cards[0].owned_by)):
            raise BadReplyError(f"its models are owned by {cards[0].owned_by[:64]!r}")
        return await connect(client, model, cards[0])
    except (NoRouteError, BadReplyError) as error:
        cause = f"it is not a server of vLLM, SGLang or llama.cpp with one model ({error})"
        raise WorkerRejectedError(cause) from None
    except InvalidRequestError as error:
        raise WorkerRejectedError(str(error)) from None


async def find_model_difference(engine: Engine, model: ExpectedModel, vouched: str) -> str | None:
    """Why the server's model is not the router's, or None. `vouched` is `ServerUrl.model`."""
    info = engine.info
    if vouched and vouched not in (info.model_name, info.model_path):
        return f"it serves the model {info.model_name}, but its URL has model={vouched}"
    if not vouched and not model.has_name(info.model_path):
        return (
            f"it serves the model {info.model_path}, but the router has {model.name}. If those are "
            f"one model, add the option model={info.model_name} to the server's URL."
        )
    for token_ids, text in await asyncio.to_thread(lambda: model.vocabulary_samples):
        try:
            difference = describe_text_difference(text, await engine.detokenize(token_ids))
        except (InvalidRequestError, NoRouteError, ServerFaultError) as error:
            return f"it cannot decode the tokens of the router's tokenizer ({error})"
        if difference:
            return f"its tokenizer is not the router's: {difference}"
    return None
