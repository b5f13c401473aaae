import ast

from xeforge._analysis.index import Module
from xeforge._edit.slicing import drop_workload, launch_alone

SCRIPT = """
import sys, torch, triton
sys.path.insert(0, "lib")
CONFIGS = []
for size in (16, 32):
    CONFIGS.append(triton.Config({"BLOCK": size}))
try:
    from fast import helper
    FAST = True
except ImportError:
    FAST = False

@triton.autotune(CONFIGS, key=[])
@triton.jit
def kernel(x, n, BLOCK: tl.constexpr): pass

def launch(x):
    kernel[(1,)](x, FAST)

data = torch.load("big.pt")
result = launch(data)
open("log", "w").write(str(result))
n, BLOCK = 4096, 64
blocks = triton.cdiv(n, BLOCK)
kernel[(blocks,)](data, n, BLOCK)
"""


def test_a_script_keeps_its_set_up_and_loses_its_work():
    module = Module(SCRIPT)
    drop_workload(module, set(), {"launch"}, Module(SCRIPT))
    assert ast.unparse(module.tree) == ast.unparse(ast.parse(SCRIPT.partition("data =")[0]))


def test_a_launch_alone_works_out_its_grid_again():
    module = Module(SCRIPT)
    statements, given = launch_alone(module, next(s for s in module.sites if not s.function))
    assert list(map(ast.unparse, statements))[:2] == [
        "BLOCK = 64",
        "blocks = triton.cdiv(n, BLOCK)",
    ]
    assert given == {"data", "n"}
