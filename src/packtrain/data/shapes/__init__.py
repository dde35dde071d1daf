"""From rows to documents: which columns mean what."""
