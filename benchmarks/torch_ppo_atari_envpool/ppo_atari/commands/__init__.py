"""One module for each subcommand. Each has `run(words)`, and loads torch only when it must."""
