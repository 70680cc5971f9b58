"""Speed and memory, measured in one run. docs/benchmarks.md has the current figures."""
