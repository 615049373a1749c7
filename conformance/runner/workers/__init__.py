"""The processes that frameworks run in, and what runs inside them."""
