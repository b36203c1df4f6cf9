"""The reader and the writer of tabular files: CSV, TSV, Parquet, workbooks and data frames."""
