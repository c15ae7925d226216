"""Where pages are kept outside the pool: host memory, and a store that workers share."""
