"""Render results as HTML, Markdown, terminal text, plots and animations."""
