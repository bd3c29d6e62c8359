"""One run: planning, the loop, the probe and evaluation."""
