"""One reader for each place that holds spans."""
