"""S3, Google Cloud Storage and Azure Blob Storage, through obstore. We only list and read."""
