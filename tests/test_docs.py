import re

import pytest

from data_prep import Recipe
from pipeline.execute.profile import Profile
from pipeline.runtime.provenance import SOURCE
from pipeline.study.arms import StudySettings
from pipeline.train.config import RunConfig
from tests.commands import looped
from tests.release.stored import RELEASES

PAGES = [*sorted(SOURCE.glob("*.md")), *sorted(SOURCE.glob("docs/*.md"))]
SECTIONS = ("data", "train", "optim", "run")
KEYS = {
    "config": [f"{name}.{key}" for name in SECTIONS for key in RunConfig.model_fields[name].annotation.model_fields],
    "clusters": Profile.model_fields,
    "studies": StudySettings.model_fields,
    "data": Recipe.model_fields,
}


@pytest.mark.parametrize("page", KEYS)
def test_every_key_is_documented(page):
    text = (SOURCE / "docs" / f"{page}.md").read_text()
    assert [key for key in KEYS[page] if f"`{key}`" not in text and key != "format_version"] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], link


def test_the_command_and_the_changelog_agree_on_a_version_that_no_release_has_had(capsys):
    newest, *earlier = re.findall(r"(?m)^## (\d+\.\d+\.\d+)$", (SOURCE / "CHANGELOG.md").read_text())
    assert looped("--version") == 0
    assert capsys.readouterr().out == f"looped {newest}\n"
    assert newest not in earlier and earlier == [release.version for release in reversed(RELEASES)]
