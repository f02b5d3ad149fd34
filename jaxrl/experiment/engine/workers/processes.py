"""Workers as the caller sees them: starting them, calling their envs, and ending them."""

import contextlib
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxrl.envs.host.callers import Caller
from jaxrl.envs.host.faults import blame_env
from jaxrl.experiment.engine.console import say
from jaxrl.experiment.engine.workers import worker

# A process that an env has forked keeps its dead worker's socket open, so the worker is polled too.
_POLL_SECONDS = 0.5


class Worker:
    """A process, with a channel for each of some shares of envs."""

    def __init__(self, shares: int, closing: contextlib.ExitStack) -> None:
        self.channels: list[worker.Channel] = []
        self._process: Any = None
        closing.callback(self._end)
        self._lifeline, end = socket.socketpair()  # It closes if this process dies.
        with contextlib.ExitStack() as passed:
            descriptors = [passed.enter_context(end).fileno()]
            for _ in range(shares):
                (near, far), memory = socket.socketpair(), _shared_file()
                near.settimeout(_POLL_SECONDS)
                self.channels.append(worker.Channel(near, memory))
                descriptors += [passed.enter_context(far).fileno(), memory]
            variables = {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
            variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # An env may use JAX itself.
            # In a session of its own, neither it nor what its envs start hears the user's Ctrl-C.
            self._process = subprocess.Popen(
                [sys.executable, "-P", worker.__file__, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | variables,
                start_new_session=True,
            )

    def send(self, channel: worker.Channel, *request: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` tells of its death.
            channel.send(pickle.dumps(request, pickle.HIGHEST_PROTOCOL))

    def receive(self, channel: worker.Channel) -> Any:
        """Waits for an answer. What an env raised there is raised here."""
        while True:
            try:
                answer, trace, remarks = channel.receive()
            except (TimeoutError, EOFError, ConnectionError) as error:
                if not isinstance(error, TimeoutError) or self._process.poll() is not None:
                    raise blame_env(RuntimeError(self._obituary())) from None
            else:
                for remark in remarks:
                    _repeat(remark)
                if trace is None:
                    return answer
                raise blame_env(_rebuilt(answer, trace)) from _InWorker(trace)

    def dismiss(self) -> None:
        """Has it close its envs and end."""
        while self.channels:
            self.channels.pop().close()

    def _end(self) -> None:
        self.dismiss()
        if self._process is None:
            return
        try:
            self._process.wait(worker.CLOSING_SECONDS)
        except subprocess.TimeoutExpired:
            say(f"A worker was killed, as its envs did not close in {worker.CLOSING_SECONDS} s.")
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._lifeline.close()

    def _obituary(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(worker.CLOSING_SECONDS)
        status = self._process.returncode or 0
        how = f"of {signal.Signals(-status).name}" if status < 0 else f"with exit status {status}"
        return (
            f"a worker that steps envs has died {how}; an env has crashed or exited, or the system "
            "ran out of memory. With workers=0 all envs step in this process"
        )


class _InWorker(Exception):
    """The traceback of an error in a worker."""


def _repeat(remark: Any) -> None:
    """Gives a worker's warning or log record to this process's filters and handlers."""
    if isinstance(remark, tuple):
        warnings.warn_explicit(*remark)
    else:
        logging.getLogger(remark["name"]).handle(logging.makeLogRecord(remark))


def _rebuilt(pickled: bytes, trace: str) -> Exception:
    try:
        error: Exception = pickle.loads(pickled)
    except Exception:  # Its class may take other arguments than it keeps.
        return RuntimeError(f"an env raised {trace.strip().splitlines()[-1]}")
    return error


def _shared_file() -> int:
    """A file with no name, so that it goes with its last process."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("jaxrl")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Share:
    """The envs at some consecutive places, in a worker."""

    def __init__(self, owner: Worker, channel: worker.Channel, places: range) -> None:
        self._owner, self._channel, self.places = owner, channel, places

    def send(self, *request: Any) -> None:
        self._owner.send(self._channel, *request)

    def receive(self) -> Any:
        return self._owner.receive(self._channel)


class StandIn:
    """What a reader asks of an env that is in a worker: that env's facts, or else its twin's."""

    def __init__(self, twin: Any, facts: Mapping[str, Any]) -> None:
        vars(self).update(facts, _twin=twin)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._twin, name)

    def state(self) -> Any:
        return self.latest_state


class SharedCaller(Caller):
    """Calls the first envs itself, while workers call the others, which have stand-ins here."""

    is_shared = True

    def __init__(self, envs: Sequence[Any], shares: Sequence[Share]) -> None:
        super().__init__(envs)
        self._shares, self._own = shares, shares[0].places.start
        self._asked: list[tuple[Share, list[int]]] | None = None

    def announce(self, method: str, arguments: Mapping[int, Any]) -> None:
        self._asked = []
        for share in self._shares:
            if places := [i for i in share.places if i in arguments]:
                share.send("call", method, {i - share.places.start: arguments[i] for i in places})
                self._asked.append((share, places))

    def __call__(self, method: str, arguments: Mapping[int, Any]) -> list[Any]:
        if self._asked is None:
            self.announce(method, arguments)
        asked, self._asked = self._asked or (), None
        results = super().__call__(method, {i: x for i, x in arguments.items() if i < self._own})
        for share, places in asked:
            for i, (result, facts) in zip(places, share.receive(), strict=True):
                results.append(result)
                if facts:
                    vars(self.envs[i]).update(facts)
        return results

    def each(self, function: Callable[[Any], Any]) -> list[Any]:
        found = list(map(function, self.envs[: self._own]))
        for share in self._shares:
            share.send("each", function)
            found += share.receive()
        return found
