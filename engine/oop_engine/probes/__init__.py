"""The worker-side parts of the checks. They use only the RDD API that all backends share."""
