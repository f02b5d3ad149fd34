"""A worker's own program, and the channel between it and the caller.

It is run by its path and imports nothing of jaxrl's, so it starts in a fraction of a second, and
the user's script is not run again. It passes on what the envs return: the caller reads that.
"""

import contextlib
import functools
import itertools
import logging
import mmap
import os
import pickle
import random
import selectors
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

# How long envs get to close after an error, before their worker is killed.
CLOSING_SECONDS = 10
_LENGTH_BYTES = 8

# What was called, its pickled argument, and the fingerprint of what came back.
Call = tuple[str, bytes, int]
# The log records and the warnings that go to the caller with the next answer.
_REMARKS: list[Any] = []


class Opened(NamedTuple):
    """What a worker has noticed in making its envs, and repeating their calls."""

    making_changes: bool
    repeats: bool
    facts: list[Any]


class WouldWrite(BaseException):
    """Stops an env from writing what its first copy has written. No `except Exception` hides it."""


class Channel:
    """One end of a line on which requests and answers take turns.

    A message lies in memory that both ends share. Only its length goes through the socket, which
    wakes the other end, and which closes when that dies.
    """

    def __init__(self, line: socket.socket, memory: int) -> None:
        self.line, self._file = line, memory
        self._memory: Any = b""

    def send(self, message: bytes) -> None:
        self._make_room(len(message))
        self._memory[: len(message)] = message
        self.line.sendall(len(message).to_bytes(_LENGTH_BYTES))

    def receive(self) -> Any:
        if not (header := self.line.recv(_LENGTH_BYTES)):
            raise EOFError
        self._make_room(length := int.from_bytes(header))
        return pickle.loads(memoryview(self._memory)[:length])

    def close(self) -> None:
        self.line.close()
        os.close(self._file)
        self._memory = b""

    def _make_room(self, length: int) -> None:
        if length > len(self._memory):
            if length > os.fstat(self._file).st_size:
                os.ftruncate(self._file, 2 * length)
            self._memory = mmap.mmap(self._file, 0)


def call(env: Any, method: str, argument: Any) -> Any:
    """Takes a "step" with an action, or makes a "reset" with a seed."""
    return env.step(argument) if method == "step" else env.reset(seed=argument)


def fingerprint(value: Any) -> int:
    """A checksum of the numbers in observations, rewards and flags."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, tuple | list):
        return zlib.crc32(repr(list(map(fingerprint, value))).encode())
    array = np.asarray(value)
    return zlib.crc32(array.tobytes()) if array.dtype.kind in "biuf" else 0


def library_code(classes: Sequence[type]) -> dict[str, str]:
    """The functions and constants of some classes and their modules, which a script may patch."""
    found, owners = {}, set[Any](classes) | {sys.modules[kind.__module__] for kind in classes}
    for owner in owners:
        for name, value in vars(owner).items():
            if code := getattr(value, "__code__", None) if callable(value) else None:
                found[f"{owner.__name__}.{name}"] = str(getattr(code, "co_filename", ""))
            elif name.isupper() and isinstance(value, int | float | str | np.ndarray):
                found[f"{owner.__name__}.{name}"] = str(np.asarray(value).tolist())
    return found


def _global_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


@contextlib.contextmanager
def _without_writing() -> Iterator[None]:
    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and is_on and not isinstance(path := arguments[0], int):
            flags = arguments[2]
            writes, is_temporary = flags & (os.O_WRONLY | os.O_RDWR), flags & os.O_EXCL
            if writes and not is_temporary and not os.fsdecode(path).startswith("/dev/"):
                raise WouldWrite(os.fsdecode(path))

    is_on = True
    sys.addaudithook(refuse)
    try:
        yield
    finally:
        is_on = False


class _Share:
    """This worker's envs of one member, or of evaluation."""

    def __init__(self, closing: contextlib.ExitStack) -> None:
        self._envs: list[Any] = []
        self._closing, self._spaces = (
            closing.enter_context(contextlib.ExitStack()),
            dict[int, Any](),
        )

    def open(self, make: Any, calls: Sequence[Sequence[Call]], needs: Mapping[str, Any]) -> Any:
        """Makes an env for each list of calls, and repeats those. Returns an `Opened`'s fields."""
        self._needs, before = needs, cloudpickle.dumps(make)
        for _ in calls:
            self._envs.append(env := make())
            self._closing.callback(getattr(env, "close", lambda: None))
        self._make, self._made, generators = make, cloudpickle.dumps(make), _global_generators()
        repeats = [
            fingerprint(call(env, method, pickle.loads(argument))[:-1]) == expected
            for env, own in zip(self._envs, calls, strict=True)
            for method, argument, expected in own
        ]
        facts = [self._facts(i, is_reset=True) if own else {} for i, own in enumerate(calls)]
        return before != self._made, all(repeats) and generators == _global_generators(), facts

    def library_code(self, classes: Sequence[type]) -> dict[str, str]:
        return library_code(classes)

    def close(self) -> None:
        self._closing.close()

    def has_changed_variables(self) -> bool:
        """Whether the envs have changed what the caller's process has its own copy of."""
        try:
            return bool(cloudpickle.dumps(self._make) != self._made)
        except Exception:  # It could be pickled before.
            return True

    def each(self, function: Callable[[Any], Any]) -> list[Any]:
        return list(map(function, self._envs))

    def call(self, method: str, arguments: Mapping[int, Any]) -> list[tuple[Any, Any]]:
        """For each env, its result, and the attributes that the caller's reader will ask for."""
        return [
            (self._result(self._envs[i], method, argument), self._facts(i, method == "reset"))
            for i, argument in arguments.items()
        ]

    def _result(self, env: Any, method: str, argument: Any) -> Any:
        result, needs = call(env, method, argument), self._needs
        if not (isinstance(result, tuple) and result and isinstance(result[-1], Mapping)):
            return result  # The reader says what is wrong with it.
        *values, info = result
        if needs["is_team"]:
            return *values, {agent: self._wanted(own, True) for agent, own in info.items()}
        terminated, truncated = values[2:] if len(values) == 4 else (False, False)
        info = self._wanted(info, bool(terminated or truncated))
        if needs["ask_for_mask"] and needs["mask"] not in info and not terminated:
            info[needs["mask"]] = needs["ask_for_mask"](env)
        return *values, info

    def _wanted(self, info: Any, keeps_names: bool) -> Any:
        """The entries that are read. Others may be large, or impossible to pickle."""
        if not isinstance(info, Mapping):
            return None
        wanted = {key: info[key] for key in self._needs["keys"] if key in info}
        return dict.fromkeys(info) | wanted if keeps_names else wanted

    def _facts(self, i: int, is_reset: bool) -> dict[str, Any] | None:
        env = self._envs[i]
        if self._needs["is_team"]:
            state = env.state() if self._needs["reads_state"] else None
            return {"agents": list(env.agents), "latest_state": state}
        if not is_reset:
            return None
        spaces, known = (env.observation_space, env.action_space), self._spaces.get(i, (None, None))
        if spaces[0] is known[0] and spaces[1] is known[1]:
            return None
        self._spaces[i] = spaces
        return {"observation_space": spaces[0], "action_space": spaces[1]}


