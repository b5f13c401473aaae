"""Writes chosen configs into the source: as an autotune list, or as fixed choices by shape."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from xeforge._records.calls import LAUNCH_OPTIONS, Config
from xeforge._records.vendors import has_large_registers
from xeforge._search.freedom import Freedom
from xeforge._search.launch_sites import Division, LaunchSite
from xeforge._search.restrictions import configs_argument
from xeforge._source import switches
from xeforge._source.cleanup import drop_dead
from xeforge._source.edits import LINE_WIDTH, Editor, Node
from xeforge._source.index import Module, constexprs, loaded, parameters


def _literal(editor: Editor, value: object) -> str:
    return editor.quote(value) if isinstance(value, str) else repr(value)


def _register_mode(editor: Editor, freedom: Freedom, config: Config) -> list[str]:
    if not has_large_registers(config):
        return []
    return [switches.large_registers(editor, config["grf_mode"], freedom.kernel)]


def _is_written_plainly(name: str, config: Config) -> bool:
    """Any register mode but the large one is the author's own, so it needs no switch."""
    return name != "grf_mode" or not has_large_registers(config)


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


def _names(editor: Editor, names: Sequence[str]) -> str:
    return f"[{', '.join(map(editor.quote, names))}]"


def _following(
    editor: Editor, site: LaunchSite, node: ast.expr, follow: dict[Division, str], meta: str
) -> str:
    """The text of part of a grid, with each hard-coded tile looked up instead."""
    division = next((division for division in follow if division.node is node), None)
    if division is not None:
        lookup = f"{meta}[{editor.quote(follow[division])}]"
        if division.rounds_up:
            return f"{editor.require('triton.cdiv')}({editor.source(division.total)}, {lookup})"
        return f"{editor.operand(division.total)} // {lookup}"
    if (step := site.local_step(node)) is not None:
        text = _following(editor, site, step, follow, meta)
        if text == editor.source(step):
            return editor.source(node)
        is_operand = isinstance(site.module.parents[node], ast.BinOp)
        is_call = isinstance(ast.parse(f"({text})", mode="eval").body, ast.Call)
        return f"({text})" if is_operand and not is_call else text
    text, (start, _) = editor.source(node), editor.span(node)
    children = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    for child in sorted(children, key=editor.span, reverse=True):
        first, last = (offset - start for offset in editor.span(child))
        text = text[:first] + _following(editor, site, child, follow, meta) + text[last:]
    return text


def _free_grid(editor: Editor, site: LaunchSite, freedom: Freedom) -> None:
    found = site.hard_coded(constexprs(freedom.kernel))
    follow = {division: tile for division, tile in found.items() if tile in freedom.free}
    if not follow or site.grid is None:
        return
    meta = site.meta.arg if site.meta and site.meta.arg != "_" else site.flow.unused_name("meta")
    text = _following(editor, site, site.grid, follow, meta)
    if not text.startswith(("(", "[")):
        text = f"({text})"
    ours = {other.site.grid for other in freedom.sites}
    shared = site.holder is not None and (
        site.holder.statement not in site.flow.statements
        or any(
            use not in ours
            for use in site.flow.uses(ast.unparse(site.site.grid))
            if site.binding(use) is site.holder
        )
    )
    if shared or site.meta is None:
        text = f"lambda {meta}: {text}"
    elif site.meta.arg != meta:
        editor.replace(site.meta, meta)
    editor.splice(*editor.span(site.site.grid if shared else site.grid), text)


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
    _free_grid(editor, site, freedom)


def _module_constants(freedom: Freedom) -> dict[str, str]:
    """How the original's config spells its values: by their names above the kernel, if any."""
    site, found = freedom.sites[0], {}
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


