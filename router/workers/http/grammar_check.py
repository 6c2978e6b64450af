"""Checks that a server has kept to a job's grammar, since a server may silently leave it off.

For example, vLLM with --reasoning-parser applies no grammar until it sees the end of the thoughts.
"""

import json
import re

from llguidance import LLMatcher

from kvrelay.router.workers.http.expected_model import ExpectedModel
from kvrelay.router.workers.job import JobParams

# The limit on blanks in a row within JSON, which only llguidance applies.
_LIMIT_ON_BLANKS = re.compile(r'("whitespace_pattern": "\[[^]]*\])\{1,\d+\}')


def follows_grammar(model: ExpectedModel, params: JobParams, output_ids: list[int]) -> bool:
    """Whether an output that a stop token has ended is whole. Call this in a thread."""
    tokenizer, (*tokens, last) = model.get_byte_tokenizer(), output_ids
    if last not in model.eos_token_ids and last in params.stop_token_ids:
        return True  # The client's own stop token may end the output anywhere.
    if last not in model.eos_token_ids and not tokenizer.is_special_token(last):
        tokens.append(last)
    if params.plain_constraint and params.plain_constraint.kind == "json":
        # Each engine has its own order of properties and its own escapes, so any JSON passes.
        try:
            json.loads(tokenizer.decode_bytes(tokens), strict=False, parse_int=str)
        except (ValueError, RecursionError):
            return False
        return True
    matcher = LLMatcher(tokenizer, _LIMIT_ON_BLANKS.sub(r"\1+", params.grammar), log_level=0)
    return matcher.consume_tokens(tokens) and matcher.is_accepting()
