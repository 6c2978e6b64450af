"""Recovers the token ids that llama-server leaves out of a stream.

llama-server sends no event for a token that ends within a UTF-8 character. Its next event has the
text of all those tokens, and counts them, but has only the last token's id.
"""

from kvrelay.router.workers.http.expected_model import ExpectedModel

_MAX_TOKEN_BYTES = 64


def recover_tokens(model: ExpectedModel, text: str, last_token: int, count: int) -> list[int]:
    """`count` tokens that spell `text` and end with `last_token`, or as near to that as exists.

    If several lists of tokens qualify, the result may differ from the model's, but its text is the
    same. A text with invalid bytes, which the server has replaced, may have no such list.
    """
    data, tokenizer = text.encode(), model.get_byte_tokenizer()
    last = b"" if tokenizer.is_special_token(last_token) else tokenizer.decode_bytes([last_token])
    ending = [last_token] if data.endswith(last) else []
    if ending:
        data = data.removesuffix(last)
    return _split(data, count - len(ending), model.tokens_by_bytes) + ending


def _split(data: bytes, count: int, tokens_by_bytes: dict[bytes, int]) -> list[int]:
    """Split `data` into tokens, with as near to `count` of them as possible.

    Among equals, the split with the longest first tokens wins, as it usually does in BPE.
    """
    # For each prefix of `data`: a split of the prefix for each possible number of tokens.
    splits: list[dict[int, list[int]]] = [{0: []}, *({} for _ in data)]
    for stop in range(1, len(data) + 1):
        for start in range(max(stop - _MAX_TOKEN_BYTES, 0), stop):
            if (token := tokens_by_bytes.get(data[start:stop])) is not None:
                for length, tokens in splits[start].items():
                    if length < count or length == min(splits[start]):
                        splits[stop][length + 1] = [*tokens, token]
    return min(splits[-1].values(), key=lambda tokens: abs(len(tokens) - count), default=[])
