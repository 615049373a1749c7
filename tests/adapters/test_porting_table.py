import runpy
from pathlib import Path


def test_the_porting_table_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "porting.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run `python docs/porting.py`"
