"""The processes of a deployment: bootstrap service, workers, router, and the command line that starts them."""
