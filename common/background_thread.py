"""A daemon thread that runs tasks in order."""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
_Tasks = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


class BackgroundThread:
    """Runs tasks one at a time on a daemon thread, which ends when this object is collected.

    Unlike a `ThreadPoolExecutor`, it does not delay the program's exit when a task is stuck. Its
    queue has no limit, so the caller must bound the number of waiting tasks.
    """

    def __init__(self, name: str) -> None:
        self._tasks = _Tasks()
        threading.Thread(target=_run_tasks, args=[self._tasks], name=name, daemon=True).start()
        weakref.finalize(self, self._tasks.put, None).atexit = False

    def submit(self, task: Callable[[], T]) -> Future[T]:
        result: Future[T] = Future()
        self._tasks.put((task, result))
        return result


def _run_tasks(tasks: _Tasks) -> None:
    while item := tasks.get():
        _run_task(*item)
        del item  # Otherwise the finished task would keep the objects that it refers to alive.


def _run_task(task: Callable[[], T], result: Future[T]) -> None:
    try:
        result.set_result(task())
    except Exception as error:
        result.set_exception(error)
