"""What a diff is and how it is computed. Knows no file format, SQL or Prometheus."""
