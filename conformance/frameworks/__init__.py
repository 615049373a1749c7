"""All code that watches or runs a user's live framework objects. Each module is imported on demand."""
