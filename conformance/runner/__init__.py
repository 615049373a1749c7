"""Runs cases on a backend, in a worker process, and has them judged."""
