"""A JSON file cache for measurements, which makes a benchmark resumable."""

import json


def compute_cached(path, measure):
    """Return the JSON value stored at `path`, after storing `measure()` there if the file is missing."""
    if not path.exists():
        result = measure()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))
    return json.loads(path.read_text())
