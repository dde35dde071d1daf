"""From rows to documents: recognising a file's format, and reading its rows by it."""
