"""Arrays, tables and datasets, as users hold them."""
