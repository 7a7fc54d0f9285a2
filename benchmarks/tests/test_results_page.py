import json

import yaml

from benchmarks import stored
from benchmarks.results_page import commands, page
from covnet.cli.arguments import make_parser
from covnet.config.settings import Settings
from tests.runs import ROOT


def test_every_row_of_the_results_has_valid_settings():
    plan = yaml.safe_load((ROOT / "benchmarks" / "results.yaml").read_text(encoding="utf-8"))
    for table in plan["tables"]:
        for command in commands(table):
            words = command.partition(" ; ")[0].split()
            args, overrides = make_parser().parse_known_args(words)
            model = Settings(args.config, overrides).model
            assert model["backbone"] or model["branches"]


def test_the_results_page_shows_the_stored_figures():
    plan = yaml.safe_load((ROOT / "benchmarks" / "results.yaml").read_text(encoding="utf-8"))
    figures = json.loads((ROOT / "benchmarks" / "results.json").read_text(encoding="utf-8"))
    assert (ROOT / "docs/results/papers.md").read_text(encoding="utf-8") == page(plan, figures)


def test_every_other_table_of_the_results_is_a_stored_one_and_stands_once():
    pages = [p.read_text("utf-8") for p in stored.PAGES.glob("*.md") if p.name != "papers.md"]
    for text in pages:
        assert stored.filled(text) == text
        assert "| ---" not in stored.PLACE.sub("", text)
    shown = [name for text in pages for name in stored.PLACE.findall(text)]
    assert sorted(shown) == sorted(file.stem for file in stored.FOLDER.glob("*.json"))
