"""Streams and events, with the races of asynchronous uploads turned into errors.

Kernels run at once, as if on the device's default stream. An upload on a non-blocking stream
reaches its destination only when something waits for it. Three orderings are checked:

- a kernel may touch the destination only after its stream has waited for the copy;
- the copy may start only after the kernels that last used that memory. A new array counts as just
  used, since a pool hands out memory that queued kernels may still be reading;
- the host may refill a pinned source only after the host itself has waited for the copy.
"""

import numpy as np

from cupy import counters
from cupy.cuda import runtime
from cupy.cuda.memory import is_pinned, poison
from cupy.cuda.runtime import current


class RaceError(RuntimeError):
    """On a card the result would depend on timing."""


class Timeline:
    """The order of work on one device. `now` counts its launches and allocations."""

    def __init__(self):
        self.now = 0
        self.last_launch = 0
        self.finished = 0  # The host knows that everything up to this time is over.
        self.uploads = []  # Those that the host does not know to be over.


TIMELINES = [Timeline() for _ in range(runtime.DEVICE_COUNT)]


class Upload:
    def __init__(self, allocation, target, source, stream):
        self.allocation = allocation
        self.target = target
        self.stream = stream
        self.timeline = TIMELINES[allocation.device]
        self.started = self.timeline.now
        self.arrived = None
        self.contents = source.copy(order="K")
        self.pinned = source if is_pinned(source) else None  # CUDA stages pageable memory at once.
        self.timeline.uploads.append(self)
        allocation.arriving += (self,)
        poison(target)

    def arrive(self):
        """Order the copy before every later kernel."""
        if self.arrived is not None:
            return
        self.timeline.now += 1
        self.arrived = self.timeline.now
        self.target[...] = self.contents
        if self.pinned is not None and self.timeline.last_launch > self.started:
            counters.record("set", uploaded_overlapped=self.target.nbytes)
        self.allocation.arriving = tuple(u for u in self.allocation.arriving if u is not self)
        self.allocation = self.target = None

    def finish(self):
        """The host has waited for the copy."""
        if self in self.timeline.uploads:
            self.timeline.uploads.remove(self)
            self.arrive()
            if self.pinned is not None and self.pinned.tobytes() != self.contents.tobytes():
                raise RaceError(
                    "A pinned buffer was refilled before its copy was known to be over."
                )


def upload(allocation, target, source, stream):
    """Start a copy from the NumPy array `source` to `target`, a view of `allocation`."""
    timeline = TIMELINES[allocation.device]
    if stream.device_id not in (-1, allocation.device):
        raise runtime.CUDARuntimeError("The stream and the array are on different devices.")
    if stream.is_non_blocking and allocation.used > max(stream.waited_until, timeline.finished):
        raise RaceError(
            "An upload may overwrite memory that earlier kernels still use. Make its stream wait "
            "for an event recorded on the computing stream after the array was made or last used."
        )
    is_async = stream.is_non_blocking and is_pinned(source)
    counters.record("set", uploaded=target.nbytes, uploaded_async=is_async * target.nbytes)
    started = Upload(allocation, target, source, stream)
    if not stream.is_non_blocking:
        started.arrive()


def check_arrived(allocation, values):
    if any(np.shares_memory(values, upload.target) for upload in allocation.arriving):
        raise RaceError("An array was used with no wait for the event of its upload.")


def drain(device, until=None):
    """The host has waited for the kernels up to a time, and so for the uploads before them."""
    timeline = TIMELINES[device]
    until = timeline.now if until is None else until
    timeline.finished = max(timeline.finished, until)
    for upload in [u for u in timeline.uploads if u.arrived is not None and u.arrived <= until]:
        upload.finish()


def drain_device(device):
    for upload in list(TIMELINES[device].uploads):
        upload.finish()
    drain(device)


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._stream = None
        self._uploads = []
        self._time = 0

    def record(self, stream=None):
        self._stream = stream or get_current_stream()
        self._device = self._stream.device()
        timeline = TIMELINES[self._device]
        self._uploads = [upload for upload in timeline.uploads if upload.stream is self._stream]
        self._time = self._stream.waited_until if self._stream.is_non_blocking else timeline.now

    def synchronize(self):
        if self._stream is None:
            return
        amount = "copy_waits" if self._stream.is_non_blocking else "syncs"
        counters.record("synchronize", **{amount: 1})
        for upload in self._uploads:
            upload.finish()
        drain(self._device, self._time)


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        self.device_id = -1 if null else current.device
        self.is_non_blocking = non_blocking
        self.waited_until = 0
        self._previous = []

    def __enter__(self):
        self._previous.append(current.stream)
        current.stream = self
        return self

    def __exit__(self, *_):
        current.stream = self._previous.pop()

    def device(self):
        return current.device if self.device_id == -1 else self.device_id

    def record(self, event=None):
        if self.device() != current.device:
            raise runtime.CUDARuntimeError("The stream is not on the current device.")
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        if not self.is_non_blocking:
            for upload in event._uploads:
                if upload.timeline is TIMELINES[self.device()]:
                    upload.arrive()
        elif event._stream is not None and event._device == self.device():
            self.waited_until = max(self.waited_until, event._time)

    def synchronize(self):
        event = Event()
        event.record(self)
        event.synchronize()


Stream.null = Stream(null=True)


def get_current_stream(device_id=-1):
    return current.stream or Stream.null
