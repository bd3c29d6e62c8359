import re

import pytest
import torch

import ppo_atari
from ppo_atari import Config
from ppo_atari.commands.bench import BenchOptions
from ppo_atari.config.options import describe
from support import ROOT, SHORT, lines_in, result_in

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [x for page in PAGES for x in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)]


@pytest.mark.parametrize("number", range(max(1, len(EXAMPLES))))
def test_the_examples_run(number, tmp_path):
    exec(EXAMPLES[number], {})
    assert list(tmp_path.glob("runs/*/model.pt"))


def test_every_flag_is_documented():
    page = (ROOT / "docs/reference.md").read_text().replace("`--no-", "`--")
    options = [*describe(Config).values(), *describe(BenchOptions).values()]
    assert [option.label for option in options if f"`{option.label}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def keys_in(value):
    """At any depth, without those that are names of flags or of tensors."""
    for key, item in value.items():
        yield key
        if isinstance(item, dict) and key not in (
            "config",
            "variables",
            "errors",
            "tolerances",
            "phases",
        ):
            yield from keys_in(item)


def test_every_stored_key_and_phase_is_documented():
    flags = {"max_episode_steps": 5, "target_return": 9, "self_check": True}
    out = ppo_atari.train(Config(**SHORT | flags, checkpoint_every=9)).output_dir
    stored = [result_in(out), lines_in(out)[0], lines_in(out, "episodes.jsonl")[0]]
    keys = {key for content in stored for key in keys_in(content)}
    keys |= set(torch.load(out / "checkpoint.pt"))
    formats, reports = (
        (ROOT / f"docs/{name}.md").read_text() for name in ("reference", "measurement")
    )
    assert [key for key in keys if f"`{key}`" not in formats] == []
    assert [phase for phase in stored[1]["phases"] if f"| `{phase}` |" not in reports] == []


def test_the_changelog_starts_with_this_version():
    versions = re.findall(r"(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text())
    assert versions[0] == ppo_atari.__version__
