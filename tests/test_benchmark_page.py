"""The benchmark saves its figures, and the manual's tables are made from them."""

import pytest

from benchmarks import output, page, results
from benchmarks.measure import Row, race
from benchmarks.report import GROUPS


def test_the_page_shows_the_saved_figures_of_every_group():
    text, saved = page.PAGE.read_text(encoding="utf-8"), results.read()
    assert page.with_tables(text, saved) == text, "run python -m benchmarks.page"
    shown = [name for _, names in page.TABLE.findall(text) for name in names.split()]
    assert sorted(shown) == sorted([*GROUPS, "vllm", "machines"])
    assert {name for groups in saved.values() for name in groups} <= set(shown)


def test_partial_and_interrupted_runs_add_to_the_saved_figures(monkeypatch, tmp_path):
    monkeypatch.setattr(results, "FOLDER", tmp_path / "results")
    monkeypatch.setattr(page, "PAGE", tmp_path / "page.md")
    monkeypatch.setattr(output, "machine_limits", lambda: (1, 1))
    page.PAGE.write_text("Before.\n\n<!-- table: a b -->\n\nAfter.\n")

    def run(stem, save=True, **groups):
        monkeypatch.setattr(output, "_hardware", lambda: (stem, "a processor"))
        output.run(groups, save)

    def interrupted():
        yield race("Unfinished", 1, "SDPA", 1, None)
        raise KeyboardInterrupt

    memory = [Row("Peak", "3 MiB", "64 MiB", 3 / 64, 1, True), race("Growth", 3, "half", 2, 2, at_most=True)]
    run("avx2", a=lambda: [race("Decode", 9, "SDPA", 9, 7)], b=lambda: memory)
    with pytest.raises(KeyboardInterrupt):
        run("avx2", a=lambda: [race("Decode", 4, "SDPA", 2, 7)], b=interrupted)
    run("avx512", a=lambda: [race("Decode", 1, "SDPA", 2, 7)], b=list)
    run("avx512", save=False, a=lambda: [race("Decode", 5, "SDPA", 5, 7)])
    assert page.PAGE.read_text(encoding="utf-8").splitlines() == [
        "Before.",
        "",
        "<!-- table: a b -->",
        "",
        "| Work | Peer | AVX2: ours; peer; ratio | AVX-512: ours; peer; ratio |",
        "| --- | --- | --- | --- |",
        "| Decode | SDPA | 4 s; 2 s; **0.50** | 1 s; 2 s; **2.00** |",
        "| Peak |  | 3 MiB |  |",
        "| Growth | half | 3 s; 2 s; **1.50** ↓ |  |",
        "",
        "After.",
    ]
