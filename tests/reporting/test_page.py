import base64
import io
import re

from matplotlib.figure import Figure
from PIL import Image

from qforest.reporting.page import Plot, ReportTable, Section, print_sections, save_page

MARKUP = '<b x="1">[red]&'


def make_sections(text):
    plot = Plot("empty", Figure(figsize=(2, 1)), text)
    return [Section(text, [text, ReportTable([text, "mean"], [[text, 1.5]], text), plot])] * 4


def test_html_markup_is_escaped(tmp_path):
    save_page(tmp_path / "page.html", MARKUP, make_sections(MARKUP), summary=MARKUP)
    html = (tmp_path / "page.html").read_text()
    assert "<b " not in html
    assert html.count("&lt;b x=&#34;1&#34;&gt;[red]&amp;") == 3 + 4 * 8


def test_plots_are_embedded_as_data_urls(tmp_path):
    save_page(tmp_path / "page.html", "Title", make_sections("words"))
    links = re.findall(r'(?:src|href)="([^#].*?)"', (tmp_path / "page.html").read_text())
    images = [Image.open(io.BytesIO(base64.b64decode(link.removeprefix("data:image/png;base64,")))) for link in links]
    assert [image.width / image.height for image in images] == [2] * 4


def test_terminal_output_does_not_interpret_markup(capsys):
    print_sections(make_sections(MARKUP)[:1])
    output = capsys.readouterr().out
    assert output.count(MARKUP) == 5
    assert "1.5" in output
