"""A server on loopback that answers as it is told, and an operation for it to answer about.

The replies are model-labelled fixtures: a model wrote them, and said which are right.
"""

import contextlib
import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test-0123456789abcdef"
KERNEL = '''\
@triton.jit
def spread_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    """Sums squared distances from 0 to 15."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n, other=0.0)  # Zeros do no harm.
    total = tl.zeros((BLOCK,), tl.float32)
    for step in range(16):
        distance = 1.0 + tl.abs(x - step)
        total += tl.exp(2.0 * tl.log(distance))
    tl.store(out_ptr + at, total, mask=at < n)
'''
LAUNCHER = """\
def spread(x):
    out = torch.empty_like(x)
    spread_kernel[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), BLOCK=1024)
    return out
"""
SOURCE = f'\n{KERNEL}\n\n{LAUNCHER}\n\nspread(torch.randn(1 << 24, device="cuda"))\n'
SQUARED = KERNEL.replace("tl.exp(2.0 * tl.log(distance))", "distance * distance")


def reply(code, prose="A square needs no logarithm."):
    return f"{prose}\n\n```python\n{code}```\n"


@dataclass
class Says:
    """A completion, with whatever is unusual about it."""

    content: object
    ending: str = "stop"
    refusal: str | None = None
    usage: dict | None = None
    delay: float = 0


@dataclass
class Fails:
    status: int
    message: str = "it failed"
    code: str | None = None


@dataclass
class Server:
    """Each step is a reply, a failure, raw bytes, None to hang up, or a function of the request.

    The last is repeated.
    """

    steps: list
    models: object = ("coder",)
    requests: list = field(default_factory=list)
    listings: int = 0
    address: str = ""

    @property
    def env(self):
        return {"OPENAI_BASE_URL": self.address, "OPENAI_API_KEY": KEY, "NO_PROXY": "127.0.0.1"}

    def told(self, number):
        return self.requests[number]["messages"][-1]["content"]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def _send(self, step):
        status, body = 200, step
        if isinstance(step, Fails):
            status, body = step.status, {"error": {"message": step.message, "code": step.code}}
        elif isinstance(step, Says):
            time.sleep(step.delay)
            message = {"role": "assistant", "content": step.content, "refusal": step.refusal}
            choice = {"index": 0, "message": message, "finish_reason": step.ending}
            body = {"choices": [choice], "usage": step.usage}
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Type", "text/html" if data is body else "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.send_header("Retry-After-Ms", "10")
            self.end_headers()
            self.wfile.write(data)

    def do_GET(self):
        script = self.server.script
        script.listings += 1
        is_list = isinstance(script.models, tuple)
        self._send({"data": [{"id": n} for n in script.models]} if is_list else script.models)

    def do_POST(self):
        script = self.server.script
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        script.requests.append(request)
        step = script.steps[min(len(script.requests), len(script.steps)) - 1]
        step = step(request) if callable(step) else step
        if step is not None:
            self._send(Says(step) if isinstance(step, str) else step)


@contextlib.contextmanager
def serving(*steps, **options):
    script = Server(list(steps), **options)
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.script, script.address = script, f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield script
        finally:
            server.shutdown()
