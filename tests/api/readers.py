"""Where the trainer's code reads the fields of the API's models, by the types that mypy infers."""

import functools
import multiprocessing
import os
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor

from mypy import build, nodes, types
from mypy.find_sources import create_source_list
from mypy.options import Options
from mypy.server.subexpr import get_subexpressions

from support.runs import ROOT

TRAINER = ROOT / "trainer/grpo_trainer"


def _classes(kind):
    match kind := types.get_proper_type(kind):
        case types.UnionType():
            return [name for item in kind.items for name in _classes(item)]
        case types.Instance():
            return [kind.type.fullname]
    return []


def _find_reads():
    options = Options()
    options.export_types = options.preserve_asts = options.ignore_missing_imports = True
    options.incremental, options.cache_dir = False, os.devnull
    options.python_executable = None  # leaves out the libraries, which would take a minute
    options.mypy_path = [str(ROOT / "crds")]
    built, found = build.build(create_source_list([str(TRAINER)], options), options), defaultdict(set)
    for tree in built.files.values():
        if tree.fullname.startswith("grpo_trainer"):
            for read in get_subexpressions(tree):
                if isinstance(read, nodes.MemberExpr):
                    for name in _classes(built.types.get(read.expr)):
                        found[name, read.name].add(tree.path)
    return found


@functools.cache
def _reads():
    """By class and attribute: the files that read it."""
    # mypy leaves over a million objects behind, which every later garbage collection would walk.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_find_reads).result()


def is_read(model, attribute, place):
    """Whether that module or package reads the attribute from this model, or from one of its bases."""
    files = (
        file for base in model.__mro__ for file in _reads()[f"{base.__module__}.{base.__name__}", attribute]
    )
    return any((ROOT / file).is_relative_to(TRAINER / place) for file in files)
