"""Two cards of 80 GiB, and each thread's current one."""

import threading

DEVICE_COUNT = 2
TOTAL_BYTES = 80 * 2**30
FREE_BYTES = 78 * 2**30


class CUDARuntimeError(RuntimeError):
    pass


class _ThreadState(threading.local):
    device = 0
    stream = None
    pool = None
    linalg_errors = "ignore"


current = _ThreadState()


def getDeviceCount():
    return DEVICE_COUNT


def getDevice():
    return current.device


def setDevice(device):
    if not 0 <= device < DEVICE_COUNT:
        raise CUDARuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
    current.device = device


def memGetInfo():
    return FREE_BYTES, TOTAL_BYTES


def getDeviceProperties(device):
    return {
        "name": b"an emulated device",
        "totalGlobalMem": TOTAL_BYTES,
        "major": 9,
        "minor": 0,
        "multiProcessorCount": 132,
        "singleToDoublePrecisionPerfRatio": 2,
    }
