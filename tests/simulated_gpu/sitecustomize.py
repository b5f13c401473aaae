"""A pretend GPU, so that the code for an attached one runs in CI. `PRETEND_GPU` names it.

It is a second copy of the stand-in and the interpreter, which the copy under test takes for real
hardware. Its clock follows a made-up law that the cost model does not know: BLOCK=512 with two
warps is fastest.
"""

import contextlib
import functools
import importlib.util
import math
import os
import sys
from types import SimpleNamespace

NAME = os.environ.get("PRETEND_GPU", "h100")
FAMILY = "cuda" if NAME == "h100" else "xpu"
CLOCK = [0.0]
TIMING = [False]
PROFILING = [False]


def _microseconds(launch):
    constants = {"num_warps": 4} | launch.constants()
    return 50 * (
        1
        + abs(math.log2(constants["BLOCK"] / 512)) / 4
        + abs(math.log2(constants["num_warps"] / 2)) / 8
    )


def _attach(environ):
    import torch
    import triton.testing

    under_test = {n: sys.modules.pop(n) for n in list(sys.modules) if n.startswith("xeforge.")}
    from xeforge._compat import launches
    from xeforge._devices.interpreter.execute import Observed, Options
    from xeforge._devices.interpreter.launch import Prepared
    from xeforge._devices.standin import install
    from xeforge._devices.standin.state import state
    from xeforge._targets import catalogue

    copies = {n: sys.modules.pop(n) for n in list(sys.modules) if n.startswith("xeforge.")}
    sys.modules.update(under_test)
    for name, module in under_test.items():
        if name.count(".") == 1:
            setattr(sys.modules["xeforge"], name.partition(".")[2], module)
    target = catalogue.named(NAME)

    selected = environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")

    class Hardware(launches.Handler):
        def launch(self, launch):
            CLOCK[0] += _microseconds(launch)
            if PROFILING[0]:
                with open(os.environ["PRETEND_PROFILE"], "a") as file:
                    warps = launch.options.get("num_warps", 4)
                    print(launch.name, _microseconds(launch), warps, file=file)
            if not TIMING[0]:
                Prepared(launch, target).run(Options(), Observed())

        def warm_up(self, launch):
            facts = {"name": launch.name, "num_warps": 4, "warp_size": 32, "shared": 0}
            code = {"spv": b"", "llir": ""}
            return SimpleNamespace(_init_handles=dict, metadata=SimpleNamespace(**facts), asm=code)

    class Event:
        def __init__(self, enable_timing=False):
            self.when = 0.0

        def record(self):
            self.when, TIMING[0] = CLOCK[0], True
            if log := os.environ.get("PRETEND_LOG"):
                with open(log, "a") as file:
                    print(selected[0], file=file)

        def elapsed_time(self, end):
            return (end.when - self.when) / 1e3

    def do_bench(function, quantiles):
        start = CLOCK[0]
        function()
        return [CLOCK[0] - start] * len(quantiles)

    @contextlib.contextmanager
    def profile():
        PROFILING[0] = True
        yield
        PROFILING[0] = False

    torch.cuda.profiler.profile = profile
    state.strict = True
    install.install(target, FAMILY)
    launches.install(Hardware())
    api = getattr(torch, FAMILY)
    api.Event, triton.testing.do_bench = Event, do_bench
    api.synchronize = lambda: TIMING.__setitem__(0, False)
    under_test["xeforge._devices.gpu"]._FLUSH_BYTES = 4
    facts = vars(api.get_device_properties(0)) | {"L2_cache_size": 1 << 20}
    unlike = {"unlike": {"name": "another GPU"}}
    api.device_count = lambda: len(selected)
    api.get_device_properties = lambda i=0: SimpleNamespace(
        **facts | unlike.get(selected[i] if type(i) is int else "", {})
    )
    # The copy under test must not be able to see through the pretence.
    disable, own = torch._C.DisableTorchFunction, {id(vars(module)) for module in copies.values()}

    def disable_for_hardware():
        caller = sys._getframe(1).f_globals
        fooled = caller["__name__"].startswith("xeforge.") and id(caller) not in own
        return contextlib.nullcontext() if fooled else disable()

    torch._C.DisableTorchFunction = disable_for_hardware


class _Hook:
    """Attaches the GPU at the start of each function through which a process first meets one."""

    def find_spec(self, name, path=None, target=None):
        functions = {
            "xeforge._devices.gpu": ["attached", "visible"],
            "xeforge._workload.recorder": ["start"],
            "xeforge._workload.session": ["open_session"],
        }.get(name)
        if functions is None:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            for function in functions:
                setattr(module, function, functools.partial(first, getattr(module, function)))

        def first(original, *given):
            request = given[0] if given else None
            if getattr(request, "device", FAMILY) == FAMILY:
                importlib.import_module("xeforge._devices.gpu")
                _attach({**os.environ, **getattr(request, "environ", {})})
            return original(*given)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _Hook())
