"""The benchmark saves its figures, and the manual's tables are made from them."""

import re

import pytest

from benchmarks import output, page, results
from benchmarks.measure import Row, race
from benchmarks.report import GROUPS


def test_the_page_shows_the_saved_figures_of_every_group():
    text, saved = page.PAGE.read_text(encoding="utf-8"), results.read()
    assert page.with_tables(text, saved) == text, "run python -m benchmarks.page"
    shown = [name for _, names in page.TABLE.findall(text) for name in names.split()]
    assert sorted(shown) == sorted([*GROUPS, "vllm", "machines"])
    assert not re.search("target|missed", text, re.IGNORECASE)
    assert {name for groups in saved.values() for name in groups} <= set(shown)


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.setattr(results, "FOLDER", tmp_path / "results")
    monkeypatch.setattr(page, "PAGE", tmp_path / "page.md")
    monkeypatch.setattr(output, "machine_limits", lambda: (1, 1))
    page.PAGE.write_text("Before.\n\n<!-- table: a b -->\n\nAfter.\n")

    def run(stem, save=True, resume=False, hardware="a processor", versions="1", **groups):
        monkeypatch.setattr(output, "_hardware", lambda: (stem, hardware))
        monkeypatch.setattr(output, "_versions", lambda: versions)
        output.run(groups, save, resume)

    return run


def test_partial_and_interrupted_runs_add_to_the_saved_figures(run):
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
        "| Work | Peer | Ours, AVX2 | Peer, AVX2 | Ratio | Ours, AVX-512 | Peer, AVX-512 | Ratio |",
        "| --- | --- | --- | --- | --- | --- | --- | --- |",
        "| Decode | SDPA | 4 s | 2 s | **0.50** | 1 s | 2 s | **2.00** |",
        "| Peak |  | 3 MiB |  |  |  |  |  |",
        "| Growth | half | 3 s | 2 s | **1.50** ↓ |  |  |  |",
        "",
        "After.",
    ]


def taking(seconds):
    return lambda: [race("Decode", seconds, "SDPA", 1, None)]


def saved_times():
    return {name: group["rows"][0]["ours"] for name, group in results.read()["avx2"].items()}


def test_a_run_outlasts_a_failed_group_and_resumes_with_it(run, capsys):
    def broken():
        yield from taking(1)()
        raise AssertionError("the results disagree")

    with pytest.raises(SystemExit, match=r"failed: a$"):
        run("avx2", a=broken, b=taking(1))
    assert saved_times() == {"b": "1 s"} and "the results disagree" in capsys.readouterr().err
    run("avx2", resume=True, a=taking(2), b=taking(2))
    assert saved_times() == {"a": "2 s", "b": "1 s"}
    run("avx2", resume=True, versions="2", b=taking(3))
    assert saved_times() == {"a": "2 s", "b": "3 s"}


def test_a_column_holds_the_figures_of_one_machine(run):
    run("avx2", a=taking(1), b=taking(1))
    run("avx2", resume=True, hardware="another", b=taking(2))
    assert saved_times() == {"b": "2 s"}
