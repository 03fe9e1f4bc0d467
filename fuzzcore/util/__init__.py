"""Small helpers that every layer uses: for files, paths, numbers, progress and results."""
