"""From a location to rows: finding files, fetching them, and one reader for each file type."""
