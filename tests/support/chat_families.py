"""Small chat templates in the style of each model family, and a router's parser around one."""

import asyncio
import json
from dataclasses import dataclass
from types import SimpleNamespace

import tokenizers
from llguidance import LLMatcher, LLTokenizer

from kvrelay.common.model.source import ModelSource
from kvrelay.router.output.delta import DeltaAccumulator
from kvrelay.router.request.body.bodies import ChatBody
from kvrelay.router.request.grammar.schema_checks import SchemaChecker
from kvrelay.router.request.parser import RequestParser
from kvrelay.router.workers.job import TokenUpdate
from tests.support.marks import quick_only_for

DSML = "\uff5cDSML\uff5c"
PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {"type": "function", "function": {"name": "tide", "parameters": PORT}}
NOW = {"type": "function", "function": {"name": "now"}}
QUESTION = [{"role": "user", "content": "High water?"}]
_CHECKER = SchemaChecker()


@dataclass(frozen=True)
class Family:
    call: str  # How the model calls `tide` for the port PORT.
    call_template: str  # Jinja for the earlier call `c`.
    markers: tuple
    between_calls: str | None = "\n"  # None if the model makes one call.
    thought: str = "<think>\nTHOUGHT\n</think>\n\n"
    answer_opener: str = ""

    def calls(self, *ports):
        return (self.between_calls or "").join(self.call.replace("PORT", port) for port in ports)

    def thinks(self, text):
        return self.thought.replace("THOUGHT", text)

    def template(self, ending=""):
        thought = self.thinks("{{ m.thinking }}").replace("\n", "{{ '\\n' }}")
        return (
            "{{ tools | tojson if tools }}{{ reasoning_effort }}"
            "{% for m in messages %}<|role|>{{ m.role }} {{ m.tool_call_id }}"
            f"{{% if m.thinking %}}{thought}{{% endif %}}{{{{ m.content }}}}"
            "{% for call in m.tool_calls or [] %}{% set c = call.function %}"
            f"{self.call_template}{{% endfor %}}<|eos|>{{% endfor %}}"
            f"{{% if add_generation_prompt %}}<|role|>assistant {ending}{{% endif %}}"
        )


_THINK = ("<think>", "</think>")
_EACH = "{% for key, value in c.arguments.items() %}"
_CALLS, _CALL, _SEP, _END, _END_CALLS = (
    f"<\uff5ctool▁{name}\uff5c>"
    for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)
FAMILIES = {
    "hermes": Family(
        '<tool_call>\n{"name": "tide", "arguments": {"port": "PORT"}}\n</tool_call>',
        "<tool_call>\n{{ c | tojson }}\n</tool_call>",
        ("<tool_call>", "</tool_call>", *_THINK),
    ),
    "qwen3_coder": Family(
        "<tool_call>\n<function=tide>\n<parameter=port>\nPORT\n</parameter>\n</function>\n"
        "</tool_call>",
        "<tool_call><function={{ c.name }}>"
        + _EACH
        + "<parameter={{ key }}>{{ value }}{% endfor %}",
        ("<tool_call>", "</tool_call>", *_THINK),
    ),
    "mistral": Family(
        '[TOOL_CALLS]tide[ARGS]{"port": "PORT"}',
        "[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}",
        ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
        between_calls="",
        thought="[THINK]THOUGHT[/THINK]",
    ),
    "mistral_list": Family(
        '[TOOL_CALLS][{"name": "tide", "arguments": {"port": "PORT"}}]',
        "[TOOL_CALLS][{{ c | tojson }}]",
        ("[TOOL_CALLS]", *_THINK),
        between_calls="",
    ),
    "granite": Family(
        '<|tool_call|>[{"name": "tide", "arguments": {"port": "PORT"}}]',
        "{{ '<|tool_call|> followed by a JSON list' }}",  # The template writes no calls.
        ("<|tool_call|>", *_THINK),
        between_calls="",
    ),
    "llama3_json": Family(
        '{"name": "tide", "parameters": {"port": "PORT"}}',
        '{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }} }',
        _THINK,
        between_calls=None,
    ),
    "deepseek_v3": Family(
        f'{_CALLS}{_CALL}function{_SEP}tide\n```json\n{{"port": "PORT"}}\n```{_END}{_END_CALLS}',
        _CALL + "function" + _SEP + "{{ c.name }}```json{{ c.arguments | tojson }}",
        (_CALLS, _CALL, _SEP, _END, _END_CALLS, *_THINK),
    ),
    "deepseek_v31": Family(
        f'{_CALLS}{_CALL}tide{_SEP}{{"port": "PORT"}}{_END}{_END_CALLS}',
        _CALL + "{{ c.name + '" + _SEP + "' + c.arguments }}",  # It takes arguments only as text.
        (_CALLS, _CALL, _SEP, _END, _END_CALLS, *_THINK),
    ),
    "deepseek_v32": Family(
        f'<{DSML}function_calls>\n<{DSML}invoke name="tide">\n'
        f'<{DSML}parameter name="port" string="true">PORT</{DSML}parameter>\n'
        f"</{DSML}invoke>\n</{DSML}function_calls>",
        f'<{DSML}function_calls><{DSML}invoke name="{{{{ c.name }}}}">{_EACH}'
        "{{ key }}={{ value }}{% endfor %}",
        (DSML, *_THINK),
        thought="<think>THOUGHT</think>",
    ),
    "gemma4": Family(
        '<|tool_call>call:tide{port:<|"|>PORT<|"|>}<tool_call|>',
        "<|tool_call>call:{{ c.name + '{' }}" + _EACH + "{{ key }}:{{ value }}{% endfor %}}",
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
        between_calls="",
        thought="<|channel>thought\nTHOUGHT\n<channel|>",
    ),
    "gpt_oss": Family(
        '<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port": "PORT"}',
        " to=functions.{{ c.name }}<|channel|>commentary<|message|>{{ c.arguments | tojson }}",
        ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"),
        between_calls=None,
        thought="<|channel|>analysis<|message|>THOUGHT<|end|><|start|>assistant",
        answer_opener="<|channel|>final<|message|>",
    ),
}
# As parameters. The slow formats differ from a quick one in little but their markers.
FAMILY_NAMES = quick_only_for(FAMILIES.keys() - {"deepseek_v3", "deepseek_v31"}, FAMILIES)


