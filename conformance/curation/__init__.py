"""What maintains the suite: its references, and the audit which shows that it can fail."""
