"""Starting the processes of a workload, and what a launcher tells them."""
