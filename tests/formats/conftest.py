import shutil
from pathlib import Path

import pytest

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/objects.yaml"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def samples(request, tmp_path, monkeypatch):
    """A copy of what one release stored, as the working folder, since its paths are relative."""
    monkeypatch.chdir(folder := shutil.copytree(request.param, tmp_path / "samples"))
    return folder
