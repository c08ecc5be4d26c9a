"""A hook of MkDocs. The pages link to examples and charts beside docs/, so the site gets copies of those."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
_OUTSIDE = re.compile(r"\]\(\.\./\.\./([^)#\s]+)\)")
# With .txt a browser shows the file, and does not download it.
_COPY = "repository/{}.txt"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path in {
        path for page in files.documentation_pages() for path in _OUTSIDE.findall(page.content_string)
    }:
        files.append(File.generated(config, _COPY.format(path), content=(ROOT / path).read_bytes()))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    return _OUTSIDE.sub(lambda link: f"](../{_COPY.format(link[1])})", markdown)
