"""Writes chosen configs into the source: as a tuned object, or as fixed choices by shape.

The kernel's definition is never touched, so whoever else launches it notices nothing.
"""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass

from xeforge._analysis import tuned_objects
from xeforge._analysis.index import parameters
from xeforge._autotune import grids
from xeforge._autotune.launch_sites import LaunchSite
from xeforge._autotune.tunables import Tunables
from xeforge._backends import GPUS
from xeforge._core.calls import LAUNCH_OPTIONS, Config
from xeforge._edit.cleanup import drop_dead
from xeforge._edit.editor import LINE_WIDTH, Editor, Node
from xeforge._edit.names import in_module, unused

Case = tuple[Sequence[str], Config]
"""Tests, and the config for the calls that pass them all."""
_TUNER_OPTIONS = ("do_bench", "warmup", "rep", "use_cuda_graph")


@dataclass(frozen=True)
class Autotuner:
    """What a new tuned object is made of."""

    configs: Sequence[Config]
    key: Sequence[str]
    restore: Sequence[str]
    is_large: Sequence[str]
    """For each site, the test that tells large inputs from small ones."""
    guards: Sequence[Sequence[str]]
    """For each site, the tests that a call must pass to use it."""
    inherits: bool = False
    """Whether the other arguments of the author's autotuner apply to it too."""


def _literal(editor: Editor, value: object) -> str:
    return editor.quote(value) if isinstance(value, str) else repr(value)


def _register_modes(editor: Editor, tunables: Tunables, config: Config) -> dict[str, str]:
    """By option, a large register mode behind its switch. Any other mode is the author's own."""
    return {
        gpu.register_option: gpu.write_large_registers(editor, config, tunables.kernel)
        for gpu in GPUS.values()
        if gpu.has_large_registers(config)
    }


def _config(
    editor: Editor, tunables: Tunables, config: Config, spelled: dict[str, str] | None = None
) -> str:
    text = {name: _literal(editor, value) for name, value in config.items()} | (spelled or {})
    modes = _register_modes(editor, tunables, config)
    items = [f"{editor.quote(n)}: {text[n]}" for n in config if n not in (*LAUNCH_OPTIONS, *modes)]
    constants = ", ".join([*items, *modes.values()])
    options = "".join(f", {name}={text[name]}" for name in LAUNCH_OPTIONS if name in text)
    return f"{editor.require('triton.Config')}({{{constants}}}{options})"


def _strip_launch(editor: Editor, site: LaunchSite, tunables: Tunables, extra: str = "") -> None:
    """Removes the tunable arguments from a launch, and appends `extra`."""
    call = site.site.call
    names = [p.arg for p in parameters(tunables.kernel)]
    removed: list[Node] = [keyword for keyword in call.keywords if keyword.arg in tunables.free]
    shifted = False
    for name, value in zip(names, call.args, strict=False):
        if name in tunables.free:
            removed.append(value)
            shifted = True
        elif shifted:
            start = editor.outer_span(value)[0]
            editor.splice(start, start, f"{name}=")
    items: list[Node] = [*call.args, *call.keywords]
    last = max(items, key=editor.span)
    if extra and last in removed:
        removed.remove(last)
        editor.replace(last, extra)
    elif extra:
        editor.append_item(items, extra)
    editor.remove_items(items, removed)
    grids.follow_tiles(editor, site, tunables)


def _module_constants(tunables: Tunables, site: LaunchSite) -> dict[str, str]:
    """How the original's config spells its values: by their names above the kernel, if any."""
    found = {}
    above = [each for each in site.module.tree.body if each.lineno < tunables.kernel.lineno]
    for name in tunables.free:
        node = site.arguments.get(name)
        binding = site.binding(node) if node else None
        if node and binding and binding.statement in above:
            found[name] = ast.unparse(node)
    uses_default = "num_stages" in tunables.free and not site.setting("num_stages")
    if uses_default and tunables.large_registers:
        found["num_stages"] = "None"  # Each vendor has a default of its own.
    return found


