"""Text and progress bars for the terminal."""
