"""`python -m grpo_sandbox.pod.kit FOLDER`: copies the server with all that it needs to run in any image."""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from . import server  # noqa: F401 - whatever this imports is what gets copied

_LIBRARY = re.compile(r"^\s*(\S+) => (/\S+)", re.MULTILINE)
_LOADER = re.compile(r"^\s*(/\S+) ", re.MULTILINE)


def _copy(source: Path, target: Path) -> None:
    """Keeps the times, without which Python would distrust compiled modules."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(source, target)


def _copy_modules(folder: Path) -> list[Path]:
    """Returns those that are written in C."""
    extensions = []
    for name, module in list(sys.modules.items()):
        spec = getattr(module, "__spec__", None)
        if name == "__main__" or not (spec and spec.has_location):
            continue
        source, is_package = Path(spec.origin), spec.submodule_search_locations is not None
        parent = folder.joinpath(*spec.name.split(".")[: None if is_package else -1])
        _copy(source, parent / source.name)
        if spec.cached and (compiled := Path(spec.cached)).is_file():
            _copy(compiled, parent / "__pycache__" / compiled.name)
        if source.suffix == ".so":
            extensions.append(source)
    return extensions


def _copy_libraries(binaries: Iterable[Path], folder: Path) -> None:
    listed = subprocess.run(["ldd", *binaries], capture_output=True, text=True, check=True).stdout
    for name, path in dict(_LIBRARY.findall(listed)).items():
        _copy(Path(path), folder / "libraries" / Path(name).name)
    _copy(Path(_LOADER.findall(listed)[0]), folder / "loader")


def assemble(folder: Path) -> None:
    python = Path(sys.executable).resolve()
    _copy(python, folder / "python")
    # With this file beside it, Python looks for modules nowhere else.
    (folder / "python._pth").write_text("modules\n")
    _copy_libraries([python, *_copy_modules(folder / "modules")], folder)


if __name__ == "__main__":
    assemble(Path(sys.argv[1]))
