"""Procedural rooms with exact depth: the demo's data and the tests' fixture."""

from macsplat_ns.data.rooms.writing import write_rooms

__all__ = ["write_rooms"]
