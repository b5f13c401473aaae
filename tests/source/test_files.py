import errno
import os
import subprocess

import pytest

from xeforge._analysis.files import SourceFile
from xeforge._analysis.index import index
from xeforge._core.errors import InputError
from xeforge._edit.editor import Editor
from xeforge._edit.writing import write_source

FORMS = {
    "plain": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "latin-1": lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    "no last newline": lambda text: text.rstrip().encode(),
}
BEFORE = "def f():\n    return g('größe', 1)  # é\n"
AFTER = "def f():\n    if x:\n        y()\n    return g('größe', 2)  # é\n"


def edited(source):
    editor = Editor(index(source.text))
    statement = editor.module.functions["f"].body[0]
    editor.insert_above(statement, "if x:\n    y()")
    editor.replace(statement.value.args[1], "2")
    return editor.result()


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_file_is_written_and_patched_the_way_it_came(tmp_path, monkeypatch, form):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "my kernel.py"
    path.write_bytes(form(BEFORE))
    source = SourceFile.read(path)
    subprocess.run(["git", "apply"], input=source.diff(edited(source)), check=True)
    assert path.read_bytes() == form(AFTER)
    path.write_bytes(form(BEFORE))
    path.chmod(0o751)
    write_source(source, edited(source))
    assert path.read_bytes() == form(AFTER) and path.stat().st_mode & 0o777 == 0o751
    assert list(tmp_path.iterdir()) == [path]


def test_a_link_stays_a_link(tmp_path):
    (tmp_path / "real.py").write_text(BEFORE)
    (link := tmp_path / "link.py").symlink_to("real.py")
    write_source(SourceFile.read(link), AFTER)
    assert link.is_symlink() and (tmp_path / "real.py").read_text() == AFTER


def test_a_file_that_changed_meanwhile_is_not_overwritten(tmp_path):
    (path := tmp_path / "k.py").write_text(BEFORE)
    source = SourceFile.read(path)
    path.write_text("mine = 1\n")
    with pytest.raises(InputError, match="changed while"):
        write_source(source, AFTER)
    assert path.read_text() == "mine = 1\n"


def test_a_failed_write_through_a_hard_link_leaves_the_file_as_it_was(tmp_path, monkeypatch):
    (path := tmp_path / "k.py").write_text(BEFORE)
    (tmp_path / "other.py").hardlink_to(path)
    outcomes = iter([None, OSError(errno.ENOSPC, "No space left on device"), None])

    def fsync(descriptor):
        if error := next(outcomes):
            raise error

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(InputError, match="No space"):
        write_source(SourceFile.read(path), AFTER)
    assert [each.read_text() for each in tmp_path.iterdir()] == [BEFORE] * 2


def test_an_output_that_is_a_hard_link_to_the_source_leaves_the_source_alone(tmp_path):
    (path := tmp_path / "k.py").write_text(BEFORE)
    (output := tmp_path / "out.py").hardlink_to(path)
    write_source(SourceFile.read(path), AFTER, output)
    assert (path.read_text(), output.read_text()) == (BEFORE, AFTER)
