import runpy
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "scripts" / "generate_op_table.py"


def test_generated_op_tables_are_current():
    files = runpy.run_path(str(SCRIPT))["generate_files"]()
    stale = [path.name for path, text in files.items() if path.read_text("utf-8") != text]
    assert not stale, f"{stale} are out of date: run python scripts/generate_op_table.py"
