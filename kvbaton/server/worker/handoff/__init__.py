"""The hand-off of a prompt's pages: `sender` runs on the prefill worker, and `receiver` on the decode worker."""
