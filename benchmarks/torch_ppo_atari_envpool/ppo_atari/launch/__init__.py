"""Reading a workload's YAML file, and starting its processes as milabench would."""
