"""The model, its paged state and the scheduler. Nothing here needs the server or its dependencies."""
