"""One module for each framework, client, server and queue, and the table that lists them."""
