"""The oracle of HiSparse on dense models: transformers, with a mask built the slow, plain way."""

import torch
import transformers


def selected_pages(queries, keys, top, size):
    """For the query heads of one KV head, at the position of the last key."""
    count, newest = -(-len(keys) // size), min(top // 2, 4)
    if count <= top:
        return range(count)
    pages = keys[: (count - newest) * size].view(-1, size, keys.shape[1])
    products = [queries[:, None] * bound for bound in (pages.amin(1), pages.amax(1))]
    bounds = torch.maximum(*products).sum(-1) / keys.shape[1] ** 0.5
    scores = bounds.softmax(-1).sum(0).tolist()
    best = sorted(range(1, len(pages)), key=lambda page: -scores[page])[: top - newest - 1]
    return [0, *best, *range(count - newest, count)]


def quest_logits(model, prompt, output, top_k, size=16):
    """The prompt's last token and all after it attend to their selections only."""

    def attend(module, queries, keys, values, mask, scaling, **_):
        length, group = queries.shape[2], queries.shape[1] // keys.shape[1]
        visible = torch.ones(queries.shape[1], length, length, dtype=torch.bool).tril()
        for head, own_keys in enumerate(keys[0]):
            heads = slice(head * group, (head + 1) * group)
            for row in range(len(prompt) - 1, length):
                own = queries[0, heads, row]
                pages = torch.tensor(selected_pages(own, own_keys[: row + 1], top_k // size, size))
                visible[heads, row] &= torch.isin(torch.arange(length) // size, pages)
        out = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, visible[None], scale=scaling, enable_gqa=True
        )
        return out.transpose(1, 2), None

    transformers.AttentionInterface.register("quest", attend)
    model.oracle.set_attn_implementation("quest")
    try:
        return model.logits(prompt, output)
    finally:
        model.oracle.set_attn_implementation("sdpa")
