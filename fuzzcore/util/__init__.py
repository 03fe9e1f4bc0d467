"""Small helpers that every layer uses: files, paths, typed numbers and results."""
