"""The manual's examples, run as a reader would run them.

A fenced block with a title is a file. In a `console` block each `$` line is a command, and the
lines after it must appear in its output, where `...` stands for any text.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```console" in p.read_text()], ids=lambda p: p.name
)
def test_examples(page, tmp_path, write, executable):
    env = {**os.environ, "PATH": f"{Path(executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, title, body in BLOCK.findall(page.read_text()):
        if title:
            write(title, body)
        if language != "console":
            continue
        for step in re.split(r"^\$ ", body, flags=re.MULTILINE)[1:]:
            command, *expected = step.splitlines()
            done = subprocess.run(
                command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True
            )
            output = done.stdout + done.stderr
            shows_failure = re.search("FAILED|[1-9] distinct failure", step)
            assert done.returncode == int(bool(shows_failure)), f"{command}\n{output}"
            for line in expected:
                pattern = ".*".join(map(re.escape, line.strip().split("...")))
                assert re.search(pattern, output), f"{command}\nlacks: {line}\n{output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_ops_pages_are_current(cli, tmp_path):
    def pages(folder):
        files = [folder / "ops.md", *folder.glob("ops/*")]
        return {file.name: file.read_text() for file in files}

    assert cli("ops", "--manual", tmp_path / "ops.md").code == 0
    assert pages(ROOT / "docs") == pages(tmp_path), "run: opcase ops --manual docs/ops.md"
