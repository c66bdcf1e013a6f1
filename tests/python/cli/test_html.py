import re
from html.parser import HTMLParser

from harness.tools import Program, trace_path
from ridgeline._cli.bench import floor, timing

HOSTILE = "</td><script>alert(1)</script>[bold]$\\frac$:smile:\x1b[2J"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))
        assert not {"script", "img", "link", "iframe"} & set(self.tags)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert all(value.startswith("#") for name, value in attributes if name.endswith(("href", "src")))

    def handle_data(self, data):
        self.text += data


def test_every_command_has_both_charts(command, tmp_path, monkeypatch):
    monkeypatch.setattr(floor, "ceilings_of", lambda *_: floor.OPTIMISTIC)
    monkeypatch.setattr(timing, "_CPU_REST_SECONDS", 0)
    run, page = tmp_path / "run.json", tmp_path / "page.html"
    for arguments in [
        ("bench", "linear", "--match", "512x512x512", "--device", "cpu", "--json"),
        ("compare", run, run),
        ("simulate", "sd15"),
        ("explain", trace_path("resnet50")),
    ]:
        output = command(*arguments, "--html", page).out
        if arguments[0] == "bench":
            run.write_text(output)
        read = Page(page)
        assert (read.tags.count("svg"), "table" in read.tags) == (2, True)
        assert ("Roofline" in read.text, "Time by class" in read.text) == (True, True)


def test_names_from_a_trace_stay_text(command, tmp_path):
    program = Program(card=HOSTILE)
    for _ in range(3):
        program.call(HOSTILE, [[4]], 1)
    shown = HOSTILE.replace("\x1b", "\\x1b")
    for tool in ("explain", "simulate"):
        output = command(
            tool, program.save(tmp_path / "trace"), "--device", "h100", "--html", tmp_path / "page"
        ).out
        assert (shown in output, "\x1b" in output) == (True, False)
        assert shown in Page(tmp_path / "page").text


def test_a_page_that_cannot_be_written(command, tmp_path):
    assert "cannot write" in command.error("bench", "--html", tmp_path / "absent/page")
    trace = Program().save(tmp_path / "trace")
    assert "would overwrite the input" in command.error("explain", trace, "--html", trace)


def test_findings_come_first_points_have_names_and_a_class_keeps_its_colour(command, tmp_path):
    colours = []
    for arguments in (("explain", trace_path("bias_as_matrix")), ("simulate", "sd15")):
        command(*arguments, "--html", tmp_path / "page")
        page = (tmp_path / "page").read_text("utf-8")
        legend = page[: page.index(">other GEMM</text>")]
        colours.append(re.findall("fill: (#[0-9a-f]{6})", legend)[-1])
        if arguments[0] == "explain":
            assert page.index("unfused_epilogue") < page.index("<svg")
            assert "aten::addmm" in page[page.rindex("<svg") : page.rindex("</svg>")]
    assert colours[0] == colours[1]
