import csv
import json
import os
from pathlib import Path

import pytest

from cachewall.audit.outcome import Samples
from cachewall.audit.recorded import by_kind, read_trials
from cachewall.audit.statistics import compare, fisher
from cachewall.config.problems import SetupError
from tests.support.in_process import cachewall_in_process

PLAIN = "trial,seconds\nhit,0.25\nmiss,1.5\n"


def test_the_statistics_agree_with_their_definitions():
    found = compare(Samples(hits=[1, 2, 4], misses=[3, 5, 6]))
    assert (found.ks_statistic, found.auc) == pytest.approx((2 / 3, 8 / 9))
    assert (found.p_value, found.average_precision) == pytest.approx((6 / 20, (1 + 1 + 3 / 4) / 3))
    assert compare(Samples([1, 1], [1, 1])).average_precision == 0.5
    assert fisher(13, 0, 17) == pytest.approx(2.6e-6, rel=0.02)


@pytest.mark.outside_data
def test_the_published_results_of_gu_et_al_are_reproduced():
    if not (folder := os.environ.get("PAPER_TIMINGS")):
        pytest.skip("needs PAPER_TIMINGS: a folder of Gu et al.'s runs as trial,seconds files, and expected.csv")
    rows = list(csv.DictReader(Path(folder, "expected.csv").read_text().splitlines()))
    for row in rows:
        found = compare(by_kind(read_trials(Path(folder, row.pop("file")))))._asdict()
        assert [found[name] for name in row] == pytest.approx(list(map(float, row.values())), rel=1e-9, abs=0)
    assert rows


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        b"sep=;\nTrial;Seconds\nHit;0,25\n;\nMISS ;1,5E+00",
        b'Run of Monday,,\n\n"seconds","note","trial"\n"0,25","a, b",hit\r1.5,,miss,,\n',
    ],
)
def test_a_file_reads_the_same_as_a_spreadsheet_saves_it(tmp_path, data):
    (path := tmp_path / "run.csv").write_bytes(data)
    assert read_trials(path) == [("hit", 0.25), ("miss", 1.5)]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (PLAIN + "hti,1", r":4: the trial is 'hti'"),
        (PLAIN + "hit,", r":4: '' is not a number"),
        (PLAIN + "hit,-1", "not a number"),
        (PLAIN + "hit,0,5", "decimal comma"),
        ("hit,1\nmiss,2", "no header"),
        ("trial,seconds\nhit,1", "one hit and one miss"),
    ],
)
def test_a_row_that_cannot_be_read_is_never_dropped(tmp_path, text, reason):
    (path := tmp_path / "run.csv").write_text(text)
    with pytest.raises(SetupError, match=reason):
        read_trials(path)


@pytest.mark.parametrize(("count", "gap", "status"), [(30, 1, 1), (30, 0, 0), (5, 1, 3)])
def test_the_command_judges_a_file(tmp_path, count, gap, status):
    rows = (f"hit,{number / 100}\nmiss,{number / 100 + gap}\n" for number in range(count))
    (path := tmp_path / "run.csv").write_text("trial,seconds\n" + "".join(rows))
    done = cachewall_in_process("audit", "timing", "--from", path, "--json")
    assert (done.returncode, json.loads(done.stdout)["ks_statistic"]) == (status, gap)
