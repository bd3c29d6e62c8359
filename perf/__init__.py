"""The speed harness behind `make perf`, `make perf-gpu` and `make perf-verdicts`."""
