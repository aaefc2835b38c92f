"""The admin port: the console, the status API and the metrics."""