def _answer(channel: Channel, function: Callable[..., Any], *arguments: Any) -> None:
    """Sends a result and None, or else a pickled error and its traceback; and the remarks."""
    try:
        message = cloudpickle.dumps((function(*arguments), None, _REMARKS))
    except Exception as error:
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = cloudpickle.dumps(error)
        message = pickle.dumps((pickled, traceback.format_exc(), _REMARKS))
    _REMARKS.clear()
    channel.send(message)


class _Forwarder(logging.Handler):
    """Keeps each record's plain parts."""

    def emit(self, record: logging.LogRecord) -> None:
        plain = {k: x for k, x in vars(record).items() if isinstance(x, str | int | float)}
        _REMARKS.append(plain | {"msg": self.format(record), "exc_text": None, "stack_info": None})


def _forward_remarks(levels: Mapping[str, int]) -> None:
    def keep(message: Any, category: type, file: str, line: int, *_: Any) -> None:
        known = next(x for x in category.__mro__ if x.__module__ == "builtins")
        _REMARKS.append((str(message), known, file, line))

    warnings.showwarning = keep  # type: ignore[assignment]
    logging.root.addHandler(_Forwarder())
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)


def _serve(channels: list[Channel]) -> None:
    with contextlib.ExitStack() as closing, contextlib.suppress(EOFError, ConnectionError):
        makers, waiting = list[Any](), selectors.DefaultSelector()

        def open_share(share: _Share, recipe: bytes | None, may_write: bool, *others: Any) -> Any:
            """Returns a file's name, if the envs would have written to it."""
            if recipe:  # Only the first has it.
                import gymnasium

                make, registered, levels = pickle.loads(recipe)
                _forward_remarks(levels)
                gymnasium.registry.update(registered)
                makers.append(make)
            try:
                with contextlib.nullcontext() if may_write else _without_writing():
                    return share.open(makers[0], *others)
            except WouldWrite as stopped:
                return str(stopped)
            finally:
                _REMARKS.clear()  # The caller's own envs have made them.

        for channel in channels:
            _answer(channel, open_share, share := _Share(closing), *channel.receive())
            waiting.register(channel.line, selectors.EVENT_READ, (channel, share))
        for ready, _ in itertools.chain.from_iterable(iter(waiting.select, None)):
            channel, share = ready.data
            name, *arguments = channel.receive()
            _answer(channel, getattr(share, name), *arguments)


def _outlive_no_caller(lifeline: int) -> None:
    """If the caller is killed while an env hangs, nothing else would end this process."""
    os.read(lifeline, 1)
    time.sleep(CLOSING_SECONDS)
    os.killpg(0, signal.SIGKILL)


def _main(lifeline: int, *descriptors: int) -> None:
    # A scheduler signals every process of a job, and the caller needs this one until it has saved.
    # Unlike SIG_IGN, a handler does not pass to the programs that an env starts; but to its forks.
    for number in (signal.SIGINT, signal.SIGTERM):
        usual = signal.signal(number, lambda *_: None)
        os.register_at_fork(after_in_child=functools.partial(signal.signal, number, usual))
    for descriptor in (lifeline, *descriptors):
        os.set_inheritable(descriptor, False)
    threading.Thread(target=_outlive_no_caller, args=[lifeline], daemon=True).start()
    pairs = zip(descriptors[::2], descriptors[1::2], strict=True)
    _serve([Channel(socket.socket(fileno=line), memory) for line, memory in pairs])


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
