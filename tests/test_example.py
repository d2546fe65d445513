import re
import subprocess
import sys
import time

import numpy as np
import pytest

from examples import movielens
from tests import cases

pytestmark = pytest.mark.host_only

RATINGS = "userId,movieId,rating,timestamp\n7,30,4.0,1\n7,1200,3.5,2\n2,30,4.5,3\n2,5,1.0,4\n"
MOVIES = 'movieId,title,genres\n5,"Léa, The",Drama|Comedy\n30,B,(no genres listed)\n1200,C,Drama\n'


def semicolons(text):
    return text.replace(",", ";").replace(".", ",")


def read(folder, ratings=RATINGS, movies=MOVIES, encoding="utf-8"):
    (folder / "ratings.csv").write_bytes(ratings.encode(encoding))
    if movies is not None:
        (folder / "movies.csv").write_bytes(movies.encode(encoding))
    return movielens.read(folder / "ratings.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
@pytest.mark.parametrize(
    "resave",
    [
        str,
        str.upper,
        semicolons,
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", ", "),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", ",\n"),
        lambda text: text.replace("\n", "\n\n,,\n  \n"),
        lambda text: text.replace("Id", " ID").strip(),
        lambda text: "Films, as exported\n\n" + text,
    ],
)
def test_files_as_people_save_them(tmp_path, resave, encoding):
    data = read(tmp_path, resave(RATINGS), resave(MOVIES), encoding)
    assert data.users.tolist() == [1, 1, 0, 0]
    assert data.items.tolist() == [1, 2, 1, 0]
    assert data.liked.tolist() == [True, False, True, False]
    assert data.genres.tolist() == [[0, 1], [-1, -1], [1, -1]]


def test_genres_are_optional(tmp_path, capsys):
    assert read(tmp_path, movies=None).genres.tolist() == [[-1]] * 3
    assert "without genres" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "header line that names userId, movieId, rating"),
        (RATINGS.split("\n", 1)[1], "starts with '7,30"),
        (RATINGS.split("\n")[0], "expected rows under the header"),
        (RATINGS.replace("3.5", "good"), "line 3: expected a rating from 0 to 5.*got 'good'"),
        (RATINGS.replace("3.5", "35"), "line 3: expected a rating from 0 to 5"),
        (RATINGS.replace("3.5", ""), "line 3: .*got nothing"),
        (RATINGS.replace("3.5", "3,5"), "line 3: expected 4 fields, got more"),
        (RATINGS.replace("1200", '"1,200"'), "line 3: expected a whole number for movieId"),
    ],
)
def test_files_that_cannot_be_read(tmp_path, text, message):
    with pytest.raises(movielens.DataError, match=message):
        read(tmp_path, text)


def final_auc(*arguments, **environment):
    output = cases.run_python("examples/train_recommender.py", *arguments, **environment).stdout
    return float(re.fullmatch(r"held-out AUC (0\.\d{4})", output.splitlines()[-1])[1])


@pytest.mark.subprocess
def test_it_learns_generated_data_in_memory_and_in_a_store_after_a_kill(tmp_path):
    command = [sys.executable, "examples/train_recommender.py", "--store", tmp_path]
    with subprocess.Popen(command, cwd=cases.ROOT, stderr=subprocess.DEVNULL) as child:
        while child.poll() is None and not (tmp_path / f"dense-{2 * 528}.npz").exists():
            time.sleep(0.005)
        child.kill()
    output = cases.run_python(*command[1:]).stdout
    assert "resuming at step" in output
    in_memory = final_auc()
    assert in_memory > 0.82 and abs(float(output.split()[-1]) - in_memory) <= 0.002


@pytest.mark.subprocess
def test_it_reports_sizes_and_auc_before_and_after_quantizing():
    output = cases.run_python(
        "examples/train_recommender.py", "--epochs=1", "--quantize=int4"
    ).stdout
    found = re.findall(r"(\w+) tables: ([\d,]+) bytes, held-out AUC (0\.\d{4})", output)
    rows = 3000 + 2000 + 18
    assert [line[:2] for line in found] == [
        ("float32", f"{rows * 128:,}"),
        ("int4", f"{rows * 20:,}"),
    ]
    assert abs(float(found[0][2]) - float(found[1][2])) < 0.02
    assert output.splitlines()[-1] == f"held-out AUC {found[1][2]}"


@pytest.mark.subprocess
def test_it_learns_from_a_file_on_one_device_or_more(tmp_path):
    data = movielens.generate(0, users=60, items=50, count=8000)
    rows = np.stack([data.users + 1, data.items * 7, np.where(data.liked, 4, 3)], axis=1)
    path = tmp_path / "ratings.csv"
    np.savetxt(path, rows, "%d", ",", header="userId,movieId,rating", comments="")
    alone = final_auc("--ratings", path, "--epochs", 40)
    assert alone > 0.75
    shared = final_auc("--ratings", path, "--epochs", 40, "--devices", 2, JAX_PLATFORMS="cpu")
    assert abs(shared - alone) <= 0.002


@pytest.mark.subprocess
def test_a_missing_file_is_a_message(tmp_path):
    result = cases.run_python(
        "examples/train_recommender.py", "--ratings", tmp_path / "no", check=False
    )
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(f"error: {tmp_path / 'no'}")
