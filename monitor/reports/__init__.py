"""What status, history, the pages and the API show, as data."""
