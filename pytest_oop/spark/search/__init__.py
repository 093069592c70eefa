"""Finds the rows on which Spark itself raised an error, by running queries over the query model."""
