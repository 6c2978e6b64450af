"""Decides how the replies to a chat request are split into thoughts, text and tool calls."""

from collections.abc import Callable, Sequence

from kvrelay.router.output.reasoning_formats.base import Phase, Reasoning, ReasoningFormat
from kvrelay.router.output.tool_parser import CallOptions, ToolCallParser
from kvrelay.router.request.body.bodies import ChatBody
from kvrelay.router.request.grammar.builder import constrained_functions, constrains_answer
from kvrelay.router.request.prompt.template_probe import TemplateTraits
from kvrelay.router.request.prompt.tokenizer import Tokenizer

_PROMPT_END_TOKENS = 48  # Enough for the longest opener and some newlines, at one byte per token.


class ChatOutputPlanner:
    """Sets up the parsers of each chat request, for one model."""

    def __init__(self, tokenizer: Tokenizer, traits: TemplateTraits) -> None:
        self._tokenizer = tokenizer
        self._traits = traits
        thought_markers = traits.reasoning_format.markers if traits.reasoning_format else ()
        # By whether a reply is parsed for thoughts, and whether it is parsed for calls.
        self._decoders = {
            (False, False): tokenizer.decode,
            (True, False): tokenizer.decoder_showing(thought_markers),
            (False, True): tokenizer.decoder_showing(traits.tool_format.markers),
            (True, True): tokenizer.decoder_showing(thought_markers + traits.tool_format.markers),
        }

    def decoder(self, *, has_thoughts: bool, has_calls: bool) -> Callable[[list[int]], str]:
        """A decoder that leaves out the special tokens, except those that the parsers need."""
        return self._decoders[has_thoughts, has_calls]

    def reasoning(self, body: ChatBody, prompt_ids: Sequence[int]) -> Reasoning | None:
        """The settings for parsing thoughts, or None if all of the replies' text is the answer."""
        if not (form := self._traits.reasoning_format):
            return None
        phase = self._first_phase(form, body, prompt_ids)
        if phase is Phase.ANSWER and not form.answer_opener:
            return None
        has_grammar = body.must_call or constrains_answer(body)
        if phase is Phase.UNDECIDED and has_grammar and not self._traits.is_known_to_think:
            return None
        return Reasoning(form, phase, answer_is_verbatim=body.has_constraint)

    def tool_parser(self, body: ChatBody) -> ToolCallParser | None:
        """A new parser for one choice, if the request allows calls."""
        if not (functions := body.callable_functions.values()):
            return None
        options = CallOptions(
            {function.name: function.parameters or {} for function in functions},
            parallel=body.parallel_tool_calls is not False,
            is_constrained=bool(constrained_functions(body)),
            is_forced=body.must_call,
        )
        return ToolCallParser(self._traits.tool_format, options)

    def _first_phase(
        self, form: ReasoningFormat, body: ChatBody, prompt_ids: Sequence[int]
    ) -> Phase:
        """The phase at the reply's first token. A tag in an earlier message does not count."""
        if body.continue_final_message and (begun := body.messages[-1].content.strip()):
            is_open = begun.startswith(form.opener) and form.closer not in begun
            return Phase.THOUGHTS if is_open else Phase.ANSWER
        ending = self._tokenizer.decode_all(prompt_ids[-_PROMPT_END_TOKENS:]).rstrip()
        if ending.endswith(form.opener):
            return Phase.THOUGHTS
        is_closed = ending.endswith(form.answer_opener or form.closer)
        return Phase.ANSWER if is_closed else Phase.UNDECIDED