def _define(editor: Editor, tunables: Tunables, text: str) -> None:
    home = tunables.home
    lines = editor.module.lines
    assert home is not None
    end = home.end_lineno or 0
    inner = re.compile(rf"{editor.indent(home)}\s+#")
    # A comment at the end of a kernel's body belongs to it.
    while end < len(lines) and inner.match(lines[end]):
        end += 1
    gap = "\n" if home.col_offset else "\n\n"
    editor.insert_at(len("".join(lines[:end]).rstrip("\r\n")), f"\n{gap}{text}", home)


def _rewrapped(editor: Editor, tunables: Tunables, tuner: str) -> str:
    """The kernel with `tuner`, or with none, in the place of any autotuner of its own."""
    name = tunables.spelled
    above = tunables.above_tuner
    inner = name + ".fn" * (above + 1 if tunables.own_autotuner else above)
    text = f"{tuner}({inner})" if tuner else inner
    for depth in reversed(range(above)):
        text = f"{editor.require('triton.heuristics')}({name}{'.fn' * depth}.values)({text})"
    return text


def _condition(keyword: str, tests: Sequence[str]) -> str:
    test = " and ".join(tests)
    if len(test) > LINE_WIDTH - 16:
        test = "(\n    " + "\n    and ".join(tests) + "\n)"
    return f"{keyword} {test}:"


def _original_settings(editor: Editor, site: LaunchSite, tunables: Tunables) -> str:
    """The free settings that the launch gave. The others keep their defaults."""
    named = _module_constants(tunables, site)
    given = (name for name in tunables.free if name in site.arguments)
    items = [f"{n}={named.get(n) or _literal(editor, tunables.free[n])}" for n in given]
    return f"dict({', '.join(items)})" if items else "{}"


def _choose(
    editor: Editor,
    site: LaunchSite,
    tunables: Tunables,
    choices: Sequence[tuple[Sequence[str], str, str]],
) -> None:
    """Each choice is its tests, a kernel and a config. All other calls launch as they did."""
    kernel = site.unused_name("kernel")
    config = site.unused_name("config")
    launched = editor.source(site.site.launched)
    is_swapped = any(each != launched for _, each, _ in choices)

    def assign(chosen: str, settings: str) -> str:
        if is_swapped:
            return f"{kernel}, {config} = {chosen}, {settings}"
        return f"{config} = {settings}"

    lines = [assign(launched, _original_settings(editor, site, tunables))]
    for position, (tests, *choice) in enumerate(choices):
        if tests:
            lines += [_condition("elif" if position else "if", tests), f"    {assign(*choice)}"]
        else:
            lines = [*lines, "else:", f"    {assign(*choice)}"] if position else [assign(*choice)]
            break
    editor.insert_above(site.module.statement(site.site.call), "\n".join(lines))
    if is_swapped:
        editor.replace(site.site.launched, kernel)
    _strip_launch(editor, site, tunables, f"**{config}")


def _result(editor: Editor, tunables: Tunables) -> str:
    launchers = {site.site.function for site in tunables.sites}
    return drop_dead(editor.module, editor.result(), launchers)


def opened(tunables: Tunables) -> str:
    """The source with an autotuner at each launch, through which any config can be tried."""
    if tunables.autotune is not None:
        return tunables.module.text
    editor = Editor(tunables.module)
    autotune = editor.require("triton.autotune")
    tuner = f"{autotune}([{_config(editor, tunables, tunables.original)}], [])"
    for site in tunables.sites:
        editor.wrap(site.site.launched, f"{tuner}(", ")")
        _strip_launch(editor, site, tunables)
    return _result(editor, tunables)


