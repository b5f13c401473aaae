"""Works out which of a kernel's settings are free to tune, and why the others are not."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from xeforge._analysis import factories, tuned_objects
from xeforge._analysis.index import Module, constexprs, loaded
from xeforge._autotune import restrictions, tiles
from xeforge._autotune.launch_sites import LaunchSite
from xeforge._backends import GPUS, backend_for
from xeforge._backends.base import Backend
from xeforge._core.calls import DEFAULT_WARPS, Config
from xeforge._core.evidence import LaunchView
from xeforge._core.target import Target
from xeforge._perf.launch_analyzer import Use

OPTIONS = ("num_warps", "num_stages")


@dataclass
class Freedom:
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
    """The backend's register mode for them, if new configs may ask for it."""

    outer: int = 0
    """How many of its decorators, from the top, are xeforge's own or `staticmethod`."""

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
        """Where to define what is made from the kernel, if the sites could see it anywhere."""
        return factories.home(self.sites[0].module, self.kernel, [s.site for s in self.sites])

    @property
    def spelled(self) -> str:
        """How its launches name the kernel."""
        first = self.sites[0]
        if tuned := tuned_objects.launched_at(first.module, first.site):
            return tuned.kernel
        return ast.unparse(first.site.launched)

    @property
    def has_tuned_object(self) -> bool:
        return self.autotune is not self.own_autotuner

    @property
    def above_tuner(self) -> int:
        """How many of its heuristics run before the autotuner, whose key may then name them."""
        if self.own_autotuner is not None:
            return self.decorators.index(self.own_autotuner)
        return 1 if self.supplied else 0


def _wrapping_problem(module: Module, freedom: Freedom, uses: Sequence[Use]) -> str:
    kernel = freedom.kernel
    if reason := next((use.view.fixed_by for use in uses if use.view.fixed_by), ""):
        return reason
    if not kernel.decorator_list or sum(f.name == kernel.name for f in module.jitted) > 1:
        return "it is not one plain `@triton.jit` definition"
    for decorator in freedom.decorators:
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


def _choose_sites(module: Module, freedom: Freedom, uses: Sequence[Use], fixed: bool) -> str:
    """Keeps the launches that were reached and can be tuned. Says why, if there is none."""
    reached = [s for s in freedom.sites if any(s.site.covers(use.view.line) for use in uses)]
    if not reached:
        return "its launch is not written as `kernel[grid](...)`"
    objects = [tuned_objects.launched_at(module, site.site) for site in reached]
    if found := next(filter(None, objects), None):
        reached = [site for site, each in zip(reached, objects, strict=True) if each == found]
        freedom.autotune = found.autotune
        if not fixed:  # Only its list will grow.
            freedom.sites = reached
            return ""
    problems = [_launch_problem(site) for site in reached]
    freedom.sites = [site for site, problem in zip(reached, problems, strict=True) if not problem]
    return "" if freedom.sites else problems[0]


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
        if place is not None and (warning := restrictions.warning_near(module, place)):
            return warning
    if (
        binding
        and binding.statement in site.flow.statements
        and len(site.flow.bindings[ast.unparse(node)]) > 1
        and module.parents[binding.statement] is not site.site.scope
    ):
        return "the launcher chooses it in a branch"
    if isinstance(node, ast.Name) and (use := site.other_use(node.id)) is not None:
        return f"line {getattr(use, 'lineno', 0)} also depends on it"
    if name not in OPTIONS and not follows and not is_tile:
        return "neither the grid nor a loop follows it, so its value carries meaning"
    return ""


def _free_register_mode(freedom: Freedom, backend: Backend, views: Sequence[LaunchView]) -> None:
    if not backend.large_register_mode():
        return
    mode = backend.register_option
    is_tuned = any(mode in config for view in views for config in view.declared)
    if not is_tuned and any(mode in view.constants for view in views):
        freedom.pinned[mode] = "the launch chooses it"
        return
    freedom.large_registers = backend.large_register_mode()
    if backend.has_large_registers(freedom.carried):
        del freedom.carried[mode]


