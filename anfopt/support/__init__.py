"""Plumbing that knows nothing of graphs: files, sizes, suggestions and this machine's memory."""
