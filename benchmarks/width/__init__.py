"""Scalability benchmarks: the time and peak memory of every command and public function, at three input sizes."""
