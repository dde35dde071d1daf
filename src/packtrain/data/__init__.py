"""From files to batches: read rows, recognise their format, render, tokenise, store, cut into steps and pack."""
