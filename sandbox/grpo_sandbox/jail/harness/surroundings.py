"""Passes on to the program what tests change around it: functions, seeds, variables and the folder."""

import contextlib
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .handles import Ask

_SEEDERS = ("random", "numpy.random")
# pytest keeps the name and the parameters of the running test here.
_PRIVATE_VARIABLE = "PYTEST_CURRENT_TEST"


class Surroundings:
    """`targets` are the dotted names that the tests may replace, such as `builtins.input`."""

    def __init__(self, ask: Ask, targets: Sequence[str]) -> None:
        self._ask = ask
        self._owners: dict[str, tuple[Any, str]] = {}
        self._originals: dict[str, Any] = {}
        for target in targets:
            owner, _, name = target.rpartition(".")
            with contextlib.suppress(ImportError, AttributeError, ValueError):
                self._originals[target] = getattr(pkgutil.resolve_name(owner), name)
                self._owners[target] = pkgutil.resolve_name(owner), name
        self._passed = dict(self._originals)
        self._follows_environment = "os.environ" in targets
        self._environment = _environment()
        self._seeds: list[tuple[Any, ...]] = []
        for name in _SEEDERS:
            if module := sys.modules.get(name):
                vars(module)["seed"] = self._noting_seeds(name, module.seed)

    def _noting_seeds(self, module: str, seed: Callable[..., None]) -> Callable[..., None]:
        def note(*arguments: Any, **keywords: Any) -> None:
            seed(*arguments, **keywords)
            self._seeds[:] = [each for each in self._seeds if each[0] != module]
            self._seeds.append((module, arguments, tuple(keywords.items())))

        return note

    def pass_on(self) -> None:
        """Tells the program of what has changed since the last time."""
        for target, (owner, name) in self._owners.items():
            value = getattr(owner, name, self._originals[target])
            if value is not self._passed[target]:
                self._passed[target] = value
                if value is self._originals[target]:
                    self._ask("restore", target)
                else:
                    self._ask("patch", target, value)
        while self._seeds:
            self._ask("seed", *self._seeds.pop())
        if self._follows_environment and (environment := _environment()) != self._environment:
            self._environment = environment
            self._ask("move", *environment)


def _environment() -> tuple[str, tuple[tuple[str, str], ...]]:
    return _folder(), tuple(pair for pair in os.environ.items() if pair[0] != _PRIVATE_VARIABLE)


_folder = os.getcwd
