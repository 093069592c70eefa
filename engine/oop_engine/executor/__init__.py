"""The code that wraps user functions in the Python workers of real Spark and Sail."""
