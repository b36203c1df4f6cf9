"""Render an HTML page in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

PROBE_SCRIPT = """<script>addEventListener("load", () => { document.body.textContent = JSON.stringify({
  images: [...document.images].map(image => image.naturalWidth),
  fetched: performance.getEntriesByType("resource").length,
  overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
  links: [...document.links].map(link => Boolean(document.querySelector(link.hash))),
  text: document.body.innerText,
})})</script>"""


def inspect_in_chromium(page):
    """Return the page's image widths, resource count, horizontal overflow, link validity and text."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs Chromium")
    page.write_text(page.read_text(encoding="utf-8").replace("</body>", f"{PROBE_SCRIPT}</body>"), encoding="utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={page.parent / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *flags, "--window-size=600,900", "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))
