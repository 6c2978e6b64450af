"""The expected values are the output of SGLang 1.0.1's hasher."""

from itertools import pairwise

import pytest

from kvrelay.cache.hashing import block_hash, page_digests, root_digest


@pytest.mark.parametrize(
    ("key", "page_size", "salt", "expected"),
    [
        (range(1, 13), 4, None, [-3488128144981237669, 5674439469042975057, -1307369107475853156]),
        (range(1, 7), 4, None, [-3488128144981237669, -3695097030597344193]),
        (
            [0, 151643, 2**32 - 1],
            1,
            None,
            [-2360060374177730597, 2477539333992580585, 4789535511699002744],
        ),
        (range(1, 9), 4, "tenant-a", [3718046898735569995, 3308615664605479373]),
        (range(1, 5), 4, "租户-é", [3037944926777075608]),
        (range(1, 5), 4, "", [-3488128144981237669]),
        (pairwise(range(1, 10)), 4, None, [-638950109823820341, -4369944537645631836]),
        ([1, 2, 3, 2**32, 5, 6, 7, 8], 4, None, [8707533175884710007, -5241833045403646093]),
    ],
    ids=["chain", "short", "extremes", "salt", "unicode salt", "empty salt", "bigram", "wide id"],
)
def test_hashes_equal_sglangs(key, page_size, salt, expected):
    digests = page_digests(list(key), page_size, root_digest(salt))
    assert [block_hash(digest) for digest in digests] == expected
