"""Finished runs as one table, and the one policy by which every command judges its rows."""
