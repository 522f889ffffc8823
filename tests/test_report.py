"""The report says what the benchmark's results say, losses and gaps included."""

import json
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("matplotlib")

from benchmarks import report

ROOT = Path(__file__).parent.parent


def case(name, times, targets=(), errors=(), width=8):
    """It moves as many bytes as a copy does in 100 microseconds."""
    about = {"function": "rms_norm", "dtype": "f32", "shape": [4, width], "layout": "dense"}
    outcome = {"times": times, "errors": dict.fromkeys(errors, "wrong"), "bytes": 300e6}
    return {"name": name, "targets": dict(targets)} | about | outcome


@pytest.fixture
def root(tmp_path):
    (tmp_path / "benchmarks/results").mkdir(parents=True)
    (tmp_path / "docs").mkdir()
    for page in report.PAGES:
        (tmp_path / page).write_bytes((ROOT / page).read_bytes())
    return tmp_path


def save(root, name, cases=(), figures=(), **changes):
    machine = {"gpu": "A GPU", "cuda": "13.0", "cores": 4, "date": "2000-01-01", "versions": {}}
    run = {"machine": machine, "copy": 3e6, "seed": 0, "cases": cases, "figures": figures}
    (root / f"benchmarks/results/{name}.json").write_text(json.dumps(run | changes))


def section(root, name):
    page = f"<!-- begin {name} -->\n<!-- end {name} -->"
    return report.fill(page, report.load(root / "benchmarks/results"))


@pytest.mark.parametrize("page", report.PAGES)
def test_the_pages_agree_with_the_results(page):
    text = (ROOT / page).read_text()

    fresh = report.fill(text, report.load(ROOT / "benchmarks/results"))

    assert text == fresh, "run: python -m benchmarks.report"


def test_a_case_is_judged_by_the_slower_of_our_times(root):
    times = {"ck/cupy": 100, "ck/torch": 125, "torch": 110, "cupy": 500}
    save(root, "large", [case("a", times, {"copy": 0.95, "torch": 0.97, "cupy": 0.97})])

    text = section(root, "large")

    assert "| a | **100** | 125 | 110 | 500 | 80% | 95% of copy, 0.97x PyTorch |" in text
    assert "| CuPy | 1 | 4.00x: **misses 6.00x** |" in text


def test_a_wrong_result_has_no_time(root):
    ours = case("a", {"ck/torch": 1, "torch": 200}, {"torch": 1}, errors=["ck/torch"])
    theirs = case("b", {"ck/torch": 100, "torch": 1}, {"torch": 1}, errors=["torch"])
    save(root, "graphs", [ours, theirs])

    text = section(root, "graphs")

    assert "| a | failed | **200** |  | **failed** |" in text
    assert "| b | **100** | failed | 100% |  |" in text
    assert "(#cuda-graphs) | 1 of 1 |" in section(root, "summary")


def test_the_headline_takes_geometric_means_over_the_cases_that_both_ran(root):
    first = case("a", {"ck/torch": 100, "torch": 100, "liger": 50}, {"copy": 0.9})
    second = case("b", {"ck/torch": 125, "torch": 500}, {"copy": 0.9})
    save(root, "large", [first, second])

    assert "#large-arrays) | 1 of 2 | 90% | 2.00x | 0.50x (1) |" in section(root, "headline")


def test_what_was_not_measured_is_named(root):
    save(root, "small", [case("relu f32 4096", {"ck/torch": 7, "torch": 7, "jax": 30})])

    assert "of the suite's" in section(root, "small")
    assert "cases; torch.compile; CuPy.\n" in section(root, "small")
    assert "Not measured." in section(root, "large")
    assert "(#large-arrays) | not measured |" in section(root, "summary")


def test_a_folded_table_leaves_its_misses_in_view(root):
    cases = [case(f"case {n}", {"ck/torch": 100 + n}, {"copy": 0.79}) for n in range(29)]
    save(root, "layouts", cases)

    in_view, folded = section(root, "layouts").split("<details>")

    assert "2 of 29" in in_view and in_view.index("case 28") < in_view.index("case 27")
    assert in_view.count("| case ") == 2 and folded.count("| case ") == 29


def test_each_seed_is_summarised_at_its_own_copy_rate(root):
    slow = case("slow", {"ck/cupy": 200, "torch": 400, "cupy": 100})
    save(root, "random-1", [slow], seed=1)
    save(root, "random-2", [case("quick", {"ck/torch": 50, "torch": 100})], seed=2, copy=6e6)

    _, first, second = section(root, "random").split("**Seed ")

    assert "50%: **misses 95%**" in first and "CuPy arrays | 1 | 0.50x | 0.50x | 1 |" in first
    assert "100%: meets 95%" in second and "tensors | 1 | 2.00x | 2.00x | 0 |" in second


def test_a_run_needs_no_copy_rate(root):
    model = {"name": "a", "times": {"torch": 3e3, "ck/torch": 2e3}, "errors": {}, "bytes": None}
    save(root, "models", [model | {"targets": {"torch": 1}}], copy=None)

    report.write(root)

    assert "| a | **2,000** | 3,000 |  |" in (root / "docs/performance.md").read_text()
    assert "#whole-models) | 0 of 1 |  | 1.50x |" in (root / "README.md").read_text()


def test_a_figure_over_its_limit_is_marked(root):
    figures = [
        {"name": name, "value": 12.5, "unit": "ms", "limit": limit}
        for name, limit in [("a", 10), ("b", 20), ("c", None)]
    ]
    save(root, "costs", figures=figures)

    rows = "| a | 12.5 ms | **misses 10 ms** |\n| b | 12.5 ms | 20 ms |\n| c | 12.5 ms |  |"
    assert rows in section(root, "costs")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [("large", {"machine": {"gpu": None}}, "not measured on a GPU"), ("other", {}, "no suite")],
)
def test_a_file_that_does_not_belong_is_refused(root, name, changes, message):
    save(root, name, **changes)

    with pytest.raises(ValueError, match=message):
        report.write(root)


def test_writing_again_changes_nothing_and_keeps_the_prose(root):
    cases = [case(f"width {n}", {"ck/torch": 100, "jax": 200}, width=n) for n in (64, 8)]
    save(root, "large", cases)
    save(root, "widths", cases)

    def written():
        report.write(root)
        return {path.name: path.read_text() for path in root.rglob("*") if path.is_file()}

    files = written()

    assert files == written()
    assert "jax.jit" in files["large.svg"] and "rms_norm f32" in files["widths.svg"]
    assert "## Method" in files["performance.md"] and "| width 64 |" in files["performance.md"]
