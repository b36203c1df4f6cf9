"""Infrastructure: compilation, random streams, settings, files and exceptions."""

GC_THRESHOLD = 200_000  # for qforest's own processes. At the default, imports and compilation trigger repeated scans
