"""Compares versions of Triton."""

import re

CURRENT_TRITON = "3.9"


def release(version: str) -> tuple[int, ...]:
    """The major and minor numbers of a version such as `3.3.0b1`."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def same_release(one: str, other: str) -> bool:
    return release(one) == release(other)


def has_descriptors(version: str) -> bool:
    return release(version) >= (3, 4)
