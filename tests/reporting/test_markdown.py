from markdown_it import MarkdownIt

from qforest.reporting.markdown import save_markdown
from qforest.reporting.page import ReportTable, Section


def test_table_cells_round_trip_through_a_markdown_parser(tmp_path):
    table = ReportTable(["name", "mean"], [["a|*b*\n<i>", -1.5]], "Means.")
    save_markdown(tmp_path / "page.md", [Section("Title", [table])])
    html = MarkdownIt().enable("table").render((tmp_path / "page.md").read_text(encoding="utf-8"))
    assert "<td>a|*b* &lt;i&gt;</td>" in html
    assert '<td style="text-align:right">-1.5</td>' in html
