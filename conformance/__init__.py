"""Is this training step right?"""
