"""The native functions and base classes beneath `torch.cuda` or `torch.xpu`, for one vendor."""

import ctypes
import fcntl
import functools
import os
import struct
import time
from types import SimpleNamespace

import torch

from simulator import cards, library

CONTEXT_BYTES = 400 << 20
FAMILY, native = cards.machine().family, library.load()


class State:
    numbers = None
    """The card behind each ordinal. The runtime reads its variables once."""
    initialised_in = 0
    imported_in = os.getpid()
    is_profiling = False
    captured = None
    """The launches of the graph that is being captured."""
    error = ""
    """After a fault in a kernel, the context is lost."""


def is_forked():
    return os.getpid() != State.imported_in


def number(ordinal=None):
    return State.numbers[native.get_device() if ordinal is None else ordinal]


def card(ordinal=None):
    return cards.machine().card(number(ordinal))


def _count():
    if State.numbers is None:
        State.numbers, State.initialised_in = cards.visible(), os.getpid()
        for each in State.numbers:
            own, free = cards.machine().card(each), cards.machine().free
            capacity = (free[each] if free else own.memory) - CONTEXT_BYTES
            native.add_device(capacity, own.bandwidth_gbs * 1e3, own.tflops * 1e6)
    return len(State.numbers)


def _init():
    if not _count():
        raise RuntimeError("No GPUs are available")
    cards.machine().note("init")
    getattr(torch, FAMILY).default_generators = (torch.default_generator,) * _count()


_locks = []


def _other_contexts():
    """Each process with a context locks a byte of the ledger for as long as it lives."""
    if not cards.machine().ledger or _locks:
        return 0
    time.sleep(0.2)  # One that has just been killed takes a moment to end.
    _locks.append(os.open(cards.machine().ledger, os.O_RDWR | os.O_CREAT))

    def is_taken(byte, command):
        request = struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)
        return struct.unpack("hhqqi", fcntl.fcntl(_locks[0], command, request))[0] != fcntl.F_UNLCK

    taken = [is_taken(byte, fcntl.F_OFD_GETLK) for byte in range(32)]
    is_taken(taken.index(False), fcntl.F_OFD_SETLK)
    return sum(taken)


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _on_context(ordinal):
    facts = {"card": number(ordinal), "others": _other_contexts(), "is_worker": is_forked()}
    cards.machine().note("context", **facts)


def use_context(ordinal=None):
    ordinal = native.get_device() if ordinal is None else ordinal
    if cards.machine().broken == "init" and is_forked():
        raise RuntimeError("GPU error: all devices are busy or unavailable")
    if native.available(ordinal) < 0:
        raise RuntimeError("GPU error: out of memory")
    if State.error:
        raise RuntimeError(State.error)
    native.make_context(ordinal)


def _exchange(ordinal):
    if ordinal < 0:
        return -1
    getattr(torch, FAMILY)._lazy_init()
    if ordinal >= _count():
        raise RuntimeError(f"GPU error: invalid device ordinal {ordinal}")
    before = native.get_device()
    native.set_device(ordinal)
    return before


def _set_device(ordinal):
    _exchange(ordinal)
    use_context()


def _synchronize(ordinal=-1):
    if State.captured is not None:
        raise RuntimeError("GPU error: operation not permitted when stream is capturing")
    use_context(None if ordinal < 0 else ordinal)
    native.wait_until(native.enqueue(0))


def _memory(ordinal):
    use_context(ordinal)
    return native.available(ordinal), card(ordinal).memory


def _properties(ordinal):
    if not 0 <= ordinal < _count():
        raise RuntimeError("The device index is out of range")
    own = card(ordinal)
    common = {"name": own.name, "total_memory": own.memory, "uuid": f"simulated-{number(ordinal)}"}
    if FAMILY == "cuda":
        return SimpleNamespace(
            **common,
            major=own.capability[0],
            minor=own.capability[1],
            multi_processor_count=own.cores,
            max_threads_per_multi_processor=2048 if own.capability[1] == 0 else 1536,
            regs_per_multiprocessor=65536,
            shared_memory_per_block=48 << 10,
            shared_memory_per_block_optin=own.shared,
            shared_memory_per_multiprocessor=own.shared + 1024,
            L2_cache_size=own.l2,
            warp_size=32,
        )
    return SimpleNamespace(
        **common,
        gpu_subslice_count=own.cores,
        gpu_eu_count=8 * own.cores,
        max_compute_units=8 * own.cores,
        max_work_group_size=1024,
        sub_group_sizes=[16, 32],
        local_mem_size=own.shared,
        last_level_cache_size=own.l2,
        has_fp16=True,
        has_fp64=True,
        has_bfloat16_conversions=cards.machine().has_ocloc,
        has_subgroup_matrix_multiply_accumulate=cards.machine().has_ocloc,
        has_subgroup_2d_block_io=cards.machine().has_ocloc,
    )


class _StreamBase(torch._C.Stream):
    def __new__(cls, priority=0, **given):
        getattr(torch, FAMILY)._lazy_init()
        return super().__new__(cls, **given) if given else super().__new__(cls, FAMILY)

    cuda_stream = sycl_queue = property(lambda self: self.stream_id)


