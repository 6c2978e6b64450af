"""A queue in which API requests take turns. A *group* is all the choices of one API request."""

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator
from itertools import chain
from typing import Generic

from kvrelay.engine.scheduler.policy.schedulable import RequestT


class FairQueue(Generic[RequestT]):
    """A queue in which groups take turns, and each group's requests go in order of arrival."""

    def __init__(self) -> None:
        self.groups: OrderedDict[Hashable, deque[RequestT]] = OrderedDict()  # Next group first.
        self._requests: set[RequestT] = set()

    def __len__(self) -> int:
        return len(self._requests)

    def __contains__(self, request: RequestT) -> bool:
        return request in self._requests

    def __iter__(self) -> Iterator[RequestT]:
        return chain.from_iterable(self.groups.values())

    def in_turns(self) -> list[RequestT]:
        """The first request of each group, then the second of each, and so on."""
        numbered = chain.from_iterable(map(enumerate, self.groups.values()))
        return [request for _, request in sorted(numbered, key=lambda pair: pair[0])]

    def append(self, request: RequestT) -> None:
        self.groups.setdefault(request.group, deque()).append(request)
        self._requests.add(request)

    def prepend(self, request: RequestT) -> None:
        self.groups.setdefault(request.group, deque()).appendleft(request)
        self.groups.move_to_end(request.group, last=False)
        self._requests.add(request)

    def remove(self, request: RequestT) -> None:
        self._requests.remove(request)
        self.groups[request.group].remove(request)
        if not self.groups[request.group]:
            del self.groups[request.group]

    def take_turn(self, request: RequestT) -> None:
        """Removes the request, and sends the rest of its group to the back."""
        self.groups.move_to_end(request.group)
        self.remove(request)
