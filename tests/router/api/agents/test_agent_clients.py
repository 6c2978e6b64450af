"""The Responses and Messages APIs, through real processes and the official clients."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import anthropic
import httpx_sse
import openai
import pydantic
import pytest

from kvrelay.router.request.body.limits import MAX_BODY_BYTES
from tests.support.cued_model import call, cued_model
from tests.support.programs import Cluster, run, wait_for

KEY = "a-key-for-these-tests"
CONTEXT = 3072
MAX_REQUESTS = 4
PACE_S = 0.05  # For each token of a stream that a test interrupts.
QUESTION = "When is high tide?"
THOUGHT = "The tables for Cork would tell me that, so I ask for them."
# The note is long, so that there is time to kill a worker in the middle of the call.
ARGUMENTS = {"port": "Cork", "note": f"to the minute — {' '.join(map(str, range(100, 190)))}"}
RESULT = "High water at 14:05"
SECOND_THOUGHT, ANSWER = "That settles it.", "It is at five past two. END Mind the rocks."
SCRIPT = [
    (["Only think"], "<think>Easy.</think>"),  # Then a grammar must write the answer.
    ([QUESTION], f"<think>{THOUGHT}</think>Let me look.{call('tide', **ARGUMENTS)}"),
    (
        [f"<think>{THOUGHT}</think>Let me look.", "to the minute", f"tool\n{RESULT}"],
        f"<think>{SECOND_THOUGHT}</think>{ANSWER}",
    ),
    (["Patch it"], call("files__patch", input="+one\n-two") + call("tide", port="Oban")),
]
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}, "note": {"type": "string"}}}
GREEDY = {"temperature": 0}
ON_FIRST = {"x-kvrelay-prefer": "decode-0"}


@dataclass
class Turn:
    """What a client saw of one reply, in terms that both APIs share."""

    blocks: list
    ending: str
    prompt_tokens: int
    output_tokens: int
    reasoning_tokens: int
    cached_tokens: int = field(compare=False)
    call_id: str | None = field(compare=False)


class ResponsesUser:
    path, limit_field = "/v1/responses", "max_output_tokens"
    ended, called, cut_off = "completed", "completed", "max_output_tokens"
    in_thought, in_text = "response.reasoning_text.delta", "response.output_text.delta"
    tool = {"type": "function", "name": "tide", "parameters": SCHEMA}  # noqa: RUF012
    error = openai.APIError

    def __init__(self, url):
        options = {"max_retries": 0, "_strict_response_validation": True}
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, **options)
        self.history = []

    @staticmethod
    def body(text, /, **fields):
        return {"input": text, **fields}

    @staticmethod
    def format_field(schema):
        return {"text": {"format": {"type": "json_schema", "name": "x", "schema": schema}}}

    def add_result(self, call_id, text):
        self.history.append({"type": "function_call_output", "call_id": call_id, "output": text})

    def turn(self, stream, on_event=lambda event: None, **fields):
        fields = {"model": "tiny", "input": self.history, "tools": [self.tool], **fields}
        if stream:
            events = []
            with self.client.responses.stream(**fields) as source:
                for event in source:
                    events.append(event)
                    on_event(event.type)
            reply = events[-1].response
            assert [event.sequence_number for event in events] == list(range(len(events)))
        else:
            reply = self.client.responses.create(**fields)
        blocks = list(map(self._block, reply.output))
        if stream:
            for index, item in enumerate(reply.output):
                own = [e for e in events if getattr(e, "output_index", None) == index]
                text = "".join(e.delta for e in own if e.type.endswith(".delta"))
                assert text == blocks[index][-1]
                assert (own[0].item.id, own[-1].item.id) == (item.id, item.id)
                assert self._block(own[-1].item) == blocks[index]
        self.history = [*self.history, *(item.to_dict() for item in reply.output)]
        usage = reply.usage
        return Turn(
            blocks,
            reply.incomplete_details.reason if reply.incomplete_details else reply.status,
            usage.input_tokens,
            usage.output_tokens,
            usage.output_tokens_details.reasoning_tokens,
            usage.input_tokens_details.cached_tokens,
            getattr(reply.output[-1], "call_id", None),
        )

    @staticmethod
    def _block(item):
        if item.type == "function_call":
            return "call", item.name, item.arguments
        if item.type == "custom_tool_call":
            return "custom", item.namespace, item.name, item.input
        return "thought" if item.type == "reasoning" else "text", item.content[0].text


class MessagesUser:
    path, limit_field = "/v1/messages", "max_tokens"
    ended, called, cut_off = "end_turn", "tool_use", "max_tokens"
    in_thought, in_text = "thinking", "text"
    tool = {"name": "tide", "input_schema": SCHEMA}  # noqa: RUF012
    error = anthropic.APIStatusError

    def __init__(self, url):
        options = {"max_retries": 0, "_strict_response_validation": True}
        self.client = anthropic.Anthropic(base_url=url, api_key=KEY, **options)
        self.history = []

    @staticmethod
    def body(text, /, **fields):
        return {"messages": [{"role": "user", "content": text}], "max_tokens": 9, **fields}

    @staticmethod
    def format_field(schema):
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}

    def add_result(self, call_id, text):
        result = {"type": "tool_result", "tool_use_id": call_id, "content": text}
        self.history.append({"role": "user", "content": [result]})

    def turn(self, stream, on_event=lambda event: None, **fields):
        usual = {"model": "tiny", "max_tokens": 500, "tools": [self.tool]}
        fields = {**usual, "messages": self.history, **fields}
        if stream:
            with self.client.messages.stream(**fields) as source:
                for event in source:
                    on_event(event.type)
                assert event.type == "message_stop"
                reply = source.get_final_message()
        else:
            reply = self.client.messages.create(**fields)
        self.history = [*self.history, {"role": "assistant", "content": reply.content}]
        self.stop_sequence, usage = reply.stop_sequence, reply.usage
        return Turn(
            list(map(self._block, reply.content)),
            reply.stop_reason,
            usage.input_tokens + usage.cache_read_input_tokens,
            usage.output_tokens,
            usage.output_tokens_details.thinking_tokens,
            usage.cache_read_input_tokens,
            getattr(reply.content[-1], "id", None),
        )

    @staticmethod
    def _block(block):
        if block.type == "tool_use":
            return "call", block.name, json.dumps(block.input)
        return ("thought", block.thinking) if block.type == "thinking" else ("text", block.text)


USERS = {"responses": ResponsesUser, "messages": MessagesUser}
each_api = pytest.mark.parametrize("kind", USERS.values(), ids=USERS)
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def asking(kind, api, text=QUESTION):
    user = kind(api.url)
    user.history.append({"role": "user", "content": text})
    return user


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return cued_model(tmp_path_factory.mktemp("cued"), SCRIPT, CONTEXT)


@pytest.fixture(scope="module")
def cluster(model):
    with Cluster(model, enable_fault_injection=True) as cluster:
        cluster.decodes = [cluster.worker("decode") for _ in range(3)]
        settings = {"served_model_name": "tiny", "api_key": KEY, "failover_timeout": 0.5}
        settings["max_concurrent_requests"] = MAX_REQUESTS
        cluster.api = cluster.route([], cluster.decodes, **settings)
        cluster.api.wait_until_ready()
        yield cluster


@pytest.fixture
def api(cluster):
    yield cluster.api
    cluster.api.assert_clean()
    assert "Traceback" not in cluster.router.log


@each_api
@whole_and_streamed
def test_a_loop_of_thought_call_result_and_answer(api, kind, stream):
    api.flush()
    user = asking(kind, api)
    first = user.turn(stream, extra_headers=ON_FIRST)
    called = "call", "tide", json.dumps(ARGUMENTS)
    assert first.blocks == [("thought", THOUGHT), ("text", "Let me look."), called]
    assert (first.ending, first.cached_tokens) == (kind.called, 0)
    assert 0 < first.reasoning_tokens < first.output_tokens
    user.add_result(first.call_id, RESULT)
    second = user.turn(stream, extra_headers=ON_FIRST)
    assert second.blocks == [("thought", SECOND_THOUGHT), ("text", ANSWER)]
    assert second.ending == kind.ended
    assert 0.9 * first.prompt_tokens <= second.cached_tokens <= first.prompt_tokens


@each_api
def test_a_reply_that_is_cut_off_anywhere_says_so_and_is_accepted_back(api, kind):
    length = asking(kind, api).turn(False).output_tokens
    for limit in (3, 18, 26, 40, length - 3):
        users = asking(kind, api), asking(kind, api)
        whole, streamed = (
            user.turn(stream, **{kind.limit_field: limit}) for stream, user in enumerate(users)
        )
        assert whole == streamed
        assert (whole.ending, whole.output_tokens) == (kind.cut_off, limit)
        users[0].history.append({"role": "user", "content": "Go on."})
        assert users[0].turn(False, **{kind.limit_field: 4}).blocks


@each_api
def test_a_token_limit_beyond_the_context_is_lowered_to_fit(api, kind):
    fields = {kind.limit_field: 2 * CONTEXT, "extra_body": {"ignore_eos": True}}
    turn = asking(kind, api, QUESTION + "." * (CONTEXT - 250)).turn(False, **fields)
    assert turn.prompt_tokens + turn.output_tokens == CONTEXT
    assert turn.ending in ("max_output_tokens", "model_context_window_exceeded")


@each_api
@whole_and_streamed
def test_the_answer_follows_a_schema(api, kind, stream):
    schema = {"const": {"height": 4}}
    user = asking(kind, api, "Only think")
    turn = user.turn(stream, tools=[], extra_body=GREEDY, **kind.format_field(schema))
    thought, (_, answer) = turn.blocks
    assert (thought, json.loads(answer)) == (("thought", "Easy."), {"height": 4})


@pytest.mark.parametrize(
    ("kind", "choice"),
    [
        (ResponsesUser, "required"),
        (ResponsesUser, {"type": "function", "name": "ping"}),
        (
            ResponsesUser,
            {
                "type": "allowed_tools",
                "mode": "required",
                "tools": [{"type": "function", "name": "ping"}],
            },
        ),
        (MessagesUser, {"type": "any", "disable_parallel_tool_use": True}),
        (MessagesUser, {"type": "tool", "name": "ping"}),
    ],
)
def test_a_tool_choice_forces_a_call(api, kind, choice):
    schema_field = "parameters" if kind is ResponsesUser else "input_schema"
    tool = {**kind.tool, "name": "ping", schema_field: {"type": "object", "const": {"n": 1}}}
    fields = {"tools": [tool], "tool_choice": choice, "extra_body": GREEDY}
    _, (what, name, arguments) = asking(kind, api, "Only think").turn(True, **fields).blocks
    assert (what, name, json.loads(arguments)) == ("call", "ping", {"n": 1})


@whole_and_streamed
def test_a_custom_tool_in_a_namespace_gets_its_text(api, stream):
    patch = {"type": "custom", "name": "patch"}
    files = {"type": "namespace", "name": "files", "description": "", "tools": [patch]}
    tools = [{"type": "web_search"}, files, ResponsesUser.tool]
    assert asking(ResponsesUser, api, "Patch it").turn(stream, tools=tools).blocks == [
        ("custom", "files", "patch", "+one\n-two"),
        ("call", "tide", '{"port": "Oban"}'),
    ]


@whole_and_streamed
def test_omitted_thoughts_come_back_in_their_signature_and_a_stop_sequence_is_named(api, stream):
    user = asking(MessagesUser, api)
    first = user.turn(stream, thinking={"type": "adaptive", "display": "omitted"})
    assert first.blocks[0] == ("thought", "")
    user.add_result(first.call_id, RESULT)
    second = user.turn(stream, stop_sequences=["rocks", " END"])
    assert second.blocks[-1] == ("text", "It is at five past two.")
    assert (second.ending, user.stop_sequence) == ("stop_sequence", " END")


@whole_and_streamed
@pytest.mark.parametrize(("stop", "kept"), [(" ", "Let"), ("101", "Let me look.")])
def test_a_stop_sequence_that_is_blank_or_inside_a_call_is_named(api, stream, stop, kept):
    user = asking(MessagesUser, api)
    turn = user.turn(stream, stop_sequences=[stop])
    assert (turn.blocks[1], turn.ending) == (("text", kept), "stop_sequence")
    assert user.stop_sequence == stop


def test_thoughts_come_back_in_encrypted_content_alone(api):
    user = asking(ResponsesUser, api)
    first = user.turn(True, include=["reasoning.encrypted_content"], store=False)
    del user.history[1]["content"]
    user.add_result(first.call_id, RESULT)
    assert user.turn(False).blocks[-1] == ("text", ANSWER)


def test_count_tokens_gives_the_prompts_size_even_beyond_the_context(api):
    user = asking(MessagesUser, api)

    def count(text):
        messages = [{"role": "user", "content": text}]
        fields = {"model": "tiny", "system": "Be brief.", "tools": [user.tool]}
        return user.client.messages.count_tokens(messages=messages, **fields).input_tokens

    assert count(QUESTION) == user.turn(False, system="Be brief.").prompt_tokens
    assert count(QUESTION + "." * CONTEXT) == count(QUESTION) + CONTEXT


def test_a_deferred_tool_can_be_called_and_leaves_the_prefix_cached(api):
    search = {"name": "search", "description": "Finds tools. " * 40, "input_schema": {}}
    user = asking(MessagesUser, api, "Only think" + "." * 500)
    first = user.turn(False, tools=[search], extra_headers=ON_FIRST)
    user.add_result("a", [{"type": "tool_reference", "tool_name": "tide"}] * 3)
    user.history.append({"role": "user", "content": QUESTION})
    tools = [{**user.tool, "defer_loading": True}, search]
    second = user.turn(False, tools=tools, extra_headers=ON_FIRST)
    assert second.blocks[-1] == ("call", "tide", json.dumps(ARGUMENTS))
    assert second.cached_tokens > 0.9 * first.prompt_tokens


def test_a_changing_billing_line_keeps_the_prefix_cached(api):
    for nonce in ("a1", "b22"):
        system = f"x-anthropic-billing-header: cch={nonce};\n{'Be brief. ' * 90}"
        turn = asking(MessagesUser, api).turn(False, system=system, extra_headers=ON_FIRST)
    assert turn.cached_tokens > 0.9 * turn.prompt_tokens > 900


def message_of(kind, response, status, anthropic_type):
    """The message of an error, which must have the shape of its API."""
    assert response.status_code == status, response.text
    if kind is MessagesUser:
        body = response.json()
        assert (body["type"], body["error"]["type"]) == ("error", anthropic_type)
        return body["error"]["message"]
    assert list(response.json()) == ["error"]
    return openai.types.ErrorObject.model_validate(response.json()["error"]).message


@each_api
def test_every_refusal_has_the_shape_of_its_api(api, kind):
    def post(headers=None, prompt="Hi", **fields):
        return api.http.post(kind.path, json=kind.body(prompt, **fields), headers=headers)

    unenforceable = kind.format_field({"type": "integer", "minimum": 2, "maximum": 1})
    schema_field = "text.format.schema: " if kind is ResponsesUser else "output_config.format."
    too_large = api.http.post(kind.path, content=b" " * (MAX_BODY_BYTES + 1))
    for response, status, anthropic_type, words in [
        (post({"authorization": "", "x-api-key": "x"}), 401, "authentication_error", "--api-key"),
        (post({"origin": "http://example.test"}), 403, "permission_error", "--allowed-origins"),
        (post(model="other"), 404, "not_found_error", "'tiny'"),
        (api.http.put(kind.path), 405, "invalid_request_error", "PUT"),
        (too_large, 413, "request_too_large", "MiB"),
        (api.http.post(kind.path, content=b"{"), 400, "invalid_request_error", "JSON"),
        (post(**unenforceable), 400, "invalid_request_error", schema_field),
        (post(prompt="." * CONTEXT), 400, "invalid_request_error", f"{CONTEXT} tokens"),
    ]:
        assert words in message_of(kind, response, status, anthropic_type)


def test_a_full_router_refuses_in_the_shape_of_each_api(api):
    api.pace("decode-0", 0.05)
    with api.stream("Hi", 1000, n=MAX_REQUESTS, headers=ON_FIRST):
        for kind in USERS.values():
            response = api.http.post(kind.path, json=kind.body("Hi"))
            assert "max-concurrent" in message_of(kind, response, 429, "rate_limit_error")
            assert response.headers["retry-after"] == "1"
    api.clear_faults("decode-0")


def test_a_prompt_that_is_too_long_gets_the_words_that_each_apis_agents_look_for(api):
    errors = [
        api.http.post(kind.path, json=kind.body("." * CONTEXT)).json()["error"]
        for kind in (ResponsesUser, MessagesUser)
    ]
    assert (errors[0]["code"], errors[0]["param"]) == ("context_length_exceeded", "input")
    assert errors[1]["message"].startswith("prompt is too long")


def test_a_stored_response_cannot_be_read_or_deleted(api):
    responses = ResponsesUser(api.url).client.responses
    for ask in (responses.retrieve, responses.delete, responses.cancel):
        with pytest.raises(openai.BadRequestError, match="stores nothing"):
            ask("resp_1")


@pytest.mark.parametrize(
    ("kind", "event_type"),
    [
        (ResponsesUser, openai.types.responses.ResponseStreamEvent),
        (MessagesUser, anthropic.types.RawMessageStreamEvent),
    ],
)
def test_each_event_is_named_and_has_every_field_that_its_package_requires(api, kind, event_type):
    body = kind.body(QUESTION, tools=[kind.tool], stream=True, **{kind.limit_field: 500})
    with httpx_sse.connect_sse(api.http, "POST", kind.path, json=body) as source:
        events = list(source.iter_sse())
    validate = pydantic.TypeAdapter(event_type).validate_json
    assert [validate(event.data).type for event in events] == [event.event for event in events]
    assert events[-1].event in ("response.completed", "message_stop")


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_and_no_reply_off_the_document(api, tmp_path):
    document = api.http.get("/v1/openapi.json").json()
    for body, name in (("ResponsesBody", "max_output_tokens"), ("MessagesBody", "max_tokens")):
        schema = document["components"]["schemas"][body]  # Valid requests must be short ones.
        schema["required"] = sorted({*schema["required"], name})
        schema["properties"][name] = {"type": "integer", "minimum": 1, "maximum": 3}
    (tmp_path / "api.json").write_text(json.dumps(document))
    result = run(
        "schemathesis",
        *("run", "api.json", "--url", api.url, "--header", f"x-api-key: {KEY}"),
        *("--include-path-regex", "responses|messages", "--phases", "fuzzing"),
        *("--checks", "not_a_server_error,response_schema_conformance", "--no-shrink"),
        *("--max-examples", 100, "--seed", 1, "--suppress-health-check", "all"),
        cwd=tmp_path,
        timeout=500,
    )
    assert result.returncode == 0, result.stdout
    assert "Tested: 3" in result.stdout


def interrupt_streams(api, worker_id, moment, interrupt):
    """Stream a turn on each API, and call `interrupt` once both have seen the event `moment`.

    Returns a future for each turn.
    """
    api.pace(worker_id, PACE_S)
    options = {"extra_headers": {"x-kvrelay-prefer": worker_id}}
    seen = {kind: [] for kind in USERS.values()}
    with ThreadPoolExecutor(len(seen)) as threads:
        users = {kind: asking(kind, api) for kind in seen}
        turns = [threads.submit(users[k].turn, True, seen[k].append, **options) for k in seen]
        wait_for(lambda: all(getattr(kind, moment) in seen[kind] for kind in seen), moment, 30)
        interrupt()
    return turns


def test_a_killed_worker_changes_nothing_until_it_is_the_last(cluster):
    """Last in this file, since the workers stay dead."""
    api, kills = cluster.api, [worker.kill for worker in cluster.decodes]
    expected = [asking(kind, api).turn(True) for kind in USERS.values()]

    def kill_in_the_call():
        """A call has no event until it ends. This one starts 3 tokens into the text, and has 90."""
        time.sleep(10 * PACE_S)
        kills[1]()

    for number, moment in enumerate([("in_thought", kills[0]), ("in_text", kill_in_the_call)]):
        turns = interrupt_streams(api, f"decode-{number}", *moment)
        assert [turn.result() for turn in turns] == expected
        assert api.failovers() == 2 * (number + 1)
    turns = interrupt_streams(api, "decode-2", "in_thought", kills[2])
    for kind, turn in zip(USERS.values(), turns, strict=True):
        with pytest.raises(kind.error, match="decode"):
            turn.result()
        assert message_of(kind, api.http.post(kind.path, json=kind.body("Hi")), 503, "api_error")
