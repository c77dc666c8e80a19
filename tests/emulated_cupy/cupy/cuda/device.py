from cupy import counters
from cupy.cuda import runtime, stream


def get_cublas_handle():
    return 1 + runtime.getDevice()


class Device:
    compute_capability = "75"  # Too low for the Triton kernel, which needs real device memory.

    def __init__(self, device=None):
        self.id = runtime.getDevice() if device is None else int(device)
        self._previous = []

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __hash__(self):
        return hash(self.id)

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def __enter__(self):
        self._previous.append(runtime.getDevice())
        return self.use()

    def __exit__(self, *_):
        runtime.setDevice(self._previous.pop())

    def use(self):
        runtime.setDevice(self.id)
        return self

    @property
    def mem_info(self):
        return runtime.memGetInfo()

    def synchronize(self):
        counters.record("Device.synchronize", syncs=1)
        stream.drain_device(self.id)
