"""What `ckptmon serve` does beside answering requests: it judges rounds, and watches over its sites."""
