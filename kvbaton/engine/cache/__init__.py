"""The paged cache: what a page holds, how it is named, who holds it, and the memory itself."""