def _from_sites(module: Module, freedom: Freedom, backend: Backend) -> None:
    kernel = freedom.kernel
    usual = {"num_warps": DEFAULT_WARPS, "num_stages": backend.default_stages}
    names = [name for name in constexprs(kernel) if name not in freedom.supplied]
    stepping = tiles.shaping(module, kernel) & tiles.looping(module, kernel)
    for name in [*names, *OPTIONS]:
        values = {
            site.literal(site.setting(name)) if site.setting(name) else usual.get(name)
            for site in freedom.sites
        }
        for site in freedom.sites:
            follows = site.asks_for(name) or name in site.hard_coded(names).values()
            if reason := _why_pinned(site, name, name in stepping, follows):
                freedom.pinned.setdefault(name, reason)
        value = next(iter(values))
        if len(values) > 1:
            freedom.pinned.setdefault(name, "its launches give it different values")
        elif name not in freedom.pinned and (
            not value or (value & (value - 1) and name != "num_stages")
        ):
            freedom.pinned[name] = "it is not a power of two"
        if name not in freedom.pinned and value:
            freedom.free[name] = value
    passed = {keyword.arg for site in freedom.sites for keyword in _keywords(site.site.call)}
    freedom.carried = {
        name: None for name in (*OPTIONS, "num_ctas") if name in passed and name not in freedom.free
    }


def _from_list(module: Module, freedom: Freedom, declared: Sequence[Config]) -> None:
    shaping = tiles.shaping(module, freedom.kernel)
    looping = tiles.looping(module, freedom.kernel)
    for name, value in declared[0].items():
        values = [config.get(name) for config in declared]
        is_size = all(type(v) is int and v > 0 and not v & (v - 1) for v in values)
        followed = (
            len(set(values)) > 1 or name in looping or any(s.asks_for(name) for s in freedom.sites)
        )
        if (name in OPTIONS and value is not None) or (is_size and name in shaping and followed):
            freedom.free[name] = value
        else:
            freedom.carried[name] = max(values, key=values.count)


def _pin_untried(freedom: Freedom, untried: Mapping[str, int]) -> None:
    for name in (name for name in freedom.tiles if name in untried):
        freedom.pinned[name] = f"line {untried[name]} depends on it, and no input reached that line"
        value = freedom.free.pop(name)
        if freedom.autotune is not None:
            freedom.carried[name] = value


def analyse(
    module: Module,
    name: str,
    uses: Sequence[Use],
    target: Target,
    fixed: bool = False,
    untried: Mapping[str, int] | None = None,
) -> Freedom:
    """`uses` are this file's launches. With `fixed`, no autotuner is to be written or extended.

    `untried` has the names that the kernel reads in branches which never ran, each with a line.
    """
    kernel = module.kernels[name]
    freedom = Freedom(
        kernel, [LaunchSite(module, s, kernel) for s in module.sites if s.kernel == name]
    )
    for decorator in kernel.decorator_list:
        if (
            isinstance(decorator, ast.Call)
            and module.decorator_name(decorator) == "triton.autotune"
        ):
            freedom.autotune = freedom.own_autotuner = decorator
    freedom.outer = len(kernel.decorator_list) - len(module.own_decorators(kernel))
    freedom.blocked = _wrapping_problem(module, freedom, uses)
    freedom.blocked = freedom.blocked or _choose_sites(module, freedom, uses, fixed)
    uses = [use for use in uses if any(s.site.covers(use.view.line) for s in freedom.sites)]
    if not freedom.blocked and any(u.view.tuned != (freedom.autotune is not None) for u in uses):
        freedom.blocked = "its autotuner is not its own decorator"
    if not freedom.blocked and freedom.own_autotuner and not freedom.home:
        freedom.blocked = "its launch could not name it without its autotuner"
    if not freedom.blocked and freedom.autotune is not None:
        restricted = (
            restrictions.warning_near if freedom.has_tuned_object else restrictions.on_configs
        )
        freedom.blocked = restricted(module, freedom.autotune)
        _from_list(module, freedom, uses[0].view.declared)
    elif not freedom.blocked:
        _from_sites(module, freedom, backend_for(target))
    _pin_untried(freedom, untried or {})
    _free_register_mode(freedom, backend_for(target), [use.view for use in uses])
    return freedom
