"""A real model that answers a chat from a script, for tests that cannot steer it by logit_bias.

The model is a one-layer Llama whose attention and MLP add nothing, so each token decides the next.
Its chat template ends the prompt with a letter, which starts the last reply whose cues are all in
the conversation. A reply therefore proves that its cues reached the template.
"""

import json
import string

import tokenizers
import torch
import transformers

from tests.support.models import EOS, VOCAB_SIZE, Model, byte_tokenizer, tiny_config

# Like the stricter published templates, this one refuses a system message after the first.
_TEMPLATE = r"""
{%- set conversation -%}
{%- if tools %}<|start|>tools{{ "\n" }}{{ tools | tojson }}<|end|>{% endif %}
{%- for m in messages %}
{%- if m.role == "system" and not loop.first %}{{ raise_exception("late system") }}{% endif %}
{{- "<|start|>" + m.role + "\n" }}
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content }}
{%- for call in m.tool_calls or [] %}
{{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson }}{{ "}\n</tool_call>" }}
{%- endfor %}<|end|>
{%- endfor %}
{%- endset %}
{{- conversation }}
{%- if add_generation_prompt %}
{%- set chosen = namespace(letter="?") %}
{%- for letter, cues in CUES %}
{%- if not cues | reject("in", conversation) | list %}{% set chosen.letter = letter %}{% endif %}
{%- endfor %}
{{- "<|start|>assistant\n" + chosen.letter }}
{%- endif %}"""


def call(name, **arguments):
    """A tool call, as the model writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def cued_model(folder, script, context_length=4096):
    """`script` is a list of (cues, reply). Without a reply to give, the model stops at once."""
    definition = json.loads(byte_tokenizer().to_str())
    vocab = definition["model"]["vocab"]
    vocab |= {token["content"]: token["id"] for token in definition["added_tokens"]}
    assert len(vocab) == VOCAB_SIZE
    as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    next_token, cues_by_letter = {}, []
    for letter, (cues, reply) in zip(string.ascii_uppercase, script, strict=False):
        cues_by_letter.append([letter, cues])
        previous = vocab[letter]
        for piece in _new_pieces(as_bytes.pre_tokenize_str(reply)[0][0], vocab):
            next_token[previous] = previous = vocab.setdefault(piece, len(vocab))
    _save_weights(folder, next_token, len(vocab), context_length)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    template = _TEMPLATE.replace("CUES", json.dumps(cues_by_letter))
    settings = {"eos_token": "<|end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Model(folder)


def _new_pieces(text, vocab):
    """Cut `text` into short pieces that are not tokens yet, since a token has one successor."""
    pieces, piece = [], ""
    for character in text:
        piece += character
        if len(piece) > 3 and piece not in vocab and piece not in pieces:
            pieces, piece = [*pieces, piece], ""
    while piece and (piece in vocab or piece in pieces):
        piece = pieces.pop() + piece
    return [*pieces, piece] if piece else pieces


def _save_weights(folder, next_token, vocab_size, context_length):
    width = (len(next_token) // 16 + 1) * 16  # One dimension for each link, and one for the rest.
    shape = {"vocab_size": vocab_size, "hidden_size": width, "intermediate_size": 16}
    shape |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    shape |= {"max_position_embeddings": context_length}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**tiny_config("llama", shape)))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_("norm" in name)
        embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
        embedding[:, -1], head[EOS, -1] = 1, 50
        for dimension, (token, successor) in enumerate(next_token.items()):
            embedding[token, -1], embedding[token, dimension] = 0, 1
            head[successor, dimension] = 50
    model.save_pretrained(folder)
