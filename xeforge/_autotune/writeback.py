"""Writes chosen configs into the source: as a tuned object, or as fixed choices by shape.

The kernel's definition is never touched, so whoever else launches it notices nothing.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass

from xeforge._analysis import tuned_objects
from xeforge._analysis.index import Module, parameters
from xeforge._autotune import grids
from xeforge._autotune.launch_sites import LaunchSite
from xeforge._autotune.restrictions import configs_argument
from xeforge._autotune.tunables import Freedom
from xeforge._backends import GPUS
from xeforge._core.calls import LAUNCH_OPTIONS, Config
from xeforge._edit.cleanup import drop_dead
from xeforge._edit.editor import LINE_WIDTH, Editor, Node
from xeforge._edit.names import in_module, unused, used_in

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


def _register_mode(editor: Editor, freedom: Freedom, config: Config) -> list[str]:
    asked = (gpu for gpu in GPUS.values() if gpu.has_large_registers(config))
    return [gpu.write_large_registers(editor, config, freedom.kernel) for gpu in asked]


def _is_written_plainly(name: str, config: Config) -> bool:
    """Any register mode but the large one is the author's own, so it needs no switch."""
    return not any(
        name == gpu.register_option and gpu.has_large_registers(config) for gpu in GPUS.values()
    )


def _config(
    editor: Editor, freedom: Freedom, config: Config, spelled: dict[str, str] | None = None
) -> str:
    text = {
        name: (spelled or {}).get(name) or _literal(editor, value) for name, value in config.items()
    }
    names = [n for n in config if n not in LAUNCH_OPTIONS and _is_written_plainly(n, config)]
    items = [f"{editor.quote(name)}: {text[name]}" for name in names]
    constants = ", ".join(items + _register_mode(editor, freedom, config))
    options = "".join(f", {name}={text[name]}" for name in LAUNCH_OPTIONS if name in text)
    return f"{editor.require('triton.Config')}({{{constants}}}{options})"


def _take_from_launch(editor: Editor, site: LaunchSite, freedom: Freedom, extra: str = "") -> None:
    call = site.site.call
    names = [p.arg for p in parameters(freedom.kernel)]
    doomed: list[Node] = [keyword for keyword in call.keywords if keyword.arg in freedom.free]
    shifted = False
    for name, value in zip(names, call.args, strict=False):
        if name in freedom.free:
            doomed.append(value)
            shifted = True
        elif shifted:
            start = editor.outer_span(value)[0]
            editor.splice(start, start, f"{name}=")
    items: list[Node] = [*call.args, *call.keywords]
    last = max(items, key=editor.span)
    if extra and last in doomed:
        doomed.remove(last)
        editor.replace(last, extra)
    elif extra:
        editor.append_item(items, extra)
    editor.remove_items(items, doomed)
    grids.follow_tiles(editor, site, freedom)


def _module_constants(freedom: Freedom, site: LaunchSite) -> dict[str, str]:
    """How the original's config spells its values: by their names above the kernel, if any."""
    found = {}
    for name in freedom.free:
        node = site.arguments.get(name)
        binding = site.binding(node) if node else None
        if (
            binding
            and binding.statement in site.module.tree.body
            and getattr(binding.statement, "lineno", 0) < freedom.kernel.lineno
        ):
            found[name] = ast.unparse(node or freedom.kernel)
    if "num_stages" in freedom.free and freedom.large_registers and not site.setting("num_stages"):
        found["num_stages"] = "None"  # Each vendor has a default of its own.
    return found


def _define(editor: Editor, freedom: Freedom, text: str) -> None:
    home = freedom.home
    lines = editor.module.lines
    assert home is not None
    end, inner = home.end_lineno or 0, re.compile(rf"{editor.indent(home)}\s+#")
    # A comment at the end of a kernel's body belongs to it.
    while end < len(lines) and inner.match(lines[end]):
        end += 1
    gap = "\n" if home.col_offset else "\n\n"
    editor.insert_at(len("".join(lines[:end]).rstrip("\r\n")), f"\n{gap}{text}", home)


def _under(editor: Editor, freedom: Freedom, tuner: str) -> str:
    """The kernel with `tuner`, or with none, in the place of any autotuner of its own."""
    name = freedom.spelled
    above = freedom.above_tuner
    inner = name + ".fn" * (above + (freedom.own_autotuner is not None))
    text = f"{tuner}({inner})" if tuner else inner
    for depth in reversed(range(above)):
        text = f"{editor.require('triton.heuristics')}({name}{'.fn' * depth}.values)({text})"
    return text


def _condition(keyword: str, tests: Sequence[str]) -> str:
    test = " and ".join(tests)
    if len(test) > LINE_WIDTH - 16:
        test = "(\n    " + "\n    and ".join(tests) + "\n)"
    return f"{keyword} {test}:"


def _original_settings(editor: Editor, site: LaunchSite, freedom: Freedom) -> str:
    """The free settings that the launch gave. The others keep their defaults."""
    named = _module_constants(freedom, site)
    given = (name for name in freedom.free if name in site.arguments)
    items = [f"{n}={named.get(n) or _literal(editor, freedom.free[n])}" for n in given]
    return f"dict({', '.join(items)})" if items else "{}"