class _EventBase:
    def __new__(cls, enable_timing=False, **options):
        self = super().__new__(cls)
        self._is_timing, self._time = enable_timing, None
        return self

    def record(self, stream):
        use_context()
        self._time = native.enqueue(card().event_us)

    def wait(self, stream):
        """All streams share one queue."""

    def query(self):
        return self._time is None or native.host_time() >= self._time

    def synchronize(self):
        native.wait_until(self._time or 0)

    def elapsed_time(self, end):
        if cards.machine().broken == "events":
            raise RuntimeError("GPU error: event profiling is not supported")
        if not (self._is_timing and end._is_timing) or None in (self._time, end._time):
            raise ValueError("Both events must be recorded, and created with enable_timing=True")
        if not end.query():
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        cards.machine().note("timing", card=number())
        return (end._time - self._time) / 1e3


class _Graph:
    """It replays Triton's launches alone. torch's ops run once, as they are captured."""

    def __new__(cls, keep_graph=False):
        return super().__new__(cls)

    def capture_begin(self, *pool, **options):
        self._launches = State.captured = []
        native.set_capturing(True)

    def capture_end(self):
        State.captured = None
        native.set_capturing(False)

    def replay(self):
        for launch in self._launches:
            launch()


def _stream(ordinal, stream_id):
    own = torch._C.Stream(torch.device(FAMILY, _count() and ordinal))
    return stream_id, own.device_index, own.device_type


def _profiler(is_on):
    State.is_profiling = is_on
    return 0


@functools.cache
def define():
    """Before `torch.cuda` is imported, since it asks what the build has."""
    native.attach(_on_context)
    functions = {
        "getDeviceCount": _count,
        "init": _init,
        "isInBadFork": lambda: State.initialised_in not in (0, os.getpid()),
        "getDevice": lambda: (getattr(torch, FAMILY)._lazy_init(), native.get_device())[1],
        "setDevice": _set_device,
        "exchangeDevice": _exchange,
        "maybeExchangeDevice": lambda ordinal: _exchange(ordinal),  # Dynamo tells the two apart.
        "synchronize": _synchronize,
        "emptyCache": lambda: None,
        "getArchFlags": lambda: "sm_80 sm_86 sm_90",
        "getCurrentStream": lambda ordinal: _stream(ordinal, native.get_stream()),
        "getDefaultStream": lambda ordinal: _stream(ordinal, 0),
        "getCurrentRawStream": lambda ordinal: native.get_stream(),
        "setStream": lambda stream_id, **_: native.set_stream(stream_id),
        "isCurrentStreamCapturing": lambda: State.captured is not None,
        "getMemoryInfo": _memory,
    }
    names = vars(torch._C)
    names.update({f"_{FAMILY}_{name}": function for name, function in functions.items()})
    prefix = f"_{FAMILY.capitalize()}"
    names.update({f"{prefix}StreamBase": _StreamBase, f"{prefix}EventBase": _EventBase})
    if FAMILY == "xpu":
        names.update(_has_xpu=True, _XpuDeviceProperties=SimpleNamespace, _xpu_XPUAllocator=object)
        names.update(_XPUMemPool=object, _xpu_beginAllocateCurrentThreadToPool=None)
        names.update(_xpu_endAllocateToPool=None, _xpu_releasePool=None)
        names.update(_XPUGraph=_Graph, _xpu_graph_pool_handle=tuple)
    else:
        names.update(_CUDAGraph=_Graph, _graph_pool_handle=tuple, _host_emptyCache=lambda: None)


def _by_way_of_the_host(owner, name):
    function = getattr(owner, name)

    def moved(*args, **kwargs):
        device = args[0].device
        tree_map = torch.utils._pytree.tree_map_only
        args, kwargs = tree_map(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
        return function(*args, **kwargs).to(device)

    setattr(owner, name, moved)


def _layer_norm(original, x, shape, weight=None, bias=None, *rest):
    """A GPU sums the weights' gradients in float32, where the CPU's kernel keeps to halves."""
    if x.is_cpu or x.element_size() > 2 or torch.is_autocast_enabled(FAMILY):
        return original(x, shape, weight, bias, *rest)
    weight, bias = (None if each is None else each.float() for each in (weight, bias))
    return original(x.float(), shape, weight, bias, *rest).to(x.dtype)


def _storage(cls, *given, **named):
    """The constructor of a CPU build knows no GPU."""
    if torch.device(named.get("device") or "cpu").type != FAMILY:
        return torch._C.StorageBase.__new__(cls, *given, **named)
    return torch.empty(given or 0, dtype=torch.uint8, device=named["device"]).untyped_storage()


def finish():
    """What the vendor's runtime adds to torch once it is imported."""
    api = getattr(torch, FAMILY)
    api._get_device_properties = _properties
    torch.UntypedStorage.__new__ = _storage
    torch.layer_norm = functools.wraps(torch.layer_norm)(
        functools.partial(_layer_norm, torch.layer_norm)
    )
    if FAMILY == "xpu":
        torch.version.xpu = "20260000"
        return
    if torch._C._has_cuda:
        # On a CUDA build these choose fused kernels, which the CPU has no twin of.
        _by_way_of_the_host(torch.nn.functional, "scaled_dot_product_attention")
        _by_way_of_the_host(torch, "rms_norm")
    torch._C._has_cuda = True
    is_amd = cards.machine().card(0).name.startswith("AMD")
    torch.version.cuda, torch.version.hip = (None, "7.0") if is_amd else ("13.0", None)
    # NVML counts the GPUs without starting the runtime.
    api._device_count_nvml = api._device_count_amdsmi = lambda: len(cards.visible())
    api._cudart = SimpleNamespace(
        cudaMemGetInfo=_memory,
        cudaProfilerStart=lambda: _profiler(True),
        cudaProfilerStop=lambda: _profiler(False),
        cudaError=SimpleNamespace(success=0),
    )
