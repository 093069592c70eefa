"""Locates rows in the files that a query reads, and explains the errors of the reader itself."""
