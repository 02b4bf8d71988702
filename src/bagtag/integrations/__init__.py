"""One module for each framework, client, server and queue."""
