import gzip
import json
import random

import pytest

from kvrelay.common.errors import ConfigError
from kvrelay.drills.load.replay import scale_down
from kvrelay.drills.load.traces import TraceRequest, read_trace
from tests.support.traces import chat_trace, lines_of

ROWS = chat_trace(num_chats=6, turns=3)
TEXT = lines_of(ROWS)


def read(tmp_path, data):
    (path := tmp_path / "trace.jsonl").write_bytes(
        data if isinstance(data, bytes) else data.encode()
    )
    return read_trace(path)


@pytest.mark.parametrize(
    "data",
    [
        "\ufeff" + TEXT,
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        "\n" + TEXT.replace("\n", "\n \n").rstrip(),
        TEXT.encode("utf-16"),
        gzip.compress(("\ufeff" + TEXT.replace("\n", "\r\n")).encode()),
        lines_of([{"note": "a\u2028é", **row} for row in ROWS]).encode("cp1252", "replace"),
        lines_of(random.Random(0).sample(ROWS, len(ROWS))),
        lines_of([{**row, "timestamp": row["timestamp"] + 1.7e12} for row in ROWS]),
        lines_of([{**row, "hash_ids": [2**64 + n for n in row["hash_ids"]]} for row in ROWS]),
    ],
    ids=["bom", "crlf", "cr", "blank", "utf-16", "gzip", "extra", "unsorted", "epoch", "wide-ids"],
)
def test_a_trace_as_people_save_it_reads_the_same(tmp_path, data):
    assert len({row["timestamp"] for row in ROWS}) < len(ROWS), "no ties, to test their order"
    assert read(tmp_path, data) == read(tmp_path, TEXT)


def broken(**changes):
    return json.dumps({**ROWS[0], **changes})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (broken()[:-9], "it is not JSON"),
        ("[1]", "not a JSON object"),
        ('{"timestamp": 1}', "it has no input_length"),
        (broken(timestamp="noon"), 'timestamp must be a number of milliseconds, not "noon"'),
        (broken(timestamp=float("nan")), "timestamp must be"),
        (broken(output_length=-1), "output_length must be a whole number from 0"),
        (broken(input_length=True), "input_length must be"),
        (broken(hash_ids=[]), "hash_ids must be a list"),
        (broken(input_length=600, hash_ids=[1, None]), "each hash id must be a whole number"),
        (broken(input_length=32, hash_ids=[1, 2]), "2 hash_ids, but 32 tokens make 1 blocks"),
    ],
)
def test_a_broken_line_is_named_by_its_number(tmp_path, line, message):
    with pytest.raises(ConfigError, match=f"trace.jsonl, line 3: .*{message}"):
        read(tmp_path, f"{broken()}\r\n\r\n{line}\r\n{TEXT}")


def test_a_file_that_is_empty_cut_or_missing_says_so(tmp_path):
    with pytest.raises(ConfigError, match="holds no requests"):
        read(tmp_path, "\n")
    with pytest.raises(ConfigError, match=r"cannot read .*ended before"):
        read(tmp_path, gzip.compress(TEXT.encode())[:-20])
    with pytest.raises(ConfigError, match="No such file"):
        read_trace(tmp_path / "nothing")


AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2024-03-01 09:00:00.1000000,900,12
2024-03-01 09:00:00.1000000,900,12
2024-03-01 09:01:02,512,0
"""


@pytest.mark.parametrize(
    "data",
    [
        AZURE,
        ("\ufeff" + AZURE.replace("\n", "\r\n") + ",,\r\n").encode("utf-16"),
        gzip.compress(AZURE.replace(",", ";").encode()),
        "".join('x,"' + line.replace(",", '", "') + '"\n' for line in AZURE.splitlines()),
        AZURE.replace("09:01:02", "10:01:02+01:00"),
        AZURE.replace("2024-03-01 09:01", AZURE.split("\n")[0] + "\n2024-03-01 09:01"),
    ],
    ids=["plain", "excel", "semicolons", "quoted", "time-zone", "joined"],
)
def test_azures_csv_gives_prompts_that_share_nothing(tmp_path, data):
    assert read(tmp_path, data) == [
        TraceRequest(0, 900, 12, [0, 1]),
        TraceRequest(0, 900, 12, [2, 3]),
        TraceRequest(pytest.approx(61.9), 512, 0, [4]),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AZURE + "noon,1,1", "line 5: TIMESTAMP must be like"),
        (AZURE + "2024-03-01,-1,1", "line 5: ContextTokens must be a whole number"),
        (AZURE + "2024-03-01,1,nan", "line 5: GeneratedTokens must be a whole number"),
        (AZURE + "2024-03-01,4.000,1", "line 5: ContextTokens must be a whole number"),
        (AZURE + "2024-03-01,1", "line 5: it has 2 columns"),
        ("time,in,out\n1,2,3", "line 1: it is neither a JSON object nor the CSV header"),
    ],
)
def test_a_broken_csv_row_is_named_by_its_number(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, text)


def test_a_bailian_trace_has_seconds_and_shares_only_whole_prefixes(tmp_path):
    def turn(timestamp, hash_ids):
        lengths = {"input_length": 16 * len(hash_ids) - 3, "output_length": 7}
        chat = {"chat_id": timestamp, "parent_chat_id": -1, "turn": 1, "type": "text"}
        return {**chat, "timestamp": timestamp, **lengths, "hash_ids": hash_ids}

    # The last prompt has the first one's second block, but after other tokens.
    rows = [turn(1, [*range(64)]), turn(2.5, [*range(70)]), turn(4, [99, *range(1, 64)])]
    assert read(tmp_path, lines_of(rows)) == [
        TraceRequest(0, 1021, 7, [0, 1]),
        TraceRequest(1.5, 1117, 7, [0, 1, 2]),
        TraceRequest(3, 1021, 7, [3, 4]),
    ]


def test_scaled_prompts_share_what_their_blocks_share():
    one, max_tokens = scale_down(TraceRequest(0, 1500, 320, [0, 1, 2]), 16, seed=1)
    other, least = scale_down(TraceRequest(0, 1536, 0, [0, 1, 3]), 16, seed=1)
    assert (len(one), len(other), max_tokens, least) == (47, 48, 10, 1)
    assert (one[:32] == other[:32], one[32:] == other[32:47]) == (True, False)
