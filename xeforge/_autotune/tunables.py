"""Works out which of a kernel's settings are free to tune, and why the others are not."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from xeforge._analysis import tuned_objects
from xeforge._analysis.index import Module, constexprs, loaded
from xeforge._autotune import tiles
from xeforge._autotune.launch_sites import LaunchSite
from xeforge._autotune.restrictions import on_configs, warning_near
from xeforge._backends import GPUS, backend_for
from xeforge._backends.base import Backend
from xeforge._core.calls import DEFAULT_WARPS, Config, is_power_of_two
from xeforge._core.evidence import LaunchView
from xeforge._core.target import Target
from xeforge._perf.launch_analyzer import Use

OPTIONS = ("num_warps", "num_stages")


@dataclass
class Tunables:
    """Which parameters of a kernel may be tuned, and how the kernel is wrapped and launched."""

    kernel: ast.FunctionDef
    sites: list[LaunchSite]
    """The launches that will be edited. Any other keeps the kernel as it is."""
    autotune: ast.Call | None = None
    """The autotuner that they go through, if there is one."""
    own_autotuner: ast.Call | None = None
    """The kernel's decorator. It is `autotune` too, unless an earlier run wrote a tuned object."""
    free: dict[str, int] = field(default_factory=dict)
    """Tiles and options, with their original values."""
    carried: dict[str, object] = field(default_factory=dict)
    """What every new config must also say. None leaves an option to the launch."""
    pinned: dict[str, str] = field(default_factory=dict)
    """Why each other setting stays."""
    blocked: str = ""
    """Why nothing can be tuned."""
    large_registers: str = ""
    """The backend's name for its large register mode, if new configs may ask for it."""
    outer: int = 0
    """How many of its decorators, from the top, are xeforge's own or `staticmethod`."""

    @property
    def module(self) -> Module:
        return self.sites[0].module

    @property
    def decorators(self) -> list[ast.expr]:
        return self.kernel.decorator_list[self.outer :]

    @property
    def tiles(self) -> list[str]:
        return [name for name in self.free if name not in OPTIONS]

    @property
    def original(self) -> Config:
        return {**self.free, **self.carried}

    @property
    def supplied(self) -> list[str]:
        """What the first decorator's heuristics set, if they plainly need no free setting."""
        return tuned_objects.flags(self.decorators[0], self.free)

    @property
    def home(self) -> ast.stmt | None:
        """The statement after which a tuned object can be defined for all launches to see."""
        return tuned_objects.home(self.module, self.kernel, [s.site for s in self.sites])

    @property
    def spelled(self) -> str:
        """How its launches name the kernel."""
        tuned = tuned_objects.launched_at(self.module, self.sites[0].site)
        return tuned.kernel if tuned else ast.unparse(self.sites[0].site.launched)

    @property
    def has_tuned_object(self) -> bool:
        return self.autotune is not self.own_autotuner

    @property
    def above_tuner(self) -> int:
        """How many of its heuristics run before the autotuner, whose key may then name them."""
        if self.own_autotuner is not None:
            return self.decorators.index(self.own_autotuner)
        return 1 if self.supplied else 0


def _wrapping_problem(module: Module, tunables: Tunables, uses: Sequence[Use]) -> str:
    kernel = tunables.kernel
    if reason := next((use.view.fixed_by for use in uses if use.view.fixed_by), ""):
        return reason
    if not kernel.decorator_list or sum(f.name == kernel.name for f in module.jitted) > 1:
        return "it is not one plain `@triton.jit` definition"
    for decorator in tunables.decorators:
        wrapper = module.decorator_name(decorator) or "a decorator"
        if not module.is_jit(decorator) and wrapper not in ("triton.autotune", "triton.heuristics"):
            return f"it is wrapped by {wrapper}, which may choose the settings"
    return ""


def _keywords(call: ast.Call) -> list[ast.keyword]:
    found = []
    for keyword in call.keywords:
        inner = [each for gpu in GPUS.values() for each in gpu.switched_options(keyword)]
        found += inner or [keyword]
    return found


def _launch_problem(site: LaunchSite) -> str:
    """Why a launch cannot be edited, if it cannot."""
    call = site.site.call
    statement = site.module.statement(site.site.call)
    starred = any(isinstance(argument, ast.Starred) for argument in call.args)
    if starred or any(keyword.arg is None for keyword in _keywords(call)):
        return f"its launch at line {call.lineno} unpacks its settings from a container"
    before = site.module.lines[statement.lineno - 1].encode()[: statement.col_offset]
    if getattr(statement, "value", None) is not call or before.strip():
        return f"its launch at line {call.lineno} is not a statement of its own"
    return ""


def _choose_sites(module: Module, tunables: Tunables, uses: Sequence[Use], fixed: bool) -> str:
    """Keeps the launches that were reached and can be tuned. Says why, if there is none."""
    reached = [s for s in tunables.sites if any(s.site.covers(use.view.line) for use in uses)]
    if not reached:
        return "its launch is not written as `kernel[grid](...)`"
    objects = [tuned_objects.launched_at(module, site.site) for site in reached]
    if found := next(filter(None, objects), None):
        reached = [site for site, each in zip(reached, objects, strict=True) if each == found]
        tunables.autotune = found.autotune
        if not fixed:  # Only its list will grow.
            tunables.sites = reached
            return ""
    problems = [_launch_problem(site) for site in reached]
    tunables.sites = [site for site, problem in zip(reached, problems, strict=True) if not problem]
    return "" if tunables.sites else problems[0]


