import itertools

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qforest import QForestError
from qforest.tables.reading import read_table

WESTERN_CELLS = [
    *("Genève", "Åsa", "ÅÄÖ", "Gießen", "Cádiz", "Þórshöfn", "Tromsø", "Goiânia", "MALMÖ", "cœur", "é", "à"),
    *("€5", "£12", "20 °C", "5 µm", "m²", "½", "±2", "nº 3", "§ 3", "“ok”", "12\N{EN DASH}15", "1\xa0234", "Acme™"),
]
NON_LATIN_CELLS = {
    "cp1251": ["Новосибирск", "Казань", "Самара"],
    "cp1253": ["Ηράκλειο", "Λάρισα", "Ιωάννινα"],
    "cp1255": ["ירושלים", "חיפה", "נתניה"],
    "cp1256": ["الإسكندرية", "بغداد", "الدوحة"],
    "shift_jis": ["横浜市", "いわき市", "札幌市"],
    "gbk": ["天津市", "重庆市", "南京市"],
}


def format_sites(sites, separator=","):
    return "".join(f"{site}{separator}{cost}\r\n" for site, cost in [("site", "cost"), *zip(sites, itertools.count())])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_small_western_files_need_no_encoding(read_content, encoding):
    for index, cell in enumerate(WESTERN_CELLS):
        sites = [cell] * (1 + index % 3) + WESTERN_CELLS[: index % 2]
        table = read_content(format_sites(sites, ",;\t"[index % 3]).encode(encoding))
        assert table["site"].cells.to_list() == sites
        assert ["--encoding" in note for note in table.notes] == [True] * (encoding == "cp1252")


@given(st.text(st.characters(min_codepoint=0xA1, categories=["L", "S"]), min_size=1, max_size=6))
def test_utf_8_is_never_detected_as_another_encoding(tmp_path_factory, word):
    path = tmp_path_factory.getbasetemp() / "word.csv"
    path.write_bytes(f"site,cost\n{word},1\n".encode())
    assert read_table(path)["site"].cells.to_list() == [word]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_encoding_detection_scans_the_whole_file(read_content, encoding):
    assert read_content(format_sites(["Oslo"] * 40_000 + ["Tromsø"]).encode(encoding))["site"].cells[-1] == "Tromsø"


@pytest.mark.parametrize("encoding", NON_LATIN_CELLS)
def test_non_latin_code_pages_require_an_explicit_encoding(read_content, encoding):
    sites = NON_LATIN_CELLS[encoding] * 5
    content = format_sites(sites).encode(encoding)
    with pytest.raises(QForestError, match="--encoding"):
        read_content(content)
    table = read_content(content, encoding=encoding)
    assert (table["site"].cells.to_list(), table.notes) == (sites, ())


def test_a_misdecoded_column_name_is_reported_with_the_assumed_encoding(read_content):
    content = "site,cost,część\nBrno,1,2\n".encode("cp1250")
    with pytest.raises(QForestError, match="--encoding"):
        read_content(content)["część"]
    assert read_content(content, encoding="windows-1250")["część"].to_numbers().tolist() == [2]


@pytest.mark.parametrize(
    ("name", "encoding", "message"),
    [
        ("table.csv", "cp9999", "no text encoding named 'cp9999'"),
        ("table.csv", "base64", "no text encoding named 'base64'"),
        ("table.csv", "ascii", "not valid ascii"),
        ("table.xlsx", "cp1250", "only to text files"),
        ("table.parquet", "cp1250", "only to text files"),
    ],
)
def test_an_invalid_encoding_is_rejected(read_content, name, encoding, message):
    with pytest.raises(QForestError, match=message):
        read_content("site,cost\nKöln,1\n", name, encoding=encoding)


def test_an_encoding_is_rejected_for_a_data_frame():
    with pytest.raises(QForestError, match="only to text files"):
        read_table(pl.DataFrame({"cost": [1]}), encoding="cp1250")


def test_an_unquoted_decimal_comma_before_a_blank_last_cell_is_rejected(read_content):
    rows = 'site,cost,note\n"a,\nb",1,\n\nc,3,late\nd,4,\n'
    assert read_content(rows)["cost"].to_numbers().tolist() == [1, 3, 4]
    with pytest.raises(QForestError, match=r"Row 6 .* more cells than the header"):
        read_content(rows + "e,2,5,\n")


@pytest.mark.parametrize(
    ("last_rows", "row_count"),
    [("Total,7.5,30\n", 2), ("Summe,7.5,\n", 2), ("Subtotal,7.5,\nGrand total,7.5,\n", 2), ("Total,4,15\n", 3)],
)
def test_a_total_is_skipped_but_a_site_named_total_is_not(read_content, last_rows, row_count):
    assert len(read_content("site,cost,count\nShell,2.5,10\nEsso,5,20\n" + last_rows)) == row_count
