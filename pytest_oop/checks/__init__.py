"""Checks for bugs that raise no error, and searches for the inputs that cause a wrong output."""