def _choose(
    editor: Editor,
    site: LaunchSite,
    freedom: Freedom,
    choices: Sequence[tuple[Sequence[str], str, str]],
) -> None:
    """Each choice is its tests, a kernel and a config. All other calls launch as they did."""
    kernel = unused("kernel", used_in(site.flow.scope))
    config = unused("config", used_in(site.flow.scope))
    launched = editor.source(site.site.launched)
    is_swapped = any(each != launched for _, each, _ in choices)

    def assign(chosen: str, settings: str) -> str:
        return (
            f"{kernel}, {config} = {chosen}, {settings}" if is_swapped else f"{config} = {settings}"
        )

    lines = [assign(launched, _original_settings(editor, site, freedom))]
    for position, (tests, *choice) in enumerate(choices):
        if tests:
            lines += [_condition("elif" if position else "if", tests), f"    {assign(*choice)}"]
        else:
            lines = [*lines, "else:", f"    {assign(*choice)}"] if position else [assign(*choice)]
            break
    editor.insert_above(site.module.statement(site.site.call), "\n".join(lines))
    if is_swapped:
        editor.replace(site.site.launched, kernel)
    _take_from_launch(editor, site, freedom, f"**{config}")


def _result(editor: Editor, freedom: Freedom) -> str:
    return drop_dead(editor.module, editor.result(), {site.site.function for site in freedom.sites})


def opened(module: Module, freedom: Freedom) -> str:
    """The source with an autotuner at each launch, through which any config can be tried."""
    if freedom.autotune is not None:
        return module.text
    editor = Editor(module)
    tuner = (
        f"{editor.require('triton.autotune')}([{_config(editor, freedom, freedom.original)}], [])"
    )
    for site in freedom.sites:
        editor.wrap(site.site.launched, f"{tuner}(", ")")
        _take_from_launch(editor, site, freedom)
    return _result(editor, freedom)


def _arguments(editor: Editor, freedom: Freedom, tuner: Autotuner) -> list[str]:
    """The lines inside `triton.autotune(...)`. The original's configs come first."""
    entries = [f"    {_config(editor, freedom, config)}," for config in tuner.configs]
    given = tuned_objects.arguments(freedom.autotune) if freedom.autotune else {}
    if freedom.autotune is None:
        original = _config(
            editor, freedom, freedom.original, _module_constants(freedom, freedom.sites[0])
        )
        lines = ["configs=[", f"    {original},"]
    else:
        lines = ["configs=[", f"    *{freedom.spelled}{'.fn' * freedom.above_tuner}.configs,"]
    lines += [*entries, "],"]
    lists = {"key": tuner.key, "restore_value": tuner.restore}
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


def with_autotune(module: Module, freedom: Freedom, tuner: Autotuner) -> str:
    """Defines a tuned object below the kernel, and has the sites launch it."""
    editor = Editor(module)
    kernel = freedom.kernel.name
    tune = unused(f"tune_{kernel.lstrip('_')}", in_module(module))
    name = unused(f"{kernel}_tuned", in_module(module))
    inside = "\n".join(_arguments(editor, freedom, tuner)).replace("\n", "\n    ")
    pair = f"{name} = [{_under(editor, freedom, tune)} for _ in range(2)]"
    call = f"{tune} = {editor.require('triton.autotune')}(\n    {inside}\n)"
    _define(editor, freedom, f"{call}\n{pair}  # Small, large inputs.")
    for site, is_large, guards in zip(freedom.sites, tuner.is_large, tuner.guards, strict=True):
        # Dynamo cannot index a list by a symbolic bool.
        chosen = f"{name}[int({is_large})]"
        launched = site.site.launched
        if guards:
            _choose(editor, site, freedom, [(guards, chosen, "{}")])
            continue
        width = len(module.lines[launched.lineno - 1].rstrip()) + len(chosen) - len(kernel)
        if width > LINE_WIDTH or not isinstance(site.site.grid, ast.Name):
            local = unused("kernel", used_in(site.flow.scope))
            editor.insert_above(module.statement(site.site.call), f"{local} = {chosen}")
            chosen = local
        editor.replace(launched, chosen)
        _take_from_launch(editor, site, freedom)
    return _result(editor, freedom)


def with_more_configs(module: Module, freedom: Freedom, configs: Sequence[Config]) -> str:
    """Adds to the list of the tuned object that an earlier run wrote."""
    assert freedom.autotune is not None
    editor = Editor(module)
    listed = configs_argument(freedom.autotune)
    assert isinstance(listed, ast.List)
    for config in configs:
        editor.append_item(listed.elts, _config(editor, freedom, config))
    return editor.result()


def _settings(editor: Editor, freedom: Freedom, config: Config) -> str:
    given = {k: v for k, v in config.items() if v is not None and _is_written_plainly(k, config)}
    items = [f"{k}={_literal(editor, v)}" for k, v in given.items()]
    return f"dict({', '.join(items + _register_mode(editor, freedom, config))})"


def with_fixed_choices(module: Module, freedom: Freedom, cases: Sequence[Sequence[Case]]) -> str:
    """Each site has its cases. A call that is in none of them is launched as it was."""
    editor = Editor(module)
    bare = freedom.spelled if freedom.has_tuned_object else ""
    if freedom.own_autotuner:
        bare = unused(f"{freedom.kernel.name}_untuned", in_module(module))
        _define(editor, freedom, f"{bare} = {_under(editor, freedom, '')}")
    for site, own in zip(freedom.sites, cases, strict=True):
        kernel = bare or editor.source(site.site.launched)
        if own:
            _choose(
                editor, site, freedom, [(t, kernel, _settings(editor, freedom, c)) for t, c in own]
            )
    return _result(editor, freedom)
