"""The query model: the recorded steps of a DataFrame, which can be inspected and applied again."""
