"""Between the stored rows of a federation and its pure judge."""
