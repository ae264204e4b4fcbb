"""Runs the ```python blocks of README.md and docs/.

Those of the last release run too, where they differ from today's and git has them.

A page's blocks run in order, in one process, on four CPU devices. A comment on the line before a
block can change that:

    <!-- needs: gpu, torch -->    It runs only with these: "gpu", "ascend", or a module's name.
    <!-- not run: the reason -->  It is a signature or a fragment.
"""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import jax_softmax

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
RELEASE = "f65b993"
BLOCK = re.compile(
    r"(?:^<!-- (?:needs: (?P<needs>[^\n]+)|not run: (?P<excuse>[^\n]+)) -->\n+)?"
    r"^```python\n(?P<code>.*?)^```$",
    re.MULTILINE | re.DOTALL,
)


class Block(NamedTuple):
    line: int
    code: str
    needs: frozenset[str]


def runnable_blocks(text):
    return [
        Block(
            text.count("\n", 0, match.start("code")),
            match["code"],
            frozenset(re.findall(r"[\w.]+", match["needs"] or "")),
        )
        for match in BLOCK.finditer(text)
        if not match["excuse"]
    ]


def script(blocks, available):
    """The blocks that can run, each on the lines that it has in its page."""
    code = ""
    for block in blocks:
        if block.needs <= available:
            code += "\n" * (block.line - code.count("\n")) + block.code
    return code


def git(*arguments):
    return subprocess.run(
        ["git", *arguments], cwd=ROOT, capture_output=True, encoding="utf-8", check=True
    ).stdout


def released_pages():
    """Empty without git's history, as in a source archive."""
    try:
        names = git("ls-tree", "--name-only", RELEASE, "README.md", "docs/").split()
    except (OSError, subprocess.CalledProcessError):
        return {}
    pages = (name for name in names if name.endswith(".md"))
    return {f"released-{Path(name).name}": git("show", f"{RELEASE}:{name}") for name in pages}


def examples():
    released, seen = released_pages(), set()
    if not released:
        skip = pytest.mark.skip(reason=f"git does not have the docs of release {RELEASE}")
        yield pytest.param("", frozenset(), id="released", marks=skip)
    current = {page.name: page.read_text(encoding="utf-8") for page in PAGES}
    for page, text in (current | released).items():
        blocks = runnable_blocks(text)
        for needs in sorted({block.needs for block in blocks}, key=sorted):
            code = script(blocks, needs)
            if (lines := (needs, *filter(None, code.splitlines()))) not in seen:
                seen.add(lines)
                marks = [pytest.mark.gpu] if "gpu" in needs else []
                yield pytest.param(code, needs, id="-".join([page, *sorted(needs)]), marks=marks)


def why_missing(need):
    if need == "ascend":
        from jax_softmax.ascend._diagnostics import unavailable_reason

        return unavailable_reason()
    return None if importlib.util.find_spec(need) else f"{need} is not installed"


@pytest.mark.parametrize(("code", "needs"), list(examples()))
def test_the_examples_run(code, needs, tmp_path):
    for need in needs - {"gpu"}:
        if reason := why_missing(need):
            pytest.skip(reason)
    environment = os.environ | {"PYTHONPATH": str(Path(jax_softmax.__file__).parent.parent)}
    if "gpu" not in needs:
        environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    (tmp_path / "page.py").write_text(code, encoding="utf-8")
    command = [sys.executable, "page.py"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_comments_choose_the_blocks():
    marks = ["", "<!-- needs: gpu, torch -->\n", "<!-- not run: a signature -->\n\n", ""]
    page = "".join(f"{mark}```python\nstep{n}()\n```\n" for n, mark in enumerate(marks))
    blocks = runnable_blocks(page + "```sh\nls\n```\n")
    assert script(blocks, {"gpu"}).split() == ["step0()", "step3()"]
    assert script(blocks, {"gpu", "torch"}).split() == ["step0()", "step1()", "step3()"]
    assert script(blocks, set()).splitlines()[-1] == page.splitlines()[-2]
    assert len(script(blocks, set()).splitlines()) == len(page.splitlines()) - 1
