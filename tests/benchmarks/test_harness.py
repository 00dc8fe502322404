"""A missed target fails its script, and `make bench` runs all that the docs cite. Nothing is timed here."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BENCHMARKS = ROOT / "benchmarks"


def run_script(code):
    command = [sys.executable, "-c", f"from harness import *\n{code}"]
    return subprocess.run(command, cwd=BENCHMARKS, capture_output=True, text=True)


def benchmarks_of_make():
    command = ["make", "-s", "--eval", "names: ; @echo $(BENCHMARKS)", "names"]
    return set(subprocess.check_output(command, cwd=ROOT, text=True).split())


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("2, at_least=2", 0),
        ("2, at_most=2", 0),
        ("1.9, at_least=2", 1),
        ("2.1, at_most=2", 1),
        ("float('nan'), at_most=2", 1),
    ],
)
def test_a_miss_fails_the_script_after_the_rest_has_run(arguments, status):
    ended = run_script(
        f"def main():\n verdict('first', {arguments})\n verdict('last', 1, at_most=1)\nrun_benchmark(main)"
    )
    assert (ended.returncode, ended.stderr) == (status, "Missed: first\n" * status)
    assert "met    last" in ended.stdout


def test_a_verdict_that_could_not_fail_the_script_is_refused():
    assert "RuntimeError" in run_script("verdict('outside', 1, at_most=2)").stderr
    assert "TypeError" in run_script("run_benchmark(lambda: verdict('no target', 1))").stderr


def test_make_bench_runs_every_script_that_the_docs_cite_with_no_flags_needed():
    manual = "\n".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    cited = re.findall(r"python benchmarks/(\w+)\.py([^`\n]*)", manual)
    assert {name for name, _ in cited} - benchmarks_of_make() == {"mlperf"}  # too large for most machines
    assert benchmarks_of_make() <= {name for name, _ in cited}
    assert [words for _, words in cited if "--" in words] == []


def test_a_benchmark_draws_every_image_in_the_docs():
    scripts = "\n".join((BENCHMARKS / f"{name}.py").read_text() for name in benchmarks_of_make())
    assert {image.name for image in ROOT.glob("docs/images/*")} == set(
        re.findall(r'IMAGES / "(.*?)"', scripts)
    )
