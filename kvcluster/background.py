"""The one way that kvcluster repeats work in the background."""

import logging
import threading
from collections.abc import Callable

logger = logging.getLogger(__name__)


class Loop:
    """Calls `step` on a daemon thread until it is closed, whatever `step` raises.

    After each call it rests for `period_s`, or until `wake`. With no period, only `wake` ends
    the rest. A step that returns a number sets the length of that one rest.
    """

    def __init__(
        self,
        name: str,
        step: Callable[[], float | None],
        period_s: float | None = None,
        on_failure: Callable[[Exception], object] | None = None,
        on_end: Callable[[], object] = lambda: None,
    ) -> None:
        """`on_failure` replaces the logging of a step's error. `on_end` follows the last step."""
        self._on_end = on_end
        self._step = step
        self._period_s = period_s
        self._on_failure = on_failure
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"kvcluster-{name}", daemon=True)
        self.is_closed = False

    def start(self, *, at_once: bool = False) -> None:
        """It begins with a rest, unless `at_once`."""
        if at_once:
            self._woken.set()
        self._thread.start()

    def wake(self) -> None:
        """Ends the rest. If a step is running, another follows it."""
        self._woken.set()

    def close(self, *, wait: bool = True) -> None:
        """No step begins after this. With `wait`, it returns once the last one has ended."""
        self.is_closed = True
        self._woken.set()
        if wait and self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        rest_s = None
        while not self.is_closed:
            self._woken.wait(self._period_s if rest_s is None else rest_s)
            self._woken.clear()
            try:
                rest_s = None if self.is_closed else self._step()
            except Exception as error:
                rest_s = None
                if self._on_failure:
                    self._on_failure(error)
                elif not self.is_closed:
                    logger.exception("%s failed, and will try again", self._thread.name)
        self._on_end()