def _arguments(editor: Editor, tunables: Tunables, tuner: Autotuner) -> list[str]:
    """The lines inside `triton.autotune(...)`. The original's configs come first."""
    entries = [f"    {_config(editor, tunables, config)}," for config in tuner.configs]
    if tunables.autotune is None:
        named = _module_constants(tunables, tunables.sites[0])
        lines = ["configs=[", f"    {_config(editor, tunables, tunables.original, named)},"]
    else:
        lines = ["configs=[", f"    *{tunables.spelled}{'.fn' * tunables.above_tuner}.configs,"]
    lines += [*entries, "],"]
    lists = {"key": tuner.key, "restore_value": tuner.restore}
    given = tuned_objects.arguments(tunables.autotune) if tunables.autotune else {}
    kept = {n: v for n, v in given.items() if n == "key" or (tuner.inherits and n != "configs")}
    for name, own in lists.items():
        theirs = kept.pop(name, None)
        items = [editor.quote(each) for each in own if each not in tuned_objects.names(theirs)]
        if isinstance(theirs, ast.List | ast.Tuple):
            items[:0] = map(editor.excerpt, theirs.elts)
        elif theirs is not None and ast.unparse(theirs) != "None":
            items.insert(0, f"*{editor.operand(theirs)}")
        if items or name == "key":
            lines.append(f"{name}=[{', '.join(items)}],")
    lines += [f"{name}={editor.excerpt(value)}," for name, value in kept.items()]
    if kept.keys().isdisjoint(_TUNER_OPTIONS):
        device, driver = map(editor.require, ("torch.get_device_module", "triton.runtime.driver"))
        lines += [
            "do_bench=lambda run, quantiles: [0]  # A graph capture takes the original config.",
            f"if getattr({device}(), {editor.quote('is_current_stream_capturing')}, bool)()",
            f"else {driver}.active.get_benchmarker()(run, quantiles=quantiles),",
        ]
    return lines


def with_autotune(tunables: Tunables, tuner: Autotuner) -> str:
    """Defines a tuned object below the kernel, and has the sites launch it."""
    editor = Editor(tunables.module)
    kernel = tunables.kernel.name
    tune = unused(f"tune_{kernel.lstrip('_')}", in_module(editor.module))
    name = unused(f"{kernel}_tuned", in_module(editor.module))
    inside = "\n".join(_arguments(editor, tunables, tuner)).replace("\n", "\n    ")
    pair = f"{name} = [{_rewrapped(editor, tunables, tune)} for _ in range(2)]"
    call = f"{tune} = {editor.require('triton.autotune')}(\n    {inside}\n)"
    _define(editor, tunables, f"{call}\n{pair}  # Small, large inputs.")
    for site, is_large, guards in zip(tunables.sites, tuner.is_large, tuner.guards, strict=True):
        # Dynamo cannot index a list by a symbolic bool.
        chosen = f"{name}[int({is_large})]"
        launched = site.site.launched
        if guards:
            _choose(editor, site, tunables, [(guards, chosen, "{}")])
            continue
        width = len(site.module.lines[launched.lineno - 1].rstrip()) + len(chosen) - len(kernel)
        if width > LINE_WIDTH or not isinstance(site.site.grid, ast.Name):
            local = site.unused_name("kernel")
            editor.insert_above(site.module.statement(site.site.call), f"{local} = {chosen}")
            chosen = local
        editor.replace(launched, chosen)
        _strip_launch(editor, site, tunables)
    return _result(editor, tunables)


def with_more_configs(tunables: Tunables, configs: Sequence[Config]) -> str:
    """Adds to the list of the tuned object that an earlier run wrote."""
    assert tunables.autotune is not None
    editor = Editor(tunables.module)
    listed = tuned_objects.arguments(tunables.autotune)["configs"]
    assert isinstance(listed, ast.List)
    for config in configs:
        editor.append_item(listed.elts, _config(editor, tunables, config))
    return editor.result()


def _settings(editor: Editor, tunables: Tunables, config: Config) -> str:
    modes = _register_modes(editor, tunables, config)
    given = {k: v for k, v in config.items() if v is not None and k not in modes}
    items = [f"{k}={_literal(editor, v)}" for k, v in given.items()]
    return f"dict({', '.join([*items, *modes.values()])})"


def with_fixed_choices(tunables: Tunables, cases: Sequence[Sequence[Case]]) -> str:
    """Each site has its cases. A call that is in none of them is launched as it was."""
    editor = Editor(tunables.module)
    bare = tunables.spelled if tunables.has_tuned_object else ""
    if tunables.own_autotuner:
        bare = unused(f"{tunables.kernel.name}_untuned", in_module(editor.module))
        _define(editor, tunables, f"{bare} = {_rewrapped(editor, tunables, '')}")
    for site, own in zip(tunables.sites, cases, strict=True):
        kernel = bare or editor.source(site.site.launched)
        choices = [(tests, kernel, _settings(editor, tunables, config)) for tests, config in own]
        if choices:
            _choose(editor, site, tunables, choices)
    return _result(editor, tunables)
