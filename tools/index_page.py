"""The README as a package index shows it. pyproject.toml names this as a source of metadata."""

import re
from pathlib import Path
from typing import Any

_README = Path(__file__).resolve().parent.parent / "README.md"
_LOCAL_LINK = re.compile(r"(?P<picture>!)?\[(?P<text>[^\]]*)\]\((?!\w+:)(?P<path>[^)#]*)[^)]*\)")


def without_local_links(markdown: str) -> str:
    """An index has none of the repository's files, so a link becomes its file's name."""

    def plain(link: re.Match[str]) -> str:
        if link["picture"]:
            return ""
        return f"{link['text']} (`{link['path']}`)" if link["path"] else link["text"]

    parts = re.split(r"(```.*?```)", markdown, flags=re.DOTALL)  # Code has `calls[0](x)`.
    return "".join(p if p.startswith("```") else _LOCAL_LINK.sub(plain, p) for p in parts)


def dynamic_metadata(settings: Any, project: Any) -> dict[str, Any]:
    text = without_local_links(_README.read_text(encoding="utf-8"))
    return {"readme": {"text": text, "content-type": "text/markdown"}}
