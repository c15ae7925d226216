"""`kvbaton convert` and `kvbaton fit`, which make a checkpoint that we serve out of a Llama model."""
