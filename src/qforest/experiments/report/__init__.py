"""The outputs of a comparison: terminal and HTML sections, learning curves and CSV files."""
