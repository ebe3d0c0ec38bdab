"""What the command does without, each time in a fresh process."""

import subprocess
import sys
import zipfile

import pytest

WHOLE_LIBRARY = ["keras", "tensorflow", "sklearn"]
FOR_OTHER_CASES = "matplotlib jinja2 rich ai_edge_litert arro3 python_calamine chardet clevercsv"


@pytest.fixture
def run(tmp_path):
    (tmp_path / "t.csv").write_text("label,prediction\n" + "0,0.25\n1,0.75\n" * 50)

    def run(line, missing):
        code = (
            f"import runpy, sys; sys.modules.update(dict.fromkeys({missing})); "
            f"sys.path[:] = {sys.path}; runpy.run_module('keras_pacbayes')"
        )
        command = [sys.executable, "-c", code, *line.split()]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        return done.returncode, done.stderr

    return run


@pytest.mark.parametrize("flags", ["--max-risk 0.2", "--metrics auc"])
def test_a_table_of_predictions_needs_few_libraries(run, flags):
    assert run(f"certify t.csv {flags}", [*WHOLE_LIBRARY, *FOR_OTHER_CASES.split()]) == (0, "")
    assert run("report certificate.json t.csv", WHOLE_LIBRARY) == (0, "")


def test_a_keras_file_says_what_to_install(run, tmp_path):
    zipfile.ZipFile(tmp_path / "model.keras", "w").close()
    status, error = run("certify model.keras t.csv", WHOLE_LIBRARY)
    assert (status, "A .keras file needs keras" in error, "pip install ." in error) == (
        2,
        True,
        True,
    )
