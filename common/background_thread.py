"""A thread that runs tasks in order. Unlike an executor, it never holds up the exit."""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
_Tasks = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


class BackgroundThread:
    """Its user bounds the tasks that wait."""

    def __init__(self, name: str) -> None:
        self._tasks = _Tasks()
        threading.Thread(target=_work, args=[self._tasks], name=name, daemon=True).start()
        weakref.finalize(self, self._tasks.put, None).atexit = False

    def submit(self, task: Callable[[], T]) -> Future[T]:
        result: Future[T] = Future()
        self._tasks.put((task, result))
        return result


def _work(tasks: _Tasks) -> None:
    while item := tasks.get():
        _run(*item)
        del item  # Or the last task would keep its owner alive.


def _run(task: Callable[[], T], result: Future[T]) -> None:
    try:
        result.set_result(task())
    except Exception as error:
        result.set_exception(error)
