"""An event loop on a thread of its own, which is all that the blocking API adds to the asyncio one."""

import asyncio
import concurrent.futures
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Final, TypeVar

from liftmq.client.errors import UsageError

T = TypeVar("T")

_MAX_WORKERS: Final = 32


class _DaemonExecutor(concurrent.futures.Executor):
    """The standard pool takes no work once the main thread has returned, though other threads live on."""

    def __init__(self) -> None:
        self._jobs: deque[tuple[concurrent.futures.Future[Any], Callable[[], object]]] = deque()
        self._workers = 0
        self._lock = threading.Lock()

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        with self._lock:
            if self._workers < _MAX_WORKERS:
                threading.Thread(target=self._work, name="liftmq-worker", daemon=True).start()
                self._workers += 1
            self._jobs.append((future, functools.partial(fn, *args, **kwargs)))
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._workers -= 1
                    return
                future, job = self._jobs.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)


class _Loop(asyncio.SelectorEventLoop):
    """Uses `_DaemonExecutor` by default. `set_default_executor` would accept only the standard pool."""

    def __init__(self) -> None:
        super().__init__()
        self._daemons = _DaemonExecutor()

    def run_in_executor(self, executor: Any, func: Callable[..., T], *args: Any) -> asyncio.Future[T]:  # type: ignore[override]
        return super().run_in_executor(executor or self._daemons, func, *args)


class Runner:
    """Owns an event loop and its thread. Any thread may call it.

    It does not survive a fork: check `inherited`, and make a new one.
    """

    def __init__(self, name: str = "liftmq") -> None:
        self.loop: asyncio.AbstractEventLoop = _Loop()
        self._pid = os.getpid()
        self._calls: deque[tuple[Callable[[Any], object], object]] = deque()
        self._awake = False
        self._stopping = threading.Lock()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    @property
    def inherited(self) -> bool:
        return self._pid != os.getpid()

    @property
    def is_current(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the loop and wait for its result."""
        if self.is_current:
            work.close()
            raise UsageError("a future's callback runs on the client's own thread, so it cannot wait for it")
        future = self.spawn(work)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise UsageError("the client was closed during the call") from None
        finally:
            future.cancel()  # Stops the work after a KeyboardInterrupt.

    def spawn(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        if self.inherited:
            work.close()
            raise UsageError("the client belongs to the process that this one was forked from")
        with self._stopping:
            if self._stopped:
                work.close()
                raise UsageError("the client is closed")
            return asyncio.run_coroutine_threadsafe(work, self.loop)

    def soon(self, function: Callable[[T], object], argument: T) -> None:
        """Have the loop make a call that does not raise. Calls keep their order and share wake-ups."""
        with self._stopping:
            if self._stopped:
                raise UsageError("the client is closed")
            self._calls.append((function, argument))
            if not self._awake:
                self._awake = True
                self.loop.call_soon_threadsafe(self._make_calls)

    def stop(self) -> None:
        """Cancel what is still running, and end the thread."""
        with self._stopping:
            if not self._stopped:
                self._stopped = True
                self.loop.call_soon_threadsafe(self.loop.stop)
        if not self.is_current:
            self._thread.join()

    def _make_calls(self) -> None:
        with self._stopping:
            calls, self._calls = self._calls, deque()
            self._awake = False
        for function, argument in calls:
            function(argument)

    def _run(self) -> None:
        self.loop.run_forever()
        self.loop.run_until_complete(self._cancel_tasks())
        self.loop.close()

    async def _cancel_tasks(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
