"""`xeforge setup`."""

from __future__ import annotations

from typing import Annotated

import typer

from xeforge._core.errors import InputError


def setup(
    family: Annotated[str, typer.Argument(metavar="xpu", help="The toolchain to install.")],
) -> None:
    """Install Intel's compiler and CPU runtime, apart from your own environment."""
    from xeforge._backends import ocloc, toolchain
    from xeforge._report import terminal

    if family != "xpu":
        hint = f"`{toolchain.SETUP}` installs Intel's. NVIDIA's compiler comes with Triton."
        raise InputError(f"there is no toolchain named {family!r}", hint)
    toolchain.install(terminal.progress)
    print(f"Intel's Triton {toolchain.TRITON} and OpenCL CPU runtime are in {toolchain.root()}")
    if version := ocloc.version():
        print(f"ocloc {version} is installed, and gives registers and spills")
    else:
        print(f"For registers and spills, also install ocloc: {toolchain.GET_OCLOC}")
