"""Writing a run's output folder, and opening it again to resume the run or use its weights."""