def _why_pinned(site: LaunchSite, name: str, is_tile: bool, follows: bool) -> str:
    module = site.module
    node = site.setting(name)
    if node is None:
        return "a heuristic sets it" if name not in OPTIONS else ""
    binding = site.binding(node)
    if site.literal(node) is None:
        from_caller = loaded(node) & set(site.flow.parameters) and isinstance(node, ast.Name)
        return "the launcher's caller chooses it" if from_caller else "the launcher computes it"
    for place in (node, binding.statement if binding else None):
        if place is not None and (warning := warning_near(module, place)):
            return warning
    if binding and binding.statement in site.flow.statements:
        is_nested = module.parents[binding.statement] is not site.site.scope
        if is_nested and len(site.flow.bindings[ast.unparse(node)]) > 1:
            return "the launcher chooses it in a branch"
    if isinstance(node, ast.Name) and (use := site.other_use(node.id)) is not None:
        return f"line {getattr(use, 'lineno', 0)} also depends on it"
    if name not in OPTIONS and not follows and not is_tile:
        return "neither the grid nor a loop follows it, so its value carries meaning"
    return ""


def _free_register_mode(tunables: Tunables, backend: Backend, views: Sequence[LaunchView]) -> None:
    if not backend.large_register_mode():
        return
    mode = backend.register_option
    is_tuned = any(mode in config for view in views for config in view.declared)
    if not is_tuned and any(mode in view.constants for view in views):
        tunables.pinned[mode] = "the launch chooses it"
        return
    tunables.large_registers = backend.large_register_mode()
    if backend.has_large_registers(tunables.carried):
        del tunables.carried[mode]


def _from_sites(module: Module, tunables: Tunables, backend: Backend) -> None:
    kernel = tunables.kernel
    usual = {"num_warps": DEFAULT_WARPS, "num_stages": backend.default_stages}
    names = [name for name in constexprs(kernel) if name not in tunables.supplied]
    stepping = tiles.shaping(module, kernel) & tiles.looping(module, kernel)
    for name in [*names, *OPTIONS]:
        values = {
            site.literal(site.setting(name)) if site.setting(name) else usual.get(name)
            for site in tunables.sites
        }
        for site in tunables.sites:
            follows = site.asks_for(name) or name in site.hard_coded(names).values()
            if reason := _why_pinned(site, name, name in stepping, follows):
                tunables.pinned.setdefault(name, reason)
        value = next(iter(values))
        if len(values) > 1:
            tunables.pinned.setdefault(name, "its launches give it different values")
        elif not value or not (is_power_of_two(value) or name == "num_stages"):
            tunables.pinned.setdefault(name, "it is not a power of two")
        elif name not in tunables.pinned:
            tunables.free[name] = value
    passed = {keyword.arg for site in tunables.sites for keyword in _keywords(site.site.call)}
    others = (name for name in (*OPTIONS, "num_ctas") if name not in tunables.free)
    tunables.carried = {name: None for name in others if name in passed}


def _from_list(module: Module, tunables: Tunables, declared: Sequence[Config]) -> None:
    shaping = tiles.shaping(module, tunables.kernel)
    looping = tiles.looping(module, tunables.kernel)
    for name, value in declared[0].items():
        values = [config.get(name) for config in declared]
        is_size = all(map(is_power_of_two, values))
        is_in_grid = any(site.asks_for(name) for site in tunables.sites)
        followed = len(set(values)) > 1 or name in looping or is_in_grid
        if (name in OPTIONS and value is not None) or (is_size and name in shaping and followed):
            tunables.free[name] = value
        else:
            tunables.carried[name] = max(values, key=values.count)


def _pin_untried(tunables: Tunables, untried: Mapping[str, int]) -> None:
    for name in (name for name in tunables.tiles if name in untried):
        line = untried[name]
        tunables.pinned[name] = f"line {line} depends on it, and no input reached that line"
        value = tunables.free.pop(name)
        if tunables.autotune is not None:
            tunables.carried[name] = value


def analyse(
    module: Module,
    name: str,
    uses: Sequence[Use],
    target: Target,
    fixed: bool = False,
    untried: Mapping[str, int] | None = None,
) -> Tunables:
    """Finds the tunable parameters of the kernel `name`, whose launches in this file are `uses`.

    With `fixed`, no autotuner is to be written or extended.
    `untried` has the names that the kernel reads in branches which never ran, each with a line.
    """
    kernel = module.kernels[name]
    sites = [LaunchSite(module, site, kernel) for site in module.sites if site.kernel == name]
    tunables = Tunables(kernel, sites)
    for each in kernel.decorator_list:
        if isinstance(each, ast.Call) and module.decorator_name(each) == "triton.autotune":
            tunables.autotune = tunables.own_autotuner = each
    tunables.outer = len(kernel.decorator_list) - len(module.own_decorators(kernel))
    tunables.blocked = _wrapping_problem(module, tunables, uses)
    tunables.blocked = tunables.blocked or _choose_sites(module, tunables, uses, fixed)
    uses = [use for use in uses if any(s.site.covers(use.view.line) for s in tunables.sites)]
    if not tunables.blocked and any(u.view.tuned != (tunables.autotune is not None) for u in uses):
        tunables.blocked = "its autotuner is not its own decorator"
    if not tunables.blocked and tunables.own_autotuner and not tunables.home:
        tunables.blocked = "its launch could not name it without its autotuner"
    if not tunables.blocked and tunables.autotune is not None:
        restriction = warning_near if tunables.has_tuned_object else on_configs
        tunables.blocked = restriction(module, tunables.autotune)
        _from_list(module, tunables, uses[0].view.declared)
    elif not tunables.blocked:
        _from_sites(module, tunables, backend_for(target))
    _pin_untried(tunables, untried or {})
    _free_register_mode(tunables, backend_for(target), [use.view for use in uses])
    return tunables
