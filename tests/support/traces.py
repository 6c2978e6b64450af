"""Made-up Mooncake traces."""

import json
import random
from itertools import count


def chat_trace(num_chats, turns):
    """Chats that share their first block, and grow by two blocks with each turn."""
    dice, ids, rows = random.Random(0), count(1), []
    chats = [[0] for _ in range(num_chats)]
    for _ in range(turns):
        for chat in dice.sample(chats, num_chats):
            chat += [next(ids), next(ids)]
            lengths = {"input_length": 512 * len(chat), "output_length": dice.randrange(200)}
            rows.append({"timestamp": len(rows) // 2 * 1000, **lengths, "hash_ids": [*chat]})
    return rows


def lines_of(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
