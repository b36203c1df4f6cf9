import pytest

from qforest.tables.reading import read_table


@pytest.fixture
def read_content(tmp_path):
    """Return a function that writes text or bytes to a file and reads it, expecting the columns `site` and `cost`."""

    def write_and_read(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, ["site", "cost"], **options)

    return write_and_read
