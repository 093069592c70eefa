"""Renders manifests as terminal, HTML, JSON, JUnit and GitHub reports, without unpickling."""
