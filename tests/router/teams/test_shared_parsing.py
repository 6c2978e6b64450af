"""A team that floods the router with long prompts keeps no other team's from being tokenized."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from kvrelay.common.errors import OverloadedError
from kvrelay.router.api import body_reader
from kvrelay.router.teams.team import Team

SIZE = body_reader.LARGE_BODY_BYTES + 1  # One thread parses the bodies of this size.


class HeldReader:
    """A `BodyReader` that finishes no body until `finish` is called."""

    def __init__(self):
        self.reader, self.parsed = body_reader.BodyReader(), []
        self.tasks, self._gate = [], threading.Event()

    async def send(self, *teams):
        for team in teams:

            async def stream():
                yield b" " * SIZE

            def parse(data, team=team):
                assert self._gate.wait(60)
                self.parsed.append(team)

            request = SimpleNamespace(headers={}, stream=stream, scope={"kvrelay.team": Team(team)})
            self.tasks.append(asyncio.create_task(self.reader.read_and_parse(request, parse)))
            await asyncio.sleep(0)

    async def finish(self):
        """Return what each body raised, or None for a body that was parsed."""
        self._gate.set()
        outcomes = await asyncio.gather(*self.tasks, return_exceptions=True)
        self._gate.clear()
        self.tasks.clear()
        return outcomes


def test_teams_take_turns_at_the_threads():
    async def main():
        await held.send(*["flood"] * 20, "quiet")
        assert await held.finish() == [None] * 21

    held = HeldReader()
    asyncio.run(main())
    assert held.parsed.index("quiet") <= 2


def test_a_team_gets_its_share_of_the_memory_that_another_has_filled(monkeypatch):
    async def main():
        held = HeldReader()
        for _ in range(2):  # The second round shows that the first one left nothing held.
            await held.send(*["flood"] * 9, *["quiet"] * 5)
            refused = [isinstance(each, OverloadedError) for each in await held.finish()]
            assert refused == [*[False] * 8, True, *[False] * 4, True]

    monkeypatch.setattr(body_reader, "MAX_HELD_BYTES", 8 * SIZE)
    asyncio.run(main())


def test_a_cancelled_body_is_not_parsed_and_costs_no_other_body_its_turn():
    async def main():
        await held.send("first", "gone", "last")
        held.tasks[1].cancel()
        with pytest.raises(asyncio.CancelledError):
            await held.tasks[1]
        await held.finish()

    held = HeldReader()
    asyncio.run(main())
    assert held.parsed == ["first", "last"]
