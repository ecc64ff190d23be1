"""One reader for each family of file formats. Libraries parse the bytes, and readers assign no meaning."""