def _extend_list(
    editor: Editor, autotune: ast.Call, entries: list[str], restore: Sequence[str]
) -> None:
    listed = configs_argument(autotune)
    if isinstance(listed, ast.List) and listed.elts:
        for entry in entries:
            editor.append_item(listed.elts, entry)
    elif entries:
        lines = "".join(f"    {entry},\n" for entry in entries)
        plain = isinstance(listed, ast.Name | ast.Attribute | ast.Call | ast.ListComp)
        start, end = editor.span(listed)
        editor.splice(start, start, "list(" * (not plain))
        editor.insert_at(end, f"{')' * (not plain)} + [\n{lines}]", listed)
    handled = {keyword.arg for keyword in autotune.keywords} & {
        "restore_value",
        "reset_to_zero",
        "pre_hook",
    }
    if restore and entries and not handled:
        editor.append_item(
            [*autotune.args, *autotune.keywords], f"restore_value={_names(editor, restore)}"
        )


def with_autotune(
    module: Module,
    freedom: Freedom,
    configs: Sequence[Config],
    key: Sequence[str] = (),
    restore: Sequence[str] = (),
) -> str:
    """Adds `configs` to the kernel's own list, or gives it a list of them."""
    editor = Editor(module)
    if freedom.autotune is not None:
        _extend_list(
            editor, freedom.autotune, [_config(editor, freedom, c) for c in configs], restore
        )
        return editor.result()
    lines = [f"@{editor.require('triton.autotune')}(", "    configs=["]
    for config in configs:
        is_original = config == freedom.original
        spelled = _module_constants(freedom) if is_original else None
        entry = f"        {_config(editor, freedom, config, spelled)},"
        lines += ["        # The original settings."] * is_original + [entry]
    lines += ["    ],", f"    key={_names(editor, key)},"]
    lines += [f"    restore_value={_names(editor, restore)},"] * bool(restore)
    editor.insert_above(freedom.under_tuner, "\n".join([*lines, ")"]))
    for site in freedom.sites:
        _take_from_launch(editor, site, freedom)
    return drop_dead(module, editor.result(), {site.site.function for site in freedom.sites})


def _choice(
    editor: Editor, freedom: Freedom, name: str, cases: Sequence[tuple[Sequence[str], Config]]
) -> str:
    def assign(config: Config) -> str:
        given = {
            k: v for k, v in config.items() if v is not None and _is_written_plainly(k, config)
        }
        items = [f"{k}={_literal(editor, v)}" for k, v in given.items()]
        return f"{name} = dict({', '.join(items + _register_mode(editor, freedom, config))})"

    if len(cases) == 1:
        return assign(cases[0][1])
    lines = []
    for position, (tests, config) in enumerate(cases):
        test = " and ".join(tests)
        if len(test) > LINE_WIDTH - 16:
            test = "(\n    " + "\n    and ".join(tests) + "\n)"
        head = "else" if position == len(cases) - 1 else f"{'elif' if position else 'if'} {test}"
        lines += [f"{head}:", f"    {assign(config)}"]
    return "\n".join(lines)


def with_fixed_choices(
    module: Module, freedom: Freedom, cases: Sequence[Sequence[tuple[Sequence[str], Config]]]
) -> str:
    """For each site, pairs of tests and a config. The last config is for all other calls."""
    editor = Editor(module)
    if freedom.autotune is not None:
        editor.remove_lines(freedom.autotune)
    for site, own in zip(freedom.sites, cases, strict=True):
        name = site.flow.unused_name("config")
        editor.insert_above(module.statement(site.site.call), _choice(editor, freedom, name, own))
        _take_from_launch(editor, site, freedom, f"**{name}")
    return drop_dead(module, editor.result(), {site.site.function for site in freedom.sites})


def is_repeatable(node: ast.expr) -> bool:
    """Whether evaluating an argument once more, in a test, is harmless."""
    calls = [n.func for n in ast.walk(node) if isinstance(n, ast.Call)]
    queries = ("numel", "size", "stride", "dim", "next_power_of_2")
    return bool(loaded(node)) and all(
        isinstance(f, ast.Attribute) and f.attr in queries for f in calls
    )
