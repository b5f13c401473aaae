"""Limits that the author placed on settings, in a comment or by device. They are never widened."""

import ast
import io
import re
import tokenize
from functools import cache

from xeforge._analysis import tuned_objects
from xeforge._analysis.flow import Flow
from xeforge._analysis.index import Module, bound_by, constexprs, loaded
from xeforge._backends import GPUS
from xeforge._core.calls import LAUNCH_OPTIONS
from xeforge._edit.slicing import changed

_WARNING = re.compile(
    r"\b(must|not|no|never|only|avoid|keep|pin\w*|bug\w*|wrong|incorrect\w*|crash\w*|hangs?|miscompil\w*|"
    r"fail\w*|br[eo]ak\w*|broken|nans?|limit\w*|cap(ped)?|at most|max(imum)?|"
    r"larger|bigger|above|beyond|"
    r"exceed\w*|requir\w*|workaround|races?|issue|errors?|illegal|oom|spills?|unstable|unsafe|"
    r"\w*determin\w*|restrict\w*|disabl\w*|exclud\w*|because|otherwise|leave|hopper|ampere|blackwell|"
    r"[ahb][12]00|sm_?\d+|amd|rocm|hip)\b|n't",
    re.IGNORECASE,
)


@cache
def _comments(module: Module) -> dict[int, str]:
    tokens = tokenize.generate_tokens(io.StringIO(module.text, newline=None).readline)
    return {token.start[0]: token.string for token in tokens if token.type == tokenize.COMMENT}


def warning_near(module: Module, node: ast.AST) -> str:
    """A comment on the node's lines, or just above them, that reads as a restriction."""
    comments = _comments(module)
    first = getattr(node, "lineno", 0)
    last = getattr(node, "end_lineno", first)
    while first - 1 in comments and module.lines[first - 2].lstrip().startswith("#"):
        first -= 1
    for line in range(first, last + 1):
        if _WARNING.search(comments.get(line, "")):
            return f"the comment at line {line} restricts it"
    return ""


def _is_choice(node: ast.AST) -> bool:
    filters = isinstance(node, ast.comprehension) and bool(node.ifs)
    return filters or isinstance(node, ast.If | ast.IfExp | ast.Match)


def on_configs(module: Module, autotune: ast.Call) -> str:
    """Why an autotuner's own list of configs must stay as it is, if it must."""
    if (configs := tuned_objects.arguments(autotune).get("configs")) is None:
        return "its autotuner unpacks its configs from a container"
    ours = [s for s in module.tree.body if any(gpu.is_switch(module, s) for gpu in GPUS.values())]
    flow = Flow(module, module.tree)
    for name in bound_by(ours):
        del flow.bindings[name]
    nodes = flow.behind(configs)
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    imports = [module.imports[name] for name in names & set(module.imports)]
    if "open" in names or any(not each.startswith(("triton", "itertools")) for each in imports):
        return "its configs depend on something outside this file"
    # The statements that build the list. One may be an `if` around an `append`.
    earlier = [s for s in module.tree.body if s.lineno < autotune.lineno and s not in ours]
    builders = [s for s in earlier if _builds(s, names - set(module.imports))]
    nodes += [node for statement in builders for node in ast.walk(statement)]
    if any(k.arg == "prune_configs_by" for k in autotune.keywords) or any(map(_is_choice, nodes)):
        return "its author filters its configs, so the list is not widened"
    if any(isinstance(node, ast.keyword) and node.arg == "pre_hook" for node in nodes):
        return "its configs have hooks"
    return next(filter(None, (warning_near(module, node) for node in (autotune, *builders))), "")


def _builds(statement: ast.stmt, names: set[str]) -> bool:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return statement.name in names
    return bool(changed(statement) & names)


def fixed_nodes(module: Module, name: str) -> dict[ast.AST, str]:
    """The code that holds a kernel's restricted settings, each with the reason."""
    found: dict[ast.AST, str] = {}
    calls = (each for each in module.kernels[name].decorator_list if isinstance(each, ast.Call))
    autotune = next((c for c in calls if module.decorator_name(c).endswith("autotune")), None)
    if autotune and (autotune.args or autotune.keywords) and (why := on_configs(module, autotune)):
        given = [each.value for each in autotune.keywords if each.arg != "key"]
        sources = module.needed_by(module.named({name}))
        names = loaded(tuned_objects.arguments(autotune).get("configs", autotune))
        builders = [s for s in sources if _builds(s, names)]
        found |= dict.fromkeys((*autotune.args[:1], *given, *builders), why)
    settings = {*constexprs(module.kernels[name]), *LAUNCH_OPTIONS}
    for site in (site for site in module.sites if site.kernel == name):
        flow = Flow(module, site.scope)
        for value in (v for n, v in module.arguments(site).items() if n in settings):
            made = (b.statement for n in loaded(value) for b in flow.bindings.get(n, ()))
            for node in (value, *(s for s in made if isinstance(s, ast.Assign | ast.AnnAssign))):
                if why := warning_near(module, node):
                    found[node] = why
    return found
