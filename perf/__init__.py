"""The speed harness behind `make perf` and `make perf-gpu`. See docs/performance.md."""
