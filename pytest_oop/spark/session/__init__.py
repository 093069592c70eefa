"""The state and connections of one Spark session, shared by RDDs and DataFrames."""
