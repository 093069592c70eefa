"""Runs operators over records, and captures their failures inside the task."""
