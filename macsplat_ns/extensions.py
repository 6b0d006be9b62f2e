"""What other packages add to this one, through entry points."""

from collections.abc import Collection
from importlib.metadata import entry_points
from typing import Any, Literal

from macsplat_ns.errors import InputError

GROUPS = {"backbone": "mac_splat.backbones", "loss term": "mac_splat.losses"}


def load_extension(kind: Literal["backbone", "loss term"], name: str, built_in: Collection[str] = ()) -> Any:
    """Only the one that is asked for is imported, so a broken package harms no other run."""
    found = entry_points(group=GROUPS[kind])
    if name not in found.names:
        known = ", ".join([*built_in, *sorted(found.names)]) or "none"
        raise InputError(f"There is no {kind} called {name!r}. Install the package that has it. Installed: {known}.")
    try:
        return found[name].load()
    except (ImportError, AttributeError) as error:
        raise InputError(f"The {kind} {name!r} cannot be loaded from {found[name].value}: {error}.") from error
