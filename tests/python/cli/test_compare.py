import json

import pytest

from harness.process import python
from harness.tools import Program, trace_path

STEADY, NOISY = [10, 10.1, 9.9, 10, 10.05], [7, 13, 10, 8, 12]


def run_file(path, cases, card="card"):
    document = {
        "format": "ridgeline-bench",
        "format_version": 1,
        "device": {"name": card},
        "ceilings": {"flops_per_second": 1e12, "read_bytes_per_second": 1e11},
        "cases": [
            {"suite": "linear", "group": "large", "name": name, "measure": measure, "correct": bool(samples)}
            | {"samples_us": {"ridgeline": samples} if samples else {}}
            for name, measure, samples in cases
        ],
    }
    path.write_text(json.dumps(document))
    return path


@pytest.mark.parametrize(
    ("before", "after", "verdict", "status"),
    [
        (STEADY, [time + 1 for time in STEADY], "slower", 1),
        (STEADY, [time - 1 for time in STEADY], "faster", 0),
        (NOISY, [time + 1 for time in NOISY], "same", 0),
        ([10] * 5, [10.1] * 5, "same", 0),
        ([10], [20], "too few samples", 0),
        (STEADY, [], "wrong", 1),
    ],
)
def test_verdicts(command, tmp_path, before, after, verdict, status):
    paths = [
        run_file(tmp_path / side, [("x", "device", samples)])
        for side, samples in (("a", before), ("b", after))
    ]
    assert command.json("compare", *paths, status=status)["cases"][0]["verdict"] == verdict
    assert f"1 {verdict}." in command("compare", *paths, status=status).out


def test_host_and_device_time_stay_apart(command, tmp_path):
    a = run_file(tmp_path / "a", [("x", "device", STEADY), ("x", "host", STEADY), ("old", "host", STEADY)])
    b = run_file(
        tmp_path / "b", [("x", "host", [12.5] * 3), ("x", "device", STEADY), ("new", "host", STEADY)], "other"
    )
    got = command.json("compare", a, b, status=1)
    assert [case["verdict"] for case in got["cases"]] == ["same", "slower", "only in A", "only in B"]
    assert (got["cases"][1]["change_us"], got["cases"][1]["change_percent"]) == (2.5, 25)
    text = command("compare", a, b, "--threshold", 30).out
    assert (
        text.index("The cards differ: card and other") < text.index("device time") < text.index("host time")
    )


def test_bad_input(command, tmp_path):
    a, b = (run_file(tmp_path / name, [(name, "device", STEADY)]) for name in "ab")
    assert "no case in common" in command.error("compare", a, b)
    assert "only one is a trace" in command.error("compare", a, trace_path("misaligned"))
    assert "percentage" in command.error("compare", a, a, "--threshold", "nan")
    b.write_text(a.read_text().replace('"format_version": 1', '"format_version": 99'))
    assert "format version 99" in command.error("compare", a, b)


def test_two_traces(command, tmp_path):
    before, after = Program(), Program(card="A card with no profile")
    for _ in range(4):
        before.gemm(microseconds=200)
        before.call("aten::relu", [[4096, 4096]], 25)
        after.gemm(microseconds=250)
    paths = before.save(tmp_path / "a"), after.save(tmp_path / "b")
    got = command.json("compare", *paths, status=1)
    assert [(case["group"], case["verdict"]) for case in got["cases"]] == [
        ("aten::mm", "slower"),
        ("aten::relu", "only in A"),
    ]
    assert (got["a"]["classes"], got["b"]["classes"]) == (
        {"other GEMM": 0.8, "elementwise": 0.1},
        {"other GEMM": 1},
    )
    assert (
        "0.900 ms in A, and 1.000 ms in B"
        in command("compare", *paths, "--html", tmp_path / "page", status=1).out
    )


def test_a_card_s_name_in_an_ascii_locale(tmp_path, monkeypatch):
    for name, value in {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}.items():
        monkeypatch.setenv(name, value)
    paths = [
        run_file(tmp_path / side, [("x", "device", STEADY)], card)
        for side, card in (("a", "Carte \xe9"), ("b", "b"))
    ]
    finished = python("-m", "ridgeline", "compare", *paths, "--html", tmp_path / "page")
    assert (finished.returncode, "1 same" in finished.stdout) == (0, True), finished.stderr
    assert "Carte \xe9" in (tmp_path / "page").read_text("utf-8")
