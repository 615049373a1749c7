import re
import runpy
from pathlib import Path


def test_the_porting_table_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "porting.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run `python docs/porting.py`"


def test_the_readme_counts_the_bugs_as_the_table_does():
    root = Path(__file__).parents[2]
    counts = runpy.run_path(str(root / "docs" / "porting.py"))["bug_counts"]()
    claim = r"\[{total} bugs\].*or fixed {confirmed}, and {reported} more are reported.*other {ours} are"
    assert re.search(claim.format(**counts), (root / "README.md").read_text("utf-8"), re.DOTALL)
