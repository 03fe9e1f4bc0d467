"""One campaign on several processes or machines: workers search, and one writer keeps."""
