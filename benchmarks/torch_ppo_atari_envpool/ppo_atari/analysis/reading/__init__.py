"""Finding stored runs, and reading them into one table with a row for each process."""