class ChatModel:
    """A `RequestParser` for a model with one token for each byte, and with `markers` as tokens."""

    def __init__(self, folder, template, markers=(), plain_tokens=(), **parsers):
        """`plain_tokens` are added tokens that are not special."""
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        vocab = {character: at for at, character in enumerate(alphabet)}
        self.tokenizer = tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        tokenizer.add_special_tokens(["<|eos|>", "<|role|>", *markers])
        tokenizer.add_tokens(list(plain_tokens))
        tokenizer.save(str(folder / "tokenizer.json"))
        settings = {"eos_token": "<|eos|>", "chat_template": template}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        source = ModelSource("m", folder, SimpleNamespace(vocab_size=300), 8192)
        self.parser = RequestParser(source, **parsers)
        self._tokens = LLTokenizer(tokenizer.to_str(), eos_token=256)

    def parse(self, **fields):
        body = {"messages": QUESTION, "tools": [TIDE, NOW]} | fields
        return self.parser.parse("id", ChatBody.parse(json.dumps(body).encode()))

    def prompt(self, **fields):
        return self.tokenizer.decode(
            self.parse(**fields).prompts[0].choices[0].job.prompt_ids, False
        )

    def matcher(self, **fields):
        """A matcher for the grammar that a worker would get."""
        parsed = self.parse(**fields)
        parsed.use_fallbacks(asyncio.run(_CHECKER.check(parsed.schemas)))
        matcher = LLMatcher(
            self._tokens, parsed.prompts[0].choices[0].job.params.grammar, log_level=0
        )
        assert not matcher.get_error()
        return matcher

    def allows(self, text, **fields):
        """Whether the grammar allows `text`, a string or token ids, as a whole output."""
        matcher = self.matcher(**fields)
        for token in self.tokenizer.encode(text).ids if isinstance(text, str) else text:
            if not matcher.compute_logit_bias()[token]:
                return False
            assert matcher.consume_token(token)
        return matcher.is_accepting()

    def deltas(self, text, reason="stop", **fields):
        output = self.parse(**fields).prompts[0].choices[0].output
        updates = [TokenUpdate([token]) for token in self.tokenizer.encode(text).ids]
        if reason == "stop":
            updates.append(TokenUpdate([256]))
        updates[-1].finish_reason = reason
        for update in updates:
            yield (delta := output.add(update))
            if delta.finish_reason:
                return

    def reply(self, text, reason="stop", **fields):
        whole = DeltaAccumulator()
        for delta in self.deltas(text, reason, **fields):
            whole.add(delta)
        return whole.whole()

    def says(self, text, reason="stop", **fields):
        """The thoughts, the content and the calls' arguments in the reply `text`."""
        reply = self.reply(text, reason, **fields)
        return reply.reasoning, reply.text, [json.loads(call.arguments) for call in reply.calls]
