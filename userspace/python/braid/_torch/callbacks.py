"""Gives each future's callback its place in the order: the moment at which it was attached.

torch runs a callback at once if its future is complete, and otherwise when it completes, which differs between ranks.
So the collectives of callbacks are numbered apart from the program's, in the order of attaching. A callback on an
unfinished future of braid's gets a thread of its own, on which it can wait for those before it.

torch tells a backend nothing of callbacks, and may hand the program a new object for the future that a work made. That
is why this module wraps torch's own functions. Other futures behave as ever, but their callbacks are given a name for
the ranks to compare.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future

from braid import _native
from braid._torch.origin import IN_STREAM, Callback, Source, attachments, call_as, sources, this_thread
from braid._torch.work import Pending

_THREAD_NAME = "braid-callback"
_add_done_callback = torch._C.Future.add_done_callback
# The callbacks that were put off and have not ended, each as a work.
_unfinished: dict[int, Pending] = {}
os.register_at_fork(after_in_child=_unfinished.clear)


def _watch() -> None:
    _wrap(dist.Work, "get_future", _get_future)
    _wrap(torch._C, "_collect_all", _collect_all)
    _wrap(torch._C.Future, "then", _attach)
    _wrap(torch._C.Future, "add_done_callback", _attach)


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *arguments, **keywords: wrapper(original, *arguments, **keywords)))


def _get_future(original: Callable[..., Future[Any]], work: dist.Work) -> Future[Any]:
    this_thread.source = None
    future = original(work)
    if source := this_thread.source:
        sources[future] = source
    return future


def _collect_all(original: Callable[..., Future[Any]], futures: list[Future[Any]]) -> Future[Any]:
    future = original(futures)
    parts = [source for each in futures if (source := sources.get(each))]
    if parts and len(parts) == len(futures):
        homes, calls, moments, devices, followers = zip(*parts, strict=True)
        home = homes[0] if len(set(homes)) == 1 else None
        sources[future] = Source(home, max(calls), max(moments), frozenset().union(*devices), sum(followers, ()))
    return future


def _attach(attach: Callable[..., Any], future: Future[Any], function: Callable[..., Any]) -> Any:
    """`attach` is torch's `then` or `add_done_callback`."""
    if not callable(function):
        return attach(future, function)
    source, outer = sources.get(future), this_thread.callback
    thread = outer.thread if outer else threading.current_thread().name
    if source == IN_STREAM:
        child = attach(future, function)
    elif source and not outer:
        callback = Callback(thread, source, _native.next_moment())
        source = source._replace(moment=callback.moment)
        call = partial(_call, callback, function, future)
        child = attach(future, call) if future.done() else _put_off(attach, future, call, source)
    elif source and outer and outer.source and source.moment < outer.moment:
        # It is a part of the callback that attaches it. Waiting for what is older than that cannot deadlock.
        _wait(future)
        child = attach(future, partial(_call, outer, function, future))
    else:
        name = getattr(function, "__qualname__", type(function).__qualname__)
        attachments[name] += 1
        callback = Callback(thread, None, _native.next_moment(), name, attachments[name])
        return attach(future, lambda done: _call(_within_trigger(callback), function, done))
    if child is not None:
        sources[child] = source
    return child


def _within_trigger(callback: Callback) -> Callback:
    """If another callback completes its future, it must not wait for that one."""
    trigger = this_thread.callback
    return callback._replace(moment=min(callback.moment, trigger.moment)) if trigger and trigger.moment else callback


def _call(callback: Callback, function: Callable[..., Any], future: Future[Any], _trigger: object = None) -> Any:
    return call_as(callback, function, future)


def _wait(future: Future[Any]) -> None:
    """Its failure is the callback's to find. On a GPU, this also puts the current streams behind the future's work."""
    with suppress(Exception):
        future.wait()


def _put_off(attach: Callable[..., Any], future: Future[Any], call: Callable[..., Any], source: Source) -> Any:
    """Attaches `call` to a future that completes at its place in the order."""
    trigger: Future[None] = Future(devices=list(source.devices))
    work = Pending([], source.moment, source.home)
    # Those of one work run in turn, as torch would run them.
    earlier = [followers[-1] for followers in source.followers if followers]

    def call_when_ready(_trigger: object) -> Any:
        _wait(future)
        return call()

    def fire() -> None:
        try:
            for other in earlier:
                other.has_ended_by(None)
            call_as(Callback("", moment=source.moment), trigger.set_result, None)
        finally:
            _unfinished.pop(source.moment, None)
            work.finish(None)

    child = attach(trigger, call_when_ready)
    _unfinished[source.moment] = work
    for followers in source.followers:
        followers.append(work)
    thread = threading.Thread(target=fire, name=_THREAD_NAME, daemon=True)
    _add_done_callback(future, lambda _: thread.start())
    return child


def wait_for_older(moment: int, home: object, patience: float | None) -> bool:
    """Returns whether every callback that was attached before `moment` ended in time; or every one of a `home`."""
    deadline = None if patience is None else time.monotonic() + patience
    older = [work for work in _unfinished.copy().values() if work.moment < moment and home in (None, work._home)]
    return all(work.has_ended_by(deadline) for work in older)


def join_threads(patience: float) -> None:
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join(patience)


# This module is first imported when a group is made.
_watch()
