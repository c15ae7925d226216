"""`kvbaton run-batch` sends the rows of a file to a server, and writes their results to another file."""
