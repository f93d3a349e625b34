"""Lets threads that want the same kind of round trip share one."""

import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Call(Generic[Item, Result]):
    def __init__(self, item: Item) -> None:
        self.item = item
        self.results: list[Result] = []
        self.error: BaseException | None = None
        # Released when it has been served, or when its thread is to serve the others.
        self.turn = threading.Lock()
        self.turn.acquire()


class Combiner(Generic[Item, Result]):
    """Calls that come while one round is under way all go in the next. A lone call never waits.

    A round starts after each of its calls was made, so no result is older than its call.
    """

    def __init__(self, work: Callable[[Sequence[Item]], Sequence[Result]]) -> None:
        self._work = work
        self._lock = threading.Lock()
        self._waiting: list[_Call[Item, Result]] = []
        self._busy = False

    def __call__(self, item: Item) -> Result:
        """If a round fails, each of its calls raises the error."""
        call: _Call[Item, Result] = _Call(item)
        with self._lock:
            self._waiting.append(call)
            must_wait, self._busy = self._busy, True
        if must_wait:
            call.turn.acquire()
        if not (call.results or call.error):
            self._serve(call)
        if call.error:
            raise call.error
        return call.results[0]

    def _serve(self, own: _Call[Item, Result]) -> None:
        with self._lock:
            calls, self._waiting = self._waiting, []
        try:
            for call, result in zip(calls, self._work([it.item for it in calls]), strict=True):
                call.results.append(result)
        except BaseException as error:
            for call in calls:
                call.error = error
        with self._lock:
            self._busy, following = bool(self._waiting), self._waiting[:1]
        for call in following + calls:
            if call is not own:
                call.turn.release()
