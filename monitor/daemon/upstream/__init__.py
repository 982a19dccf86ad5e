"""A site's side of the upload: the queue's worker and its HTTP client."""
