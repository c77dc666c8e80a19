from cupy.cuda import cublas, runtime
from cupy.cuda.device import Device, get_cublas_handle
from cupy.cuda.memory import MemoryPool, using_allocator
from cupy.cuda.stream import Event, RaceError, Stream, get_current_stream
