"""Whatever an arm is called, it stays text."""

import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from tests.report.simulated import ODD_NAMES, Simulated, write_study


class Cells(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def made(tmp_path, report):
    arms = [Simulated(name, ODD_NAMES[0], loops=(1, 2)) for name in ODD_NAMES]
    return report(write_study(tmp_path, arms, name="</title><script>"))


def test_html_markdown_and_csv(made):
    page = Cells(made.page)
    assert set(ODD_NAMES) <= set(page.texts)
    assert made.page.count("<script") == made.page.count("</script>") == 2, "the pairs' numbers, and the page's own"

    table = Cells(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(made.text("arms.md")))
    assert {" ".join(name.split()) for name in ODD_NAMES} <= set(table.texts)
    assert table.tags == {"p", "strong", "table", "thead", "tbody", "tr", "th", "td"}

    assert [row["arm"] for row in made.rows("arms")] == [f"'{n}" if n[0] in "=@" else n for n in ODD_NAMES]
    for path in made.folder.glob("*.csv"):
        texts = [value for row in made.rows(path.stem) for value in row.values() if isinstance(value, str)]
        assert not [text for text in texts if text.startswith(("=", "+", "-", "@"))], path.name


def test_latex_holds_only_our_own_commands(made):
    ours = "begin end centering small caption toprule midrule bottomrule textbf pm dag"
    escapes = "textbackslash textasciitilde textasciicircum textless textgreater textbar textasciigrave"
    for path in made.folder.glob("*.tex"):
        body = re.sub(r"^(% Needs|\\resizebox).*\n", "", made.text(path.name), flags=re.MULTILINE)
        assert set(re.findall(r"\\([a-zA-Z]+)", body)) <= {*ours.split(), *escapes.split()}
        bare = re.sub(r"\\.|\$-\$", "", body.replace(r"$\pm$", ""))
        assert not set(bare) & set("$%#_^~") and bare.count("{") + 1 == bare.count("}")
        assert len({line.count("&") for line in bare.splitlines() if "&" in line}) == 1
        assert not re.search(r"\\\\\s*[\[*]", body)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_latex_compiles(made):
    tables = "".join(rf"\input{{{path.name}}}\clearpage" for path in made.folder.glob("*.tex"))
    (made.folder / "paper.ltx").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{tables}\end{{document}}"
    )
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.ltx"], cwd=made.folder, capture_output=True, input=b"")
    assert done.returncode == 0, done.stdout.decode(errors="replace")
