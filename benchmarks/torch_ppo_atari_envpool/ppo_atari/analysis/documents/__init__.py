"""One document, for a terminal, a page, a spreadsheet and JSON."""
